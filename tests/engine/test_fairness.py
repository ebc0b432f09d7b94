"""Nobody starves. Waits are counted in steps, so no test depends on the processor."""

import asyncio
import threading
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from affix.engine import Reuse
from affix.engine.async_engine import AsyncEngine
from affix.engine.decoding.grammar import Grammars, json_grammar
from affix.engine.scheduling import scheduler
from affix.engine.scheduling.scheduler import MAX_RUNNING
from support.engines import assert_idle, count_rows, empty_engine, new_engine, request, span, text
from support.kv import GatedStore

HEAVY, LIGHT = Reuse(tenant="heavy"), Reuse(tenant="light")


def choices(one, count):
    return [replace(one, choice=number, id=f"{one.id}-{number}") for number in range(count)]


def steps_to_answer(engine, asked, between=lambda: None):
    """Checks the answer too."""
    engine.add(asked)
    tokens = []
    for steps in range(1, 500):
        between()
        for output in engine.step():
            if output.request_id == asked.id:
                tokens += output.tokens
                if output.final:
                    family = engine.spec.family
                    assert tokens == empty_engine(family).generate(asked).tokens
                    return steps
    raise AssertionError("it starved")


def finish(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    assert_idle(engine)
    assert not any(output.error for output in outputs)
    return sum(output.final for output in outputs)


@pytest.mark.parametrize("reuse", [LIGHT, HEAVY], ids=["another tenant", "the same tenant"])
@pytest.mark.parametrize(("pages", "count"), [(2048, MAX_RUNNING + 40), (24, 30)])
def test_a_batch_that_takes_every_place_or_page_makes_room_for_a_request(reuse, pages, count):
    engine = new_engine(pages=pages)
    engine.add_all(choices(request(text(1, 9), max_tokens=20, reuse=HEAVY, temperature=1), count))
    for _ in range(8):
        engine.step()
    assert engine.stats().waiting
    assert steps_to_answer(engine, request(text(2, 60), max_tokens=4, reuse=reuse)) == 4
    assert finish(engine) == count


def test_a_tenants_many_requests_share_the_queue_and_the_budget_with_anothers_one():
    engine = new_engine(pages=200, token_budget=64)
    for number in range(100):
        engine.add(request(text(number, 30), max_tokens=20, reuse=HEAVY))
    engine.step()
    # Half of each step, though its prompt is the longest and the youngest.
    assert steps_to_answer(engine, request(text(0, 320), max_tokens=1, reuse=LIGHT)) <= 10
    finish(engine)


@pytest.mark.parametrize("background", [False, True])
def test_warming_gives_a_request_its_pages_and_still_stores_every_span(background):
    with closing(GatedStore()) as store, new_engine(pages=32, store=store) as engine:
        spans = [span(number, 6) for number in range(200)]
        engine.add_spans(spans, background=background)
        for _ in range(3):
            engine.step()
        assert engine.stats().pages.free == 0
        steps_to_answer(engine, request(text(1, 300), max_tokens=2))
        store.gate.set()
        assert finish(engine) == 200
        assert len(store.state()[0].spans) == 200


def test_spans_that_the_store_hasnt_taken_hold_no_pages_and_arrive_in_few_calls():
    with closing(GatedStore()) as store, new_engine(pages=64, store=store) as engine:
        for first in (0, 100, 200):
            spans = [span(first + number, 6) for number in range(60)]
            steps_to_answer(engine, request(*spans, text(1, 4)))
        store.gate.set()
        finish(engine)
        engine.clear()
        assert len(store.state()[0].spans) == 180
        assert store.puts < 10


@pytest.mark.parametrize("reuse", [LIGHT, HEAVY], ids=["another tenant", "the same tenant"])
def test_whoever_fills_a_slow_step_sits_out_for_half_as_long(reuse, monkeypatch):
    engine = new_engine()
    rows = count_rows(engine, monkeypatch)
    clock = SimpleNamespace(time=time.time, perf_counter=lambda: sum(rows) / 100)
    monkeypatch.setattr(scheduler, "time", clock)
    engine.generate(request(text(1, 2)))
    engine.add_all(choices(request(text(1, 2), max_tokens=9, reuse=HEAVY), 41))
    engine.step(), engine.step()
    engine.add(request(text(2, 1), max_tokens=30, reuse=reuse))
    rows.clear()
    finish(engine)
    assert rows[:32] == [1] * 21 + [42] + [1] * 8 + [41] * 2


@pytest.mark.parametrize(("reuse", "slowdown"), [(Reuse(), 4), (LIGHT, 2)])
def test_diffusion_blocks_go_on_beside_a_stream_of_one_token_requests(reuse, slowdown):
    engine = new_engine("llada")
    long = replace(request(text(1, 20), max_tokens=64), reuse=reuse)
    alone = steps_to_answer(engine, long)

    def one_more():
        engine.add(request(span(engine.stats().counters.forward_passes, 5), max_tokens=1))

    assert steps_to_answer(engine, long, one_more) <= slowdown * alone + 2
    finish(engine)


def test_choices_share_one_grammar_which_is_compiled_off_the_engines_thread(monkeypatch):
    threads, start = [], Grammars.start

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        return start(*arguments)

    async def answer(loop, requests):
        tokens = {each.id: [] for each in requests}
        async for outputs in loop.generate(requests):
            for output in outputs:
                tokens[output.request_id] += output.tokens
        return list(tokens.values())

    grammar = json_grammar({"type": "array", "items": {"type": "integer"}, "minItems": 9})
    requests = choices(request(text(1, 40), grammar=grammar, temperature=1), 6)
    expected = [empty_engine().generate(each).tokens for each in requests]
    monkeypatch.setattr(Grammars, "start", noted)
    with closing(AsyncEngine(new_engine())) as loop:
        assert asyncio.run(answer(loop, requests)) == expected
    assert len(set(map(tuple, expected))) > 1
    assert [name.partition("_")[0] for name in threads] == ["affix-input"]
