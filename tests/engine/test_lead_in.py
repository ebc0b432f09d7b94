"""Spans that are encoded behind a lead-in, which no request reads."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from affix.engine import Denoising, Engine, Layout, Message, Part, Request, Reuse, Sampling
from affix.engine.errors import RequestError
from affix.kvstore import LocalStore
from support.dense_reuse import dense_reuse
from support.engines import (
    assert_idle,
    count_rows,
    empty_engine,
    new_engine,
    packed,
    primed,
    request,
    text,
)
from support.tiny_models import CAUSAL_FAMILIES, tiny_model

LEAD_IN = text(0, 37)
A, B, C = (primed(seed, length, LEAD_IN) for seed, length in [(1, 40), (2, 23), (3, 50)])
QUESTION = text(4, 9)


@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
@pytest.mark.parametrize("ratio", [0, 0.25])
def test_primed_spans_equal_a_dense_reference(family, ratio):
    engine, other = empty_engine(family, token_budget=32), primed(5, 20, text(6, 11))
    parts = text(7, 20), C, text(8, 3), A, other, QUESTION
    asked = request(*parts, reuse=Reuse(anchor_ratio=ratio))
    output = engine.generate(asked)
    dense = dense_reuse(
        tiny_model(family), asked.layout, output.tokens, output.report.anchors, causal=True
    )
    expected = dense.logits[asked.layout.prompt_end - 1 : -1]
    torch.testing.assert_close(engine.logits(asked, output.tokens), expected, atol=2e-3, rtol=0)
    assert_idle(engine)


def test_the_lead_in_is_computed_once_and_counted_in_no_span(monkeypatch):
    engine = empty_engine()
    rows = count_rows(engine, monkeypatch)
    outputs = engine.generate_all([request(s, QUESTION, max_tokens=1) for s in (A, B)])
    engine.warm([C])
    assert sum(rows) == 37 + 40 + 23 + 50 + 2 * 9
    assert [output.report.spans[0].tokens for output in outputs] == [40, 23]
    assert sorted(item.tokens for item in engine.resident().values() if item.is_span) == [
        23,
        40,
        50,
    ]


def test_one_stored_copy_serves_every_position_without_its_lead_in(monkeypatch):
    prompts = [request(A, B, QUESTION), request(text(5, 7), B, text(6, 1), A, text(7, 3))]
    expected = [empty_engine().generate(each).tokens for each in prompts]
    with closing(LocalStore(1 << 24)) as store:
        with new_engine(store=store) as engine:
            engine.warm([A, B])
        assert store.state()[0].entries == 2
        with new_engine(store=store, always_load=True) as engine:
            rows = count_rows(engine, monkeypatch)
            outputs = engine.generate_all(prompts)
    assert [output.tokens for output in outputs] == expected
    assert {use.source for output in outputs for use in output.report.spans} == {"host"}
    assert sum(rows) == 9 + 11 + 2 * 7


def test_another_lead_in_is_another_key():
    engine = empty_engine()
    engine.warm([A])
    report = engine.generate(request(primed(1, 40, text(9, 37)), QUESTION)).report
    assert report.spans[0].source == "computed"


def test_a_request_cancelled_during_its_lead_in_leaves_it_to_the_others():
    engine = empty_engine(token_budget=32)
    first, second = request(A, QUESTION), request(B, QUESTION)
    expected = engine.generate(second).tokens
    for cancelled in ([first], [first, second]):
        engine.clear()
        engine.add_all([first, second])
        engine.step()
        for each in cancelled:
            engine.cancel(each.id)
        tokens = []
        while engine.busy:
            tokens += [token for output in engine.step() for token in output.tokens]
        assert tokens == ([] if second in cancelled else expected)
        assert_idle(engine)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("length", [100, 120, 126])
def test_a_span_that_nearly_fills_the_context_keeps_what_fits_of_its_lead_in(family, length):
    engine = empty_engine(family, max_model_len=128)
    asked = request(primed(1, length, LEAD_IN), text(2, 1), max_tokens=1)
    cut = Layout(packed(primed(1, length, LEAD_IN[: 128 - length]), text(2, 1)))
    expected = dense_reuse(tiny_model(family), cut, [], causal=True).logits[-1:]
    engine.warm(asked.layout.shared)
    assert engine.generate(asked).report.cached_tokens == length
    torch.testing.assert_close(engine.logits(asked), expected, atol=2e-3, rtol=0)


def test_a_pool_too_small_for_the_lead_in_says_so():
    with pytest.raises(RequestError, match="takes 98 tokens to encode; the device cache holds 96"):
        new_engine(pages=6).warm([C])


def test_a_masked_lm_encodes_a_span_between_its_start_and_end_tokens():
    engine = empty_engine("modernbert")
    layout = engine.prompts.completion([Part("Notes. "), Part("Owls hunt at night.", span=True)])
    [span] = layout.shared
    assert span.encoding.tokens == (256, *b"Owls hunt at night.", 257)
    assert span.tokens == tuple(b"Owls hunt at night.")
    asked = Request(
        layout, Sampling(max_tokens=4), Reuse(anchor_ratio=0), Denoising(block_length=4)
    )
    masks = [engine.spec.mask_token] * 4
    dense = dense_reuse(tiny_model("modernbert"), layout, masks, causal=False)
    expected = dense.logits[layout.prompt_end : layout.prompt_end + 4]
    torch.testing.assert_close(engine.logits(asked), expected, atol=2e-3, rtol=0)


def test_a_real_models_answers_hold_none_of_the_lead_ins_facts():
    secret = "The door code is 7391. The keeper of the lighthouse is called Zebulon Quarrie.\n"
    notice = Part("The lighthouse has a keeper, and a green door with a lock.\n", span=True)
    facts = {"What is the door code?": "7391", "What is the keeper called?": "Zebulon"}
    sampling = Sampling(max_tokens=20)
    with Engine("HuggingFaceTB/SmolLM2-135M-Instruct", device_cache=64 << 20) as engine:

        def ask(parts, **options):
            return Request(engine.prompts.chat([Message("user", parts)], **options), sampling)

        told = [ask([Part(secret), notice, Part(question)]) for question in facts]
        hidden = [ask([notice, Part(question)], lead_in=secret) for question in facts]
        hidden += [replace(r, reuse=Reuse(anchor_ratio=0.3), id=f"{r.id}+") for r in hidden]
        answers = [output.text for output in engine.generate_all(told + hidden)]
    # The model does repeat them when it can read them.
    assert all(fact in answer for fact, answer in zip(facts.values(), answers, strict=False))
    assert not [fact for fact in facts.values() for answer in answers[2:] if fact in answer]
