"""Engines that stop, readers that stop, and a queue that one tenant has filled."""

import asyncio
import threading
from contextlib import AsyncExitStack, aclosing

import pytest

from affix.actors.replica import link
from affix.cluster.routing.interface import OverloadedError
from affix.engine import Reuse, sizing
from affix.engine.async_engine import AsyncEngine
from affix.engine.execution import executor
from affix.engine.execution.plan import StepPlan
from affix.engine.status import Counters
from support.engines import assert_idle, new_engine, request, text
from support.local_cluster import until
from support.replica_rig import document, joined, on_rig


@on_rig(replicas=1)
async def test_a_stuck_engine_is_given_up_and_its_request_moves(rig):
    stuck, released = rig.loops["r0"], threading.Event()
    engine, execute = stuck._engine, stuck._engine._executor.execute
    asked = rig.request(document(1), max_tokens=12)

    def hanging(plan):
        if engine.stats().counters.generated_tokens == 5:
            engine.watchdog.patience = 0.1
            released.wait(120)
        return execute(plan)

    engine._executor.execute = hanging
    try:
        answering = asyncio.create_task(rig.answer(asked))
        await until(lambda: not rig.router.serving)
        assert not await rig.backend.ready()
        with pytest.raises(RuntimeError, match="a step took over"):
            stuck.check_health()
        await rig.add()
        assert (await answering).tokens == rig.reference.generate(asked).tokens
        stuck.close()
    finally:
        released.set()


def test_a_step_is_judged_by_its_size_and_the_speed_of_those_before(monkeypatch):
    def patience(rows, seconds):
        nonlocal now
        with judge.executing(StepPlan([chunk._replace(tokens=[0] * rows, positions=[rows])])):
            now += seconds
        return judge.patience

    engine, now, judge = new_engine(), 0.0, executor.StepWatchdog(15)
    engine.add(request(text(1, 3)))
    [chunk] = engine._scheduler.schedule().chunks
    monkeypatch.setattr(executor.time, "monotonic", lambda: now)
    assert patience(32, seconds=0.1) > 100
    assert patience(1, seconds=0.02) == 15
    assert patience(30_000, seconds=900) > 900
    assert patience(1, seconds=0.02) > 900
    assert [patience(1, seconds=0.02) for _ in range(40)][-1] == 15
    assert sizing.least_patience(engine._executor.pool.kv.device) == 15


@pytest.mark.parametrize("family", ["llama", "llada"])
def test_a_rehearsal_runs_the_model_and_counts_nowhere(family, monkeypatch):
    engine = new_engine(family, pages=2)
    AsyncEngine(engine, warm_up=True).close()
    assert_idle(engine)
    stats = engine.stats()
    assert (stats.counters, stats.seconds_per_token, stats.pages.cached) == (Counters(), None, 0)

    broken = new_engine(family)
    monkeypatch.setattr(broken._executor, "execute", lambda plan: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        AsyncEngine(broken, warm_up=True)


@on_rig(replicas=1)
@pytest.mark.slow
async def test_a_stream_that_isnt_read_is_paused_and_goes_on_unchanged(rig):
    # So hot that the seed alone picks the tokens: rounding differs with where the pause falls.
    asked = rig.request(document(1), max_tokens=1500, logprobs=20, temperature=1e30)
    loop, seconds = rig.loops["r0"], link._UNREAD_SECONDS
    execute, paused = loop._engine._executor.execute, threading.Event()

    def held_back(plan):
        """Or it might finish before the ingress has seen its outputs pile up."""
        if loop.stats().counters.generated_tokens > 500:
            paused.wait(0.05)
        return execute(plan)

    loop._engine._executor.execute, link._UNREAD_SECONDS = held_back, 0
    try:
        async with aclosing(rig.generate([asked])) as stream:
            outputs = await anext(stream)
            await until(lambda: not loop.stats().running)
            paused.set()
            assert loop.stats().counters.generated_tokens < 1500
            assert not loop.stats().pages.in_use
            outputs += [output async for batch in stream for output in batch]
    finally:
        link._UNREAD_SECONDS = seconds
    got, expected = joined(outputs), rig.reference.generate(asked)
    assert (got.tokens, got.text, len(got.logprobs)) == (expected.tokens, expected.text, 1500)
    scores = [entry.logprob for entry in expected.logprobs]
    assert [entry.logprob for entry in got.logprobs] == pytest.approx(scores, abs=1e-4)


@on_rig(replicas=0, max_queue=8)
async def test_a_full_queue_refuses_only_who_has_a_share_of_it(rig):
    async def send(tenant, count):
        reuse = Reuse(tenant=tenant)
        stream = rig.generate([rig.request(reuse=reuse) for _ in range(count)])
        await anext(await streams.enter_async_context(aclosing(stream)))

    await rig.add()
    async with AsyncExitStack() as streams:
        await send("heavy", 40)
        await send("heavy", 40)
        with pytest.raises(OverloadedError):
            await send("heavy", 1)
        for _ in range(4):
            await send("light", 1)
        with pytest.raises(OverloadedError):
            await send("light", 1)
