"""KV that is kept from earlier requests, against dense attention over the same history."""

import random
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from affix.engine import Engine, Layout, Reuse
from affix.engine.models.checkpoint import inspect_model
from affix.engine.requests.layout import Encoding, Private, Shared
from affix.engine.scheduling.discovery import END_TOKENS, SEAM_TOKENS
from affix.kvstore.tiers.store import LocalStore
from support.dense_reuse import dense_reuse
from support.engines import assert_idle, count_rows, empty_engine, new_engine, request, span, text
from support.tiny_models import tiny_model

OPENING, TOOLS, TURNS, QUESTION = text(1, 100), text(2, 200), text(3, 300), text(4, 70)
FIRST = OPENING + text(5, 20) + TOOLS + TURNS + QUESTION
EDITED = OPENING + text(6, 31) + TOOLS + TURNS + QUESTION
EXACT = Reuse(discover=False)


@pytest.fixture
def engine():
    engine = empty_engine(discover=True)
    yield engine
    assert_idle(engine)


def ask(engine, *parts, **options):
    return engine.generate(request(*parts, **options))


def computed(output):
    return output.report.prompt_tokens - output.report.cached_tokens


def as_slices(prompt, earlier, kept):
    """The prompt, with each kept run as a slice of the earlier prompt's encoding."""
    segments, done = [], 0
    for use in kept:
        there = bytes(earlier).index(bytes(prompt[use.start : use.start + use.tokens]))
        segments += [Private(prompt[done : use.start], done)] * (done < use.start)
        segments.append(Shared(Encoding(earlier), there, there + use.tokens, use.start, "kept"))
        done = use.start + use.tokens
    return Layout((*segments, Private(prompt[done:], done)))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "mpt", "gemma3_text"])
@pytest.mark.parametrize(
    "prompt",
    [EDITED, OPENING + TURNS + QUESTION, text(7, 9) + TURNS + text(8, 3) + TOOLS + QUESTION],
    ids=["changed", "removed", "reordered"],
)
def test_kept_kv_is_the_earlier_prompts_at_its_new_positions(family, prompt):
    engine = empty_engine(family, discover=True)
    first = ask(engine, FIRST, max_tokens=1)
    output = ask(engine, prompt, max_tokens=6, logprobs=0)

    assert {use.request for use in output.report.kept} == {first.request_id}
    assert computed(output) <= 16 + 31 + 2 * SEAM_TOKENS + END_TOKENS + 12
    layout = as_slices(prompt, FIRST, output.report.kept)
    dense = dense_reuse(engine.spec.folder, layout, output.tokens, causal=True).logits
    expected = dense[len(prompt) - 1 : -1].log_softmax(-1)[range(6), output.tokens]
    found = torch.tensor([each.logprob for each in output.logprobs])
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    assert_idle(engine)


def test_seams_and_the_prompts_end_are_computed(engine, monkeypatch):
    ask(engine, FIRST)
    rows = count_rows(engine, monkeypatch)
    output = ask(engine, EDITED, max_tokens=1)
    [kept] = output.report.kept
    assert (kept.start, kept.source) == (len(OPENING) + 31 + SEAM_TOKENS, "device")
    assert kept.start + kept.tokens == len(EDITED) - END_TOKENS
    assert output.report.prefix_tokens == 96 and sum(rows) == computed(output)


def test_an_answer_is_kept_too(engine):
    answer = tuple(ask(engine, OPENING, max_tokens=120, temperature=1).tokens)
    [kept] = ask(engine, text(9, 30) + answer + QUESTION).report.kept
    assert kept.tokens >= 120 - SEAM_TOKENS - 16


def test_later_turns_and_retries_compute_only_their_new_text(engine):
    ask(engine, FIRST)
    prompt, output = EDITED, ask(engine, EDITED)
    again = ask(engine, EDITED)
    assert again.tokens == output.tokens and computed(again) <= 16
    for turn in range(12):
        prompt += (*output.tokens, *text(20 + turn, 25))
        output = ask(engine, prompt)
        assert 25 <= computed(output) <= 25 + 16


