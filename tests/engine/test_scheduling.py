"""Caching and batching change a request's speed, never its result."""

import asyncio
import random
from dataclasses import replace

import pytest

from affix.engine import Layout, RequestError, Reuse
from affix.engine.async_engine import AsyncEngine
from affix.engine.requests.request import Resume
from support.engines import assert_idle, empty_engine, new_engine, request, span, text

A, B = span(1, 62), span(2, 30)


def drain(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def random_request(rng):
    parts = [text(rng.randrange(3), rng.choice([5, 16, 40]))]
    parts += [span(seed, 20 + 7 * seed) for seed in rng.sample(range(8), rng.randrange(3))]
    parts += [text(rng.randrange(3), 20)] * (rng.random() < 0.8)
    reuse = Reuse(
        cache=rng.random() < 0.9,
        anchor_ratio=rng.choice([0, 0, 0.2, 1]),
        anchor_selector=rng.choice(["attention", "deviation", "first", "random"]),
    )
    temperature = rng.choice([0, 1.5])
    return request(*parts, max_tokens=rng.randrange(1, 70), reuse=reuse, temperature=temperature)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_results_are_the_same_alone_and_crowded_into_a_small_pool(family):
    rng = random.Random(0)
    requests = [random_request(rng) for _ in range(40)]
    crowded = new_engine(family, pages=28, token_budget=24)
    for asked, output in zip(requests, crowded.generate_all(requests), strict=True):
        alone = empty_engine(family).generate(asked)
        assert (output.tokens, output.text) == (alone.tokens, alone.text)
        assert output.report.anchors == alone.report.anchors
    counters = crowded.stats().counters
    assert counters.preemptions > 0
    assert counters.evictions > 0
    assert_idle(crowded)


def test_a_request_resumes_on_another_engine_with_no_text_lost_or_repeated():
    asked = request(A, text(3, 9), max_tokens=30, reuse=Reuse(anchor_ratio=0.2), temperature=2)
    asked = replace(asked, sampling=replace(asked.sampling, frequency_penalty=1))
    pieces = list(empty_engine().stream(asked))
    for sent in (1, 11, 29):
        resume = Resume(tuple(piece.tokens[0] for piece in pieces[:sent]), pieces[0].report.anchors)
        rest = empty_engine().generate(replace(asked, resume=resume))
        assert rest.tokens == [piece.tokens[0] for piece in pieces[sent:]]
        assert rest.text == "".join(piece.text for piece in pieces[sent:])


def test_concurrent_requests_encode_a_span_once_and_share_its_pages():
    engine = new_engine()
    orders = [(A, B), (B, A)] * 8
    requests = [request(text(i, 3), *order, text(i, 4)) for i, order in enumerate(orders)]
    outputs = engine.generate_all(requests)
    counters = engine.stats().counters
    assert (counters.encoded_spans, counters.peak_pages_in_use) == (2, 4 + 2 + 16)
    assert {output.report.cached_tokens for output in outputs} == {0}
    assert {use.source for output in outputs for use in output.report.spans} == {"computed"}
    again = engine.generate(request(B, text(0, 30), A, text(1, 2))).report
    assert (again.cached_tokens, [use.source for use in again.spans]) == (92, ["device"] * 2)


def test_the_choices_of_one_prompt_share_its_prefill():
    engine = new_engine()
    requests = [replace(request(text(0, 165), temperature=2), choice=n) for n in range(4)]
    outputs = engine.generate_all(requests)
    assert len({tuple(output.tokens) for output in outputs}) == 4
    assert engine.stats().counters.peak_pages_in_use == 10 + 4


@pytest.mark.parametrize("opening", [(text(0, 20),), (text(0, 5), A, text(1, 15))])
def test_a_later_turn_reuses_the_whole_conversation(opening):
    engine = empty_engine()
    first = engine.generate(request(*opening, max_tokens=30))
    second = request(*opening[:-1], (*opening[-1], *first.tokens, *text(2, 9)))
    warm = engine.generate(second)
    assert warm.report.prefix_tokens == 48
    assert warm.tokens == empty_engine().generate(second).tokens


def test_kv_downstream_of_a_span_serves_only_requests_with_that_span():
    engine, opening, question = empty_engine(), text(0, 16), text(1, 40)
    engine.generate(request(opening, A, question))
    for middle in (A.tokens, span(9, 62)):
        assert engine.generate(request(opening, middle, question)).report.cached_tokens == 16


@pytest.mark.parametrize(
    "other", [Reuse(salt="b"), Reuse(salt="a", tenant="t"), Reuse(cache=False)]
)
def test_only_equal_salts_share(other):
    engine, parts = empty_engine(), (text(0, 20), A, text(1, 2))
    engine.generate(request(*parts, reuse=Reuse(salt="a")))
    assert engine.generate(request(*parts, reuse=other)).report.cached_tokens == 0
    assert engine.generate(request(*parts, reuse=Reuse(salt="a"))).report.cached_tokens == 16 + 62


def test_cache_false_stores_nothing():
    engine = empty_engine()
    engine.generate(request(text(0, 40), A, reuse=Reuse(cache=False)))
    assert not engine.resident()


def test_requests_that_fit_one_at_a_time_finish_and_a_larger_one_is_refused():
    engine = new_engine(pages=32)
    needing = [request(text(n, 40), max_tokens=16 * n - 40) for n in (20, 25, 33)]
    with pytest.raises(RequestError, match=r"needs 33 pages .* has 32"):
        engine.add(needing[2])
    assert [len(output.tokens) for output in engine.generate_all(needing[:2])] == [280, 360]
    assert engine.stats().counters.preemptions > 0
    assert_idle(engine)


def test_cancelling_at_any_moment_returns_every_page():
    engine, rng = new_engine(pages=28, token_budget=16), random.Random(1)
    for _ in range(20):
        ids = engine.add_all([random_request(rng) for _ in range(5)])
        for request_id in rng.sample(ids, 5):
            for _ in range(rng.randrange(4)):
                engine.step()
            engine.cancel(request_id)
        assert not engine.busy
        assert_idle(engine)


def test_a_cached_request_does_not_wait_for_a_long_prefill():
    engine = empty_engine(token_budget=32)
    engine.warm([A])
    _, quick = engine.add_all([request(text(0, 900)), request(A, text(1, 10), max_tokens=1)])
    assert [output.request_id for output in engine.step()] == [quick]
    drain(engine)


def test_a_dropped_span_outlives_its_readers_and_no_more():
    engine, asked = empty_engine(), request(A, text(0, 3))
    expected = engine.generate(asked).tokens
    engine.add(asked)
    tokens = engine.step()[0].tokens
    engine.drop([A.span_id], tenant="another")
    engine.drop([A.span_id])
    assert tokens + [token for output in drain(engine) for token in output.tokens] == expected
    assert not engine.resident()


def test_a_pin_survives_churn_and_one_beyond_the_budget_is_refused():
    engine = new_engine(pages=16)
    engine.pin("owner", [A])
    engine.warm([A, *(span(seed, 60) for seed in range(10, 20))])
    assert engine.generate(request(A, text(0, 2))).report.cached_tokens == 62
    assert_idle(engine)
    with pytest.raises(RequestError, match="over the device cache"):
        engine.pin("another", [span(3, 150)])
    with pytest.raises(RequestError, match="beside the pinned spans"):
        engine.generate(request(text(1, 220)))
    engine.pin("owner", [])
    assert len(engine.generate(request(text(1, 220))).tokens) == 8


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (request(text(0, 4090)), "maximum context length is 4096"),
        (request((1, 259)), "Token id 259"),
        (replace(request(), layout=Layout(())), "empty"),
        (request(text(0, 3), max_tokens=0), "max_tokens"),
        (request(text(0, 3), temperature=float("nan")), "temperature"),
        (request(text(0, 3), logit_bias={999: 1}), "logit_bias"),
        (request(A, reuse=Reuse(anchor_ratio=1.5)), "anchor_ratio"),
        (request(text(0, 3), grammar="start: ("), "output format"),
    ],
)
def test_a_bad_request_names_its_cause_and_takes_nothing(bad, cause):
    engine = empty_engine()
    with pytest.raises(RequestError, match=cause):
        engine.generate_all([request(text(0, 3)), bad])
    assert not engine.busy


