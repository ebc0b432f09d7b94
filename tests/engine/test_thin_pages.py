"""A running request holds only its window's pages in windowed layers."""

from contextlib import closing

import pytest
import torch

from affix.engine import Engine, Reuse
from affix.engine.errors import ContextLengthError
from affix.engine.execution.plan import Sampled, StepResult
from affix.engine.requests.cache_keys import cache_demand
from affix.engine.requests.validation import prepare
from affix.kvstore import LocalStore
from affix.kvstore.shapes import WindowShape
from support import engines
from support.engines import empty_engine, new_engine, request, span, text
from support.hybrid_spans import assert_greedy
from support.tiny_models import GEMMA4_EXPERTS, tiny_model

both = pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss"])
ROOMY = 1 << 26


def assert_idle(engine):
    engines.assert_idle(engine)
    thin = engine.stats().thin_pages
    assert (thin.in_use, thin.free) == (0, engine._thin.allocator.free)


@pytest.mark.parametrize(("family", "discover"), [("gemma4_text", False), ("gpt_oss", True)])
def test_a_conversation_outgrows_the_whole_pages_and_keeps_its_prefix(family, discover):
    engine = new_engine(family, pages=36, token_budget=40, discover=discover)
    history = text(1, 420)
    assert engine.info.pages * engine.info.page_size < len(history)
    for turn in range(3):
        asked = request(history, max_tokens=40)
        assert_greedy(family, asked, output := engine.generate(asked))
        assert not turn or output.report.cached_tokens >= len(history) - 20 - 16
        history += (*output.tokens, *text(turn, 20))
        assert_idle(engine)
    assert not engine.stats().counters.preemptions


@pytest.mark.parametrize(("family", "cache"), [("gpt_oss", True), ("gemma4_text", False)])
def test_the_longest_request_that_is_accepted_runs_to_its_end(family, cache):
    engine = new_engine(family, pages=18, token_budget=32)
    room = (engine.info.pages + engine.info.thin_pages) * engine.info.page_size
    asked = request(text(1, room - 50), max_tokens=None, reuse=Reuse(cache=cache))
    for _ in ("cold", "warm"):
        assert_greedy(family, asked, output := engine.generate(asked))
        assert len(output.tokens) > 30
    with pytest.raises(ContextLengthError):
        engine.generate(request(text(1, room)))
    assert_idle(engine)


def test_a_prefix_whose_window_is_gone_is_not_used_or_advertised():
    engine, opening = new_engine("gpt_oss", pages=36, token_budget=40), text(1, 300)
    engine.generate(request(opening))
    asked = request(opening, text(2, 10))
    first = cache_demand(prepare(asked, engine.info), engine.info).prefix[0].key
    assert first in engine.routing_keys()
    for block in list(engine._cache.blocks.values()):
        engine._cache.discard(block)
    assert engine.stats().thin_pages.cached and not engine.routing_keys()
    assert_greedy("gpt_oss", asked, output := engine.generate(asked))
    assert not output.report.cached_tokens


@both
def test_a_branch_far_behind_the_window_comes_from_the_lower_tiers(family):
    opening = text(1, 200)
    asked = request(opening, text(3, 30))
    with closing(LocalStore(ROOMY)) as store:
        options = {"pages": 36, "token_budget": 40, "store": store, "always_load": True}
        for _ in range(2):
            with new_engine(family, **options) as engine:
                engine.generate(request(opening, text(2, 400)))
                assert_greedy(family, asked, output := engine.generate(asked))
                assert output.report.cached_tokens >= 192


def test_preemption_changes_no_token():
    engine = new_engine("gpt_oss", pages=15, token_budget=24)
    asked = [request(text(n, 30), max_tokens=90) for n in range(3)]
    for each, output in zip(asked, engine.generate_all(asked), strict=True):
        assert_greedy("gpt_oss", each, output)
    assert engine.stats().counters.preemptions
    assert_idle(engine)


@pytest.mark.parametrize("selector", ["attention", "deviation", None])
def test_spans_and_anchors_behind_thin_pages_give_what_whole_ones_do(selector, monkeypatch):
    reuse = Reuse(anchor_ratio=0.2, anchor_selector=selector) if selector else Reuse()
    asked = request(text(0, 150), span(5, 60), text(1, 60), span(6, 30), text(7, 9), reuse=reuse)
    engine = empty_engine("gpt_oss", token_budget=48)
    logits = [engine.logits(asked) for _ in ("cold", "warm")]
    assert engine.stats().thin_pages.cached
    monkeypatch.setattr("affix.engine.sizing.SET_ASIDE_SHARE", 0)
    expected = new_engine("gpt_oss").logits(asked)
    torch.testing.assert_close(logits, [expected] * 2, atol=2e-3, rtol=0)


def test_deletion_reaches_thin_pages():
    engine = empty_engine("gpt_oss")
    engine.generate(request(text(1, 200), reuse=Reuse(tag="response")))
    assert engine.stats().thin_pages.cached
    engine.drop(["response"]).result()
    assert not (engine.stats().thin_pages.cached or engine.resident())


# The published caches' proportions and windows, with fewer layers and narrower heads.
GEMMA_26B = {
    **GEMMA4_EXPERTS,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    "num_key_value_heads": 4,
    "sliding_window": 1024,
}
GEMMA_E2B = {
    "num_hidden_layers": 10,
    "num_kv_shared_layers": 5,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 2,
    "sliding_window": 512,
}
GEMMA_E4B = GEMMA_E2B | {
    "num_hidden_layers": 12,
    "num_kv_shared_layers": 6,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
}


@pytest.mark.parametrize(
    ("family", "shape", "share"),
    [
        ("gemma4_text", GEMMA_26B, 0.14),
        ("gemma4_text", GEMMA_E4B, 0.32),
        ("gemma4_text", GEMMA_E2B, 0.36),
        ("gpt_oss", {"sliding_window": 128}, 0.52),
    ],
)
def test_what_a_long_request_holds(family, shape, share, monkeypatch):
    folder, tokens = tiny_model(family, max_position_embeddings=32768, **shape), 32_000
    engine = Engine(folder, dtype="float32", device_cache=1 << 28, speculative_tokens=0)
    shapes = [pool.shape for pool in engine._executor._kv.pools]
    thin_bytes = sum(each.bytes_per_token for each in shapes if not isinstance(each, WindowShape))
    whole_bytes, held = engine.info.kv_bytes_per_token, []

    def count(plan):
        stats = engine.stats()
        held.append(stats.pages.in_use * whole_bytes + stats.thin_pages.in_use * thin_bytes)
        return StepResult([[Sampled(65, None)] * len(each.readouts) for each in plan.chunks], 0.0)

    monkeypatch.setattr(engine._executor, "execute", count)
    engine.generate(request(text(1, tokens), max_tokens=40))
    most = max(held) * engine.info.page_size / (tokens * whole_bytes)
    print(f"It holds {most:.1%} of every layer's KV; full layers {thin_bytes / whole_bytes:.1%}.")
    assert thin_bytes / whole_bytes < most < share
