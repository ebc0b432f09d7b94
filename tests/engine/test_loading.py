"""The scheduler while KV is on its way from a lower tier."""

import random
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from affix.engine import Layout
from affix.kvstore.tiers.block import Block
from affix.kvstore.tiers.store import LocalStore
from support.engines import assert_idle, empty_engine, new_engine, packed, request, span, text

A, B = span(1, 100), span(2, 60)
PARTS = (text(0, 40), A, text(1, 5))


@pytest.fixture
def engine(tmp_path):
    """Its host tier holds A, B and the first pages of PARTS, and its device nothing."""
    with closing(LocalStore(1 << 26, 0, tmp_path, "lru")) as store:
        with new_engine(store=store) as first:
            first.warm([B])
            first.generate(request(*PARTS))
        with new_engine(store=store) as second:
            yield second


def finish(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def test_spans_and_prefixes_outlive_the_engine_that_made_them(engine):
    output = engine.generate(request(*PARTS))
    assert output.tokens == empty_engine().generate(request(*PARTS)).tokens
    assert engine.stats().counters.hit_tokens == {"host": 32 + 100}


def test_other_requests_run_during_a_load_and_cancelling_it_returns_every_page(engine):
    copying = threading.Event()
    engine._transfers._restorer.submit(copying.wait)
    loading, other = request(*PARTS), request(text(7, 9))
    try:
        engine.add(loading)
        while not engine.stats().running:
            engine.step()
        engine.add(other)
        outputs = [output for _ in range(8) for output in engine.step()]
        assert [output.request_id for output in outputs] == [other.id] * 8
        engine.cancel(loading.id)
        assert engine.stats().pages.in_use > 0, "pages being written must not be reused"
    finally:
        copying.set()
    assert not finish(engine)
    assert_idle(engine)


def test_a_hundred_cancellations_around_loads_leave_nothing_held(engine):
    rng = random.Random(0)
    for _ in range(100):
        [request_id] = engine.add_all([request(*PARTS)])
        for _ in range(rng.randrange(5)):
            engine.step()
        engine.cancel(request_id)
        finish(engine)
        assert_idle(engine)
        engine.clear()


def test_what_fails_to_load_is_computed(engine, monkeypatch):
    monkeypatch.setattr(Block, "readable", lambda block: False)
    outputs = engine.generate_all([request(*PARTS), request(*PARTS)])
    expected = empty_engine().generate(request(*PARTS)).tokens
    assert [(out.tokens, out.report.cached_tokens) for out in outputs] == [(expected, 0)] * 2
    finish(engine)
    assert_idle(engine)


def test_idle_room_takes_a_unions_other_members(engine):
    engine.generate(replace(request(), layout=Layout(packed(*PARTS), alternatives=(B,))))
    finish(engine)
    assert engine.generate(request(B, text(3, 2))).report.spans[0].source == "device"


def test_a_step_that_raises_fails_its_requests_and_no_others(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine._executor, "_forward", lambda batch: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.generate(request(span(9, 30), text(0, 2)))
    assert_idle(engine)
    assert len(engine.generate(request(span(9, 30), text(0, 2))).tokens) == 8