def test_an_ordinary_conversation_stays_exact(engine):
    prompt = FIRST
    for turn in range(6):
        output = ask(engine, prompt)
        assert not output.report.kept
        prompt = prompt[: -turn - 1] + text(30 + turn, 40)


@pytest.mark.parametrize("reuse", [EXACT, Reuse(anchor_ratio=1), Reuse(cache=False)])
def test_an_exact_request_reads_nothing_that_was_kept(engine, reuse):
    ask(engine, FIRST)
    kept = engine.logits(request(EDITED))
    later = EDITED + text(10, 40)
    ask(engine, later)
    plain = empty_engine().logits(request(EDITED))
    assert not torch.allclose(kept, plain, atol=1e-4)

    output = ask(engine, later, reuse=reuse)
    assert not output.report.kept and output.report.prefix_tokens == 128 * reuse.cache
    torch.testing.assert_close(
        engine.logits(request(EDITED, reuse=reuse)), plain, atol=1e-4, rtol=0
    )


def test_an_exact_prefix_always_wins(engine):
    ask(engine, FIRST)
    ask(engine, EDITED)
    exact = ask(engine, EDITED, reuse=EXACT)
    after = ask(engine, EDITED)
    assert not after.report.kept and after.tokens == exact.tokens


@pytest.mark.parametrize("other", [Reuse(tenant="b"), Reuse(salt="b")])
def test_nothing_crosses_a_tenant_or_a_salt(engine, other):
    ask(engine, FIRST)
    assert not ask(engine, EDITED, reuse=other).report.cached_tokens


def test_what_is_deleted_is_never_matched_and_takes_what_it_shaped(engine):
    ask(engine, FIRST, reuse=Reuse(tag="first"))
    assert ask(engine, text(11, 20) + TOOLS + TURNS + QUESTION).report.kept
    engine.drop(["first"])
    assert len(engine.routing_keys()) <= 1  # The page before the first kept token.
    assert not ask(engine, text(12, 20) + TOOLS + TURNS + QUESTION).report.cached_tokens


def test_a_request_that_outlives_a_deletion_leaves_nothing_to_match(engine):
    ask(engine, FIRST, reuse=Reuse(tag="first"))
    engine.add(request(text(11, 20) + TOOLS + TURNS + QUESTION, max_tokens=40))
    assert not any(output.final for output in engine.step())
    engine.drop(["first"])
    while engine.busy:
        engine.step()
    assert not ask(engine, text(12, 20) + TOOLS + TURNS + QUESTION).report.cached_tokens


def test_text_around_spans_is_kept(engine):
    shared = span(13, 80)
    ask(engine, OPENING, shared, TOOLS + TURNS + QUESTION)
    output = ask(engine, text(14, 33), shared, text(15, 5) + TURNS + QUESTION)
    assert [use.source for use in (*output.report.spans, *output.report.kept)] == ["device"] * 2
    assert computed(output) == 33 + 5 + SEAM_TOKENS + END_TOKENS


def test_kv_is_computed_again_once_much_of_its_context_has_changed(engine):
    outputs = [text(100 + number, 60) for number in range(10)]
    ask(engine, sum(outputs, ()) + TURNS + QUESTION)
    moved = []
    for edit in range(50):
        outputs[edit % 10] = text(200 + edit, 60)
        prompt = sum(outputs, ()) + TURNS + QUESTION
        middle = len(prompt) - len(QUESTION) - len(TURNS) // 2
        kept = ask(engine, prompt, max_tokens=1).report.kept
        moved.append(any(use.start <= middle < use.start + use.tokens for use in kept))
    assert 3 <= moved.count(False) <= 20


def test_kept_pages_come_back_from_a_lower_tier():
    with closing(LocalStore(2**26)) as store:
        engine = new_engine(pages=128, discover=True, store=store, always_load=True)
        ask(engine, FIRST)
        output = ask(engine, EDITED)
        later = (*EDITED, *output.tokens, *text(16, 30))
        expected = empty_engine(discover=True)
        ask(expected, FIRST), ask(expected, EDITED)
        for filler in range(3):
            ask(engine, text(200 + filler, 1900), reuse=Reuse(salt="other"))
            engine._transfers.flush()

        restored = ask(engine, later)
        assert "host" in {use.source for use in restored.report.kept}
        assert computed(restored) <= 30 + 16 and restored.tokens == ask(expected, later).tokens
        engine.close()