def test_the_loop_streams_cancels_and_reports_errors():
    engine = new_engine()
    expected = engine.generate(request(A, text(0, 3), max_tokens=40)).tokens
    loop = AsyncEngine(engine)

    async def tokens(asked):
        return [t async for outputs in loop.generate([asked]) for t in outputs[0].tokens]

    async def scenario():
        await loop.warm([B], Reuse())
        endless = loop.generate([request(B, max_tokens=4000)])
        assert (await anext(endless))[0].report.cached_tokens == 29
        answers = await asyncio.gather(
            tokens(request(A, text(0, 3), max_tokens=40)),
            tokens(request((999,))),
            return_exceptions=True,
        )
        assert answers[0] == expected
        assert isinstance(answers[1], RequestError)
        await endless.aclose()
        await loop.call(assert_idle)
        loop.close()
        with pytest.raises(RuntimeError, match="has stopped"):
            await tokens(request(A))

    asyncio.run(scenario())


@pytest.mark.parametrize("family", ["llama", "llada"])
def test_background_warming_gets_no_step_that_a_request_wants(family):
    engine = empty_engine(family)
    encoded = engine.stats().counters.encoded_spans
    engine.add_spans([span(7, 40)], background=True)
    engine.add(asked := request(text(1, 20), max_tokens=8))
    assert (engine.stats().waiting, engine.stats().running) == (1, 0)
    while not any(output.final for output in engine.step() if output.request_id == asked.id):
        pass
    assert engine.stats().counters.encoded_spans == encoded
    drain(engine)
    assert engine.stats().counters.encoded_spans == encoded + 1
    assert_idle(engine)
