"""Exact prefixes and spans on models with recurrent layers, against transformers."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from affix.engine import Engine, Layout, Message, ModelError, Part, Request, Reuse, Sampling
from affix.engine.requests.cache_keys import cache_demand
from affix.engine.requests.request import Resume
from affix.engine.requests.validation import prepare
from affix.kvstore import LocalStore
from affix.pml import parse_prompt, parse_schema
from affix.policies.routing import Fleet, make_router
from support import engines
from support.engines import (
    count_rows,
    empty_engine,
    new_engine,
    packed,
    primed,
    request,
    span,
    text,
)
from support.hybrid_spans import assert_greedy, full_logits, reused_logits
from support.tiny_models import tiny_model

QWEN, GRANITE = FAMILIES = "qwen3_5_text", "granitemoehybrid"
ROOMY = 1 << 26
SLACK = 64
both = pytest.mark.parametrize("family", FAMILIES)


def assert_idle(engine):
    engines.assert_idle(engine)
    assert sorted(engine._scheduler._kv._free) == list(range(engine.info.state_slots))


def assert_exact(engine, family, asked):
    expected = full_logits(tiny_model(family), asked.layout.tokens)[-1:]
    torch.testing.assert_close(engine.logits(asked), expected, atol=2e-3, rtol=0)


def computed(output):
    return output.report.prompt_tokens - output.report.cached_tokens


def states(engine):
    pages = engine.resident().values()
    return [each for each in pages if each.parent and each.tokens != engine.info.page_size]


@pytest.mark.parametrize(("family", "answered"), [(QWEN, 3), (GRANITE, 45), (QWEN, 130)])
def test_later_turns_and_retries_compute_little_more_than_their_new_text(
    family, answered, monkeypatch
):
    engine, prompt, new = empty_engine(family), text(1, 203), text(2, 21)
    thinking = prompt + text(3, 6)
    first = engine.generate(request(thinking, max_tokens=answered))
    assert len(states(engine)) <= 2
    rows = count_rows(engine, monkeypatch)
    for known, added in (thinking + tuple(first.tokens), new), (thinking, ()), (prompt, new):
        asked = request(known + added, max_tokens=1)
        rows.clear()
        output = engine.generate(asked)
        assert sum(rows) == computed(output) <= len(added) + SLACK
        assert_exact(engine, family, asked)
    assert_idle(engine)


def test_a_state_is_worth_no_more_than_the_tokens_that_it_saves():
    engine = empty_engine(QWEN)
    for seed, length in enumerate((80, 900)):
        engine.generate(request(text(seed, length), max_tokens=1))
    short, long = sorted(state.cost for state in states(engine))
    assert short < 80 and short < long < min(900, engine.info.state_tokens)


@both
def test_a_state_is_kept_where_prompts_branch(family):
    engine, opening = empty_engine(family), text(1, 300)
    prompts = [request(opening + text(seed, 150), max_tokens=4) for seed in (2, 3, 4)]
    outputs = [engine.generate(each) for each in prompts]
    assert [computed(each) for each in outputs[:2]] == [450, 450]
    assert computed(outputs[2]) <= 150 + SLACK
    assert_greedy(family, prompts[2], outputs[2])


def test_prompts_that_arrive_together_compute_their_opening_once(monkeypatch):
    engine, opening = empty_engine(QWEN), text(1, 300)
    rows = count_rows(engine, monkeypatch)
    prompts = [request(opening + text(seed, 100), max_tokens=1) for seed in (2, 3, 4, 4)]
    for asked, output in zip(prompts, engine.generate_all(prompts), strict=True):
        assert_greedy(QWEN, asked, output)
    assert sum(rows) <= 300 + 3 * 100 + 3 * SLACK
    assert_idle(engine)


def test_a_state_is_kept_at_the_ends_of_turns():
    engine = empty_engine(QWEN)

    def ask(*turns):
        roles = ["system", "user", "assistant", "user"]
        messages = [Message(role, words * 30) for role, words in zip(roles, turns, strict=False)]
        return engine.generate(Request(engine.prompts.chat(messages), Sampling(max_tokens=1)))

    ask("Be brief. ", "When? ", "At noon. ", "Where? ")
    assert computed(ask("Be brief. ", "When? ", "At noon. ", "Why? ")) <= 170 + SLACK
    assert computed(ask("Be brief. ", "Who? ")) <= 170 + SLACK


@both
def test_states_and_spans_come_back_from_disk(family, tmp_path):
    prompt, opening = text(1, 200), text(2, 30)
    spanned = request(opening, primed(3, 90, opening), text(4, 5), max_tokens=1)
    for restored in (False, True):
        store = LocalStore(ROOMY * (not restored), ROOMY, tmp_path)
        with closing(store), new_engine(family, store=store, always_load=True) as engine:
            asked = request(prompt, text(5 + restored, 10), max_tokens=6)
            assert_greedy(family, asked, output := engine.generate(asked))
            assert (computed(output) <= 10 + SLACK) == restored
            assert_exact(engine, family, spanned)
            assert engine.stats().counters.encoded_spans == (not restored)


def test_a_state_that_fails_to_load_is_computed(monkeypatch):
    asked = request(text(1, 200), max_tokens=6)
    with closing(LocalStore(ROOMY)) as store:
        with new_engine(QWEN, store=store) as engine:
            engine.generate(asked)
        with new_engine(QWEN, store=store, always_load=True) as engine:
            monkeypatch.setattr("affix.kvstore.transfer.transfers.unchanged", lambda _: False)
            assert_greedy(QWEN, asked, output := engine.generate(asked))
            assert computed(output) == 200
            assert_idle(engine)


@pytest.mark.parametrize("length", [20, 60])
def test_deleting_a_response_or_a_span_takes_the_states_after_it(length):
    engine, document = empty_engine(QWEN), span(2, length)
    engine.generate(request(text(1, 150), max_tokens=70, reuse=Reuse(tag="response")))
    engine.generate(request(text(3, 10), document, text(4, 100)))
    assert len(states(engine)) == 3
    engine.drop(["response", document.span_id]).result()
    assert not engine.resident()


def test_uncached_requests_keep_no_state():
    engine = empty_engine(QWEN)
    asked = request(text(1, 150), span(2, 60), max_tokens=70, reuse=Reuse(cache=False))
    assert_greedy(QWEN, asked, engine.generate(asked))
    assert not engine.resident()


@both
def test_drafts_and_failover_give_the_same_tokens(family):
    asked = request(text(1, 90), max_tokens=120, temperature=1)
    plain = empty_engine(family, speculative_tokens=0).generate(asked).tokens
    wrong = [token + (place % 11 == 10) for place, token in enumerate(plain)]
    engine = empty_engine(family)
    drafted = engine.generate(replace(asked, sampling=replace(asked.sampling, prediction=wrong)))
    assert drafted.tokens == plain
    assert drafted.drafts.accepted > 20 and drafted.drafts.rejected
    later = request(text(1, 90) + tuple(plain), text(2, 9))
    assert_greedy(family, later, output := engine.generate(later))
    assert computed(output) <= 9 + SLACK
    for _ in ("warm", "cold"):
        resumed = engine.generate(replace(asked, resume=Resume(tuple(plain[:70]))))
        assert resumed.tokens == plain[70:]
        assert_idle(engine)
        engine.clear()


@pytest.mark.parametrize(("family", "pages", "budget"), [(GRANITE, 48, 24), (QWEN, 72, 512)])
def test_a_small_cache_changes_no_token(family, pages, budget):
    lead_in = text(9, 20)
    # No draw of this seed is within 2e-5 of another token, so float32's rounding decides none.
    sampling = {"max_tokens": 50, "temperature": 1, "seed": 3}
    asked = [request(text(n % 2, 70), text(n, 30), **sampling) for n in range(4)]
    asked += [request(text(n, 9), primed(n, 50, lead_in), text(1, 9)) for n in range(3)]
    expected = [output.tokens for output in empty_engine(family).generate_all(asked)]
    engine = new_engine(family, pages=pages, token_budget=budget)
    assert [output.tokens for output in engine.generate_all(asked)] == expected
    assert engine.stats().counters.evictions
    assert_idle(engine)


def test_preemption_and_cancelling_lose_no_slot():
    engine = new_engine(QWEN, pages=96, token_budget=64)
    asked = [request(text(n, 310), max_tokens=60) for n in range(3)]
    for each, output in zip(asked, engine.generate_all(asked), strict=True):
        assert_greedy(QWEN, each, output)
    assert engine.stats().counters.preemptions
    engine.add(encoding := request(text(1, 5), span(7, 200), text(2, 5)))
    engine.step()
    engine.cancel(encoding.id)
    assert_idle(engine)


def test_a_cache_too_small_for_three_states_is_refused():
    with pytest.raises(ModelError, match="--device-cache must be at least"):
        new_engine(QWEN, pages=3)


def test_the_router_counts_a_prefix_only_as_far_as_a_state():
    engine, opening = empty_engine(QWEN), text(1, 300)
    engine.generate(request(opening, text(2, 100), max_tokens=1))
    pages_alone = engine.routing_keys()
    engine.generate(request(opening, text(3, 100), max_tokens=1))
    fleet = Fleet(make_router("ttft"))
    for name, keys in ("pages", pages_alone), ("state", engine.routing_keys()):
        fleet.join(name)
        fleet.report_changes(name, 0, keys, frozenset())
    asked = request(opening, text(2, 40), text(4, 60), max_tokens=1)
    demand = cache_demand(prepare(asked, engine.info), engine.info)
    assert fleet.replicas["pages"].found(demand) == {}
    usable = fleet.replicas["state"].found(demand)
    assert usable == {"device": engine.generate(asked).report.cached_tokens} == {"device": 288}
    assert fleet.route(demand).replica == "state"


OPENING = text(1, 37)
FIRST = primed(2, 120, OPENING)


@both
@pytest.mark.parametrize(
    "parts",
    [
        (OPENING, FIRST, text(3, 9)),
        (OPENING, FIRST),
        (engines.HEAD, span(2, 120), text(3, 9)),
        (span(2, 120, head=()), text(3, 9)),
    ],
)
def test_a_first_span_behind_its_true_context_is_exact(family, parts):
    engine, asked = empty_engine(family), request(*parts, max_tokens=1)
    engine.warm(asked.layout.shared)
    assert computed(engine.generate(asked)) == len(asked.layout) - 119
    engine.clear()
    for _ in ("cold", "warm"):
        assert_exact(engine, family, asked)
    assert_idle(engine)


def test_slices_short_spans_and_a_full_ratio_are_exact():
    engine = empty_engine(QWEN)
    first, whole, *rest = packed(replace(FIRST, end=70), span(5, 90), span(6, 40), text(3, 9))
    assert_exact(engine, QWEN, Request(Layout((first, replace(whole, excerpt=(0, 90)), *rest))))
    assert_exact(engine, QWEN, request(text(4, 9), replace(FIRST, start=20), text(3, 9)))
    everything = Reuse(anchor_ratio=1)
    assert_exact(engine, QWEN, request(text(4, 9), FIRST, span(5, 60), reuse=everything))
    assert not any(each.is_span for each in engine.resident().values())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (QWEN, {}),
        (GRANITE, {}),
        (QWEN, {"pages": 100, "token_budget": 3}),
    ],
)
def test_other_spans_effects_are_composed(family, options):
    engine = empty_engine(family, **options)
    # The second span follows a page's end, where a state is kept.
    asked = request(text(4, 63), FIRST, span(5, 50), text(6, 30), FIRST, text(3, 70))
    expected = reused_logits(tiny_model(family), asked.layout.prompt, 1, "composition")
    for _ in ("cold", "warm"):
        torch.testing.assert_close(engine.logits(asked), expected[-1:], atol=2e-3, rtol=0)
    output = engine.generate(asked)
    assert computed(output) <= SLACK or options
    assert {each.source for each in output.report.spans} == {"device"}
    assert_idle(engine)


@pytest.mark.parametrize(("keys", "values"), [(64, 64), (40, 48)])
def test_heads_wider_than_a_kernels_tile_are_composed(keys, values):
    folder = tiny_model(QWEN, linear_key_head_dim=keys, linear_value_head_dim=values)
    asked = request(text(4, 40), FIRST, span(5, 50), text(3, 9))
    expected = reused_logits(folder, asked.layout.prompt, 1, "composition")
    engine = Engine(folder, dtype="float32", device_cache=1 << 24)
    torch.testing.assert_close(engine.logits(asked), expected[-1:], atol=2e-3, rtol=0)


def test_the_fewest_slots_serve_several_requests_with_spans(monkeypatch):
    asked = [request(text(n, 9), FIRST, span(n, 50), text(1, 9)) for n in range(3)]
    expected = [output.tokens for output in empty_engine(QWEN).generate_all(asked)]
    monkeypatch.setattr("affix.engine.sizing.SET_ASIDE_SHARE", 0)
    engine = new_engine(QWEN, token_budget=64)
    assert engine.info.state_slots == 3
    assert [output.tokens for output in engine.generate_all(asked)] == expected
    assert_idle(engine)


def test_anchors_are_the_whole_spans_that_the_ratio_pays_for():
    engine, spans = empty_engine(QWEN), [span(n, 50) for n in range(4)]
    asked = request(text(4, 20), *spans, text(3, 9), reuse=Reuse(anchor_ratio=0.5))
    same = request(text(4, 20), spans[0], spans[1].tokens, spans[2], spans[3].tokens, text(3, 9))
    expected = reused_logits(tiny_model(QWEN), same.layout.prompt, 1, "composition")
    torch.testing.assert_close(engine.logits(asked), expected[-1:], atol=2e-3, rtol=0)
    assert len(engine.generate(asked).report.recomputed) == 2 * 50 + 2


def test_marked_parts_and_pml_modules_are_reused():
    engine, words = empty_engine(QWEN), "The ferry leaves at seven. " * 4
    chat = engine.prompts.chat([Message("user", [Part(words, span=True), Part("When?")])])
    schema = parse_schema(f'<schema name="s"><module name="m">Note: {words}</module></schema>')
    pml = engine.prompts.pml(schema, parse_prompt('<prompt schema="s"><m/>When?</prompt>'))
    for layout in chat, pml:
        asked = Request(layout, Sampling(max_tokens=1))
        expected = reused_logits(tiny_model(QWEN), layout.prompt, 1, "composition")
        torch.testing.assert_close(engine.logits(asked), expected[-1:], atol=2e-3, rtol=0)
        assert [each.source for each in engine.generate(asked).report.spans] == ["device"]


def test_discovery_leaves_moved_text_to_be_computed():
    engine, moved = empty_engine(QWEN, discover=True), text(1, 300)
    engine.generate(request(text(2, 40), moved, text(3, 80)))
    assert_exact(engine, QWEN, request(text(4, 50), moved, text(5, 80)))