def test_what_has_been_evicted_is_computed():
    engine = new_engine(pages=64, discover=True)
    ask(engine, FIRST)
    ask(engine, text(17, 1000), reuse=Reuse(salt="other"))
    assert ask(engine, EDITED).tokens == ask(empty_engine(), EDITED).tokens
    assert_idle(engine)


def test_a_prompt_that_fills_the_pool_is_served_all_the_same():
    engine = new_engine(pages=46, discover=True)
    ask(engine, FIRST)
    assert len(ask(engine, text(18, 7) + TURNS + text(19, 7) + TOOLS + text(20, 210)).tokens) == 8
    assert_idle(engine)


def test_choices_and_preempted_requests_give_the_same_tokens():
    def answers(pages):
        engine = new_engine(pages=pages, discover=True)
        ask(engine, FIRST)
        first = request(EDITED, max_tokens=150, temperature=1)
        outputs = engine.generate_all([replace(first, choice=n, id=str(n)) for n in range(3)])
        assert_idle(engine)
        return [output.tokens for output in outputs], engine.stats().counters.preemptions

    (roomy, _), (tight, preemptions) = answers(512), answers(66)
    assert preemptions and tight == roomy


def test_while_it_is_off_it_counts_what_it_would_have_saved(engine):
    off = new_engine()
    for each in (engine, off):
        ask(each, FIRST)
    kept, plain = ask(engine, EDITED), ask(off, EDITED)
    assert not plain.report.kept and not off.routing_keys() - off.resident().keys()
    assert off.stats().counters.savings[""].discoverable_tokens == computed(plain) - computed(kept)


def test_earlier_text_expires(monkeypatch):
    engine = new_engine(discover=True, discovery_ttl=100)
    ask(engine, FIRST)
    later = time.time() + 101
    monkeypatch.setattr("time.time", lambda: later)
    assert not ask(engine, EDITED).report.kept


@pytest.mark.parametrize("family", ["gpt2", "llada"])
def test_a_model_whose_kv_cannot_move_keeps_nothing(family):
    engine = new_engine(family, discover=True)
    ask(engine, FIRST[:400])
    assert not ask(engine, EDITED[:411]).report.kept


@pytest.mark.parametrize("seed", range(4))
def test_under_any_traffic_one_layer_gives_full_attentions_tokens(seed):
    """A first layer's KV depends on no context, so there kept KV has to be exact."""
    draw, model = random.Random(seed), tiny_model("llama", num_hidden_layers=1)
    pieces = [text(300 + n, draw.randrange(5, 150)) for n in range(8)] + [span(9, 40), (65,) * 90]
    page_bytes = inspect_model(model).kv_shape("float32").bytes_per_token * 16
    options = {"dtype": "float32", "token_budget": 96, "always_load": True}
    with (
        closing(LocalStore(120 * page_bytes)) as store,
        Engine(
            model, device_cache=70 * page_bytes, store=store, discover=True, **options
        ) as engine,
        Engine(model, device_cache=2**22, **options) as plain,
    ):
        asked, tokens, kept = {}, defaultdict(list), 0
        while len(asked) < 50 or engine.busy:
            if len(asked) < 50 and draw.random() < 0.15:
                parts, reuse = (
                    draw.choices(pieces, k=draw.randint(2, 5)),
                    Reuse(tag=str(len(asked))),
                )
                each = request(*parts, max_tokens=draw.randint(1, 30), reuse=reuse)
                engine.add(asked.setdefault(each.id, each))
            if draw.random() < 0.01:
                engine.drop([str(draw.randrange(50))])
            for output in engine.step():
                assert not output.error
                tokens[output.request_id] += output.tokens
                kept += bool(output.report and output.report.kept)
        assert_idle(engine)
        for id, each in asked.items():
            assert tokens[id] == plain.generate(replace(each, reuse=Reuse(cache=False))).tokens
    assert kept > 10
