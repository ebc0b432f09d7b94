"""Engines on tiny models, and layouts made straight from token ids."""

import random
from functools import cache

from affix.engine import Engine, Layout, Request, Reuse, Sampling
from affix.engine.models.checkpoint import inspect_model
from affix.engine.requests.layout import Encoding, Private, Shared
from support.tiny_models import tiny_model

HEAD = (256, 10)


def new_engine(family="llama", *, pages=512, **options):
    folder = tiny_model(family)
    page_bytes = inspect_model(folder).kv_shape("float32").bytes_per_token * 16
    return Engine(folder, dtype="float32", device_cache=pages * page_bytes, **options)


_engine = cache(new_engine)


def empty_engine(family="llama", **options):
    """An engine shared between tests, with nothing in its cache."""
    engine = _engine(family, **options)
    engine.clear()
    return engine


def text(seed, length):
    return tuple(random.Random(seed).choices(range(32, 127), k=length))


def span(seed, length, head=HEAD):
    encoding = Encoding(head + text(seed, length), len(head))
    return Shared(encoding, len(head), len(head) + length, 0, f"span-{seed}")


def primed(seed, length, lead_in):
    encoding = Encoding(text(seed, length), lead_in=Encoding(lead_in, len(lead_in)))
    return Shared(encoding, 0, length, len(lead_in), f"span-{seed}")


def packed(*parts, gap=0):
    """Segments from spans and tuples of tokens, one after another."""
    segments, position = [], 0
    for part in parts:
        if isinstance(part, Shared):
            segments.append(Shared(part.encoding, part.start, part.end, position, part.span_id))
        else:
            segments.append(Private(part, position))
        position += len(part) + gap
    return tuple(segments)


def request(*parts, max_tokens=8, reuse=None, **sampling):
    sampling = Sampling(max_tokens=max_tokens, **{"ignore_eos": True, "seed": 1, **sampling})
    return Request(Layout(packed(*parts)), sampling, reuse or Reuse())


def count_rows(engine, monkeypatch):
    """A list that gets the number of rows in each step that the engine runs."""
    rows, execute = [], engine._executor.execute
    monkeypatch.setattr(
        engine._executor, "execute", lambda plan: rows.append(plan.rows) or execute(plan)
    )
    return rows


def assert_idle(engine):
    """Every page is free or the cache's, and nothing holds a reference."""
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.queued_tokens, stats.pages.in_use) == (0, 0, 0, 0)
    held = sum(-(-item.tokens // engine.info.page_size) for item in engine.resident().values())
    assert (stats.pages.cached, stats.pages.free) == (held, stats.pages.total - held)
    assert engine._cache.allocator.free == stats.pages.free
