"""Routing and failover over real engines and sockets, in one process."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest

from affix.actors.replica.protocol import StatusReport
from affix.cluster.routing.interface import OverloadedError, UnavailableError
from affix.engine.errors import RequestError
from affix.engine.requests.cache_keys import cache_demand
from affix.engine.requests.layout import Layout
from affix.engine.requests.request import Denoising, Request, Resume, Reuse, Sampling
from support.local_cluster import until
from support.replica_rig import document, joined, on_rig


async def outlive_two_replicas(rig, requests):
    """Kills whichever replica is answering, twice. Checks against an undisturbed engine."""
    outputs, victims = [], []
    async for batch in rig.generate(requests):
        outputs += batch
        if len(victims) < 2 and batch[0].replica not in victims:
            victims.append(batch[0].replica)
            await rig.kill(victims[-1])
    assert len({output.replica for output in outputs}) == 3
    for request, expected in zip(requests, rig.reference.generate_all(requests), strict=True):
        own = [output for output in outputs if output.request_id == request.id]
        got = joined(own)
        assert (got.tokens, got.text) == (expected.tokens, expected.text)
        assert [entry.token for entry in got.logprobs] == [e.token for e in expected.logprobs]
        assert [output.report.anchors for output in own if output.report] == [
            expected.report.anchors
        ]


@on_rig(replicas=3)
async def test_sampled_choices_with_anchors_outlive_their_replicas(rig):
    first = rig.request(
        document(1),
        document(2),
        reuse=Reuse(anchor_ratio=0.2),
        max_tokens=200,
        temperature=1.0,
        frequency_penalty=0.1,
        logprobs=1,
        stop=("never said",),
    )
    await outlive_two_replicas(rig, [first, replace(first, choice=1, id="second")])


@on_rig(replicas=3)
async def test_a_scored_prompt_with_spans_outlives_its_replicas(rig):
    request = rig.request(document(1), document(2), max_tokens=600, prompt_logprobs=0, logprobs=0)
    await outlive_two_replicas(rig, [request])


@on_rig(replicas=3, family="modernbert")
async def test_a_diffusion_request_outlives_its_replicas(rig):
    request = rig.request(document(1, 60), max_tokens=160, temperature=0.5)
    await outlive_two_replicas(rig, [replace(request, denoising=Denoising(block_length=8))])


@on_rig(replicas=1)
async def test_a_stream_waits_for_a_replacement(rig):
    request, outputs = rig.request(max_tokens=200), []
    async for batch in rig.generate([request]):
        if not outputs:
            await rig.kill("r0")
            replacement = asyncio.create_task(rig.add())
        outputs += batch
    assert joined(outputs).replica == await replacement
    assert joined(outputs).tokens == rig.reference.generate(request).tokens


@on_rig(replicas=1, wait_seconds=0.05)
async def test_with_no_replica_left_the_wait_is_bounded(rig):
    await rig.kill("r0")
    assert not await rig.backend.ready()
    with pytest.raises(UnavailableError, match="no replica"):
        await rig.answer(rig.request())


@on_rig(silence_seconds=2)
async def test_a_replica_that_falls_silent_is_given_up(rig):
    request, outputs = rig.request(max_tokens=200), []
    async for batch in rig.generate([request]):
        if not outputs:
            (session,) = rig.servers[batch[0].replica]._sessions
            session.stream.send = lambda message: None
            rig.unlist(batch[0].replica)
        outputs += batch
    assert len({output.replica for output in outputs}) == 2
    assert joined(outputs).tokens == rig.reference.generate(request).tokens


@on_rig()
async def test_a_stopped_engine_counts_as_a_dead_replica(rig):
    request, outputs = rig.request(max_tokens=400), []
    async for batch in rig.generate([request]):
        if not outputs:
            rig.loops[batch[0].replica].close()
        outputs += batch
    assert joined(outputs).tokens == rig.reference.generate(request).tokens


@on_rig()
async def test_a_draining_replica_finishes_its_requests_and_gets_no_more(rig):
    span = document(1)
    async with aclosing(rig.generate([rig.request(span, max_tokens=200)])) as stream:
        (first,) = await anext(stream)
        rig.unlist(first.replica)
        closing = asyncio.create_task(rig.servers[first.replica].close(drain_seconds=60))
        assert (await rig.answer(rig.request(span))).replica != first.replica
        assert {output.replica async for batch in stream for output in batch} == {first.replica}
    await closing


@on_rig(max_queue=1)
async def test_a_full_queue_refuses_new_requests_but_not_moved_ones(rig):
    streams = [rig.generate([rig.request(max_tokens=200)]) for _ in range(2)]
    (first,), (second,) = [await anext(stream) for stream in streams]
    with pytest.raises(OverloadedError):
        await rig.answer(rig.request())
    await rig.kill(first.replica)
    assert joined([out async for batch in streams[0] for out in batch]).replica == second.replica
    await streams[1].aclose()
    assert (await rig.answer(rig.request())).finish_reason == "length"


@on_rig(replicas=1)
async def test_closing_a_stream_stops_its_request(rig):
    async with aclosing(rig.generate([rig.request(max_tokens=4000)])) as stream:
        await anext(stream)
    await until(lambda: not rig.loops["r0"].stats().running)
    stats = rig.loops["r0"].stats()
    assert stats.counters.generated_tokens < 4000 and stats.pages.in_use == 0
    assert rig.router.replicas["r0"].unfinished == 0


@on_rig(replicas=1)
async def test_a_replicas_refusal_reaches_the_caller(rig):
    await rig.add(device_cache=rig.bytes_for(160))
    rig.unlist("r0")
    with pytest.raises(RequestError, match="the device cache holds 160"):
        await rig.answer(rig.request(document(1)))
    assert (await rig.answer(rig.request())).finish_reason == "length"


@on_rig()
async def test_requests_go_where_their_spans_are_at_any_position(rig):
    homes = {seed: (await rig.answer(rig.request(document(seed)))).replica for seed in range(4)}
    assert set(homes.values()) == {"r0", "r1"}
    for seed, home in homes.items():
        again = await rig.answer(rig.request(document(100 + seed, 10), document(seed)))
        assert (again.replica, again.report.spans[1].source) == (home, "device")


@on_rig()
async def test_an_exact_prefix_is_known_and_followed(rig):
    request = Request(Layout.of_tokens(list(document(1).encode())), Sampling(max_tokens=1))
    prefix = cache_demand(rig.prepared(request), rig.backend.info).prefix
    assert rig.router.pages_held(prefix) == 0
    first = await rig.answer(request)
    again = await rig.answer(replace(request, id="again"))
    assert again.replica == first.replica
    assert rig.router.pages_held(prefix) * 16 == again.report.prefix_tokens == 288


@on_rig(replicas=1)
async def test_a_late_report_from_a_replicas_old_life_earns_no_credit(rig):
    request = rig.request(document(1))
    await rig.answer(request)
    await rig.backend.state()
    old = rig.router.replicas["r0"]
    (span,) = cache_demand(rig.prepared(request), rig.backend.info).spans
    assert span.key in old.keys
    await rig.kill("r0")
    await until(lambda: not rig.router.replicas)
    await rig.add("r0")
    late = StatusReport(old.link.hello.epoch, old.stats, added=frozenset(old.keys))
    rig.router.take_report("r0", late)
    assert not rig.router.replicas["r0"].keys
    assert rig.router._fleet.replicas["r0"].locate(span.key) == "computed"


@on_rig(replicas=1)
async def test_a_replica_of_another_dtype_is_not_used(rig):
    name = await rig.add(connects=False, dtype="bfloat16")
    await until(lambda: name in rig.router.refused)
    assert rig.router.serving == ["r0"]


@on_rig(replicas=1)
async def test_a_replica_of_another_context_length_is_not_used(rig):
    name = await rig.add(connects=False, max_model_len=100)
    await until(lambda: name in rig.router.refused)
    assert rig.router.serving == ["r0"]


@on_rig(replicas=1)
async def test_a_request_goes_to_a_replica_with_room_for_it(rig):
    await rig.add(device_cache=rig.bytes_for(160))
    answers = await asyncio.gather(*(rig.answer(rig.request(document(seed))) for seed in range(6)))
    assert {answer.replica for answer in answers} == {"r0"}


@on_rig(replicas=1)
async def test_an_answer_that_outgrew_the_only_pool_left_is_told_so(rig):
    await rig.add(device_cache=rig.bytes_for(32))
    rig.unlist("r0")
    moved = replace(rig.request(max_tokens=None), resume=Resume((65,) * 40))
    with pytest.raises(RequestError, match=r"needs 3 pages .* the device cache has 2"):
        await rig.answer(moved)


@on_rig(replicas=1)
async def test_a_device_pin_that_one_replica_refuses_is_lifted_on_all(rig):
    await rig.add(device_cache=512 * 1024)
    spans = [rig.reference.prompts.span(document(1, 2000))]
    with pytest.raises(RequestError, match="pin"):
        await rig.backend.pin("owner", spans, Reuse())
    roomy = rig.loops["r0"]
    await roomy.warm(spans, Reuse())
    for seed in range(2, 14):
        await roomy.warm([rig.reference.prompts.span(document(seed, 2000))], Reuse())
    assert spans[0].span_id not in (await rig.backend.state()).replicas[0].spans


@on_rig()
async def test_a_drop_reaches_every_replica(rig):
    span = rig.reference.prompts.span(document(1))
    for loop in rig.loops.values():
        await loop.warm([span], Reuse())
    assert all(span.span_id in replica.spans for replica in (await rig.backend.state()).replicas)
    await rig.backend.drop([span.span_id], "")
    assert not any(replica.spans for replica in (await rig.backend.state()).replicas)


@on_rig()
async def test_a_drop_that_a_listed_replica_misses_is_reported_and_reaches_the_rest(rig):
    span = rig.reference.prompts.span(document(1))
    await rig.loops["r0"].warm([span], Reuse())
    await rig.servers["r1"].close()
    with pytest.raises(UnavailableError, match="missed the deletion"):
        await rig.backend.drop([span.span_id], "")
    assert not any(replica.spans for replica in (await rig.backend.state()).replicas)
    rig.unlist("r1")
    await rig.backend.drop([span.span_id], "")


@on_rig(replicas=1)
async def test_a_drop_takes_the_anchors_that_the_ingress_remembers(rig):
    asked = rig.request(document(1), reuse=Reuse(anchor_ratio=0.2))
    await rig.answer(asked)
    assert rig.backend._anchors.weight
    await rig.backend.drop([asked.layout.shared[0].span_id], "")
    assert not rig.backend._anchors.weight
