"""Anchors stay with the turn that brought their spans, so a conversation's history stays cached."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from affix.engine import Layout, Reuse
from affix.engine.requests.request import AnchorSelector, Resume
from support.dense_reuse import dense_reuse
from support.engines import (
    assert_idle,
    count_rows,
    empty_engine,
    new_engine,
    packed,
    request,
    span,
    text,
)
from support.tiny_models import tiny_model

SELECTORS = get_args(AnchorSelector)
# What ChatML puts between a user's text and the answer.
MARKER = (258, 10, 257, *b"assistant\n")
TURNS = [
    (text(1, 20), span(1, 60), text(2, 3), span(2, 45), text(3, 14) + MARKER),
    (text(4, 17) + MARKER,),
    (text(5, 6), span(3, 50), text(6, 11) + MARKER),
    (text(7, 19) + MARKER,),
]


def conversation(engine, selector="attention"):
    """Yields each turn's request and output. The answers go back as history."""
    history, reuse = [], Reuse(anchor_ratio=0.2, anchor_selector=selector)
    for turn in TURNS:
        for part in turn:
            if history and isinstance(part, tuple) and isinstance(history[-1], tuple):
                history[-1] += part
            else:
                history.append(part)
        asked = request(*history, reuse=reuse, logprobs=0)
        output = engine.generate(asked)
        yield asked, output
        history[-1] += tuple(output.tokens)


@pytest.mark.parametrize("selector", SELECTORS)
def test_cold_equals_warm_and_a_dense_reference_at_every_turn(selector):
    turns = list(conversation(empty_engine(token_budget=32), selector))
    for asked, warm in turns:
        engine = empty_engine()
        cold = engine.generate(asked)
        assert (cold.tokens, cold.report.anchors) == (warm.tokens, warm.report.anchors)
        anchors = warm.report.anchors
        dense = dense_reuse(tiny_model("llama"), asked.layout, warm.tokens, anchors, causal=True)
        expected = dense.logits[asked.layout.prompt_end - 1 : -1].log_softmax(-1).amax(-1)
        for output in (cold, warm):
            found = torch.tensor([each.logprob for each in output.logprobs])
            torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
        assert_idle(engine)
    first, second, third, fourth = (output.report.anchors for _, output in turns)
    assert first == second == third[:21]
    assert third == fourth
    assert len(third) == 21 + 10


def test_a_later_turns_spans_are_chosen_by_its_own_question():
    [_, (_, earlier), (asked, output), _] = conversation(empty_engine())
    late = asked.layout.shared[-1]
    asking = range(late.position + len(late), asked.layout.prompt_end)
    chosen = earlier.report.anchors
    dense = dense_reuse(
        tiny_model("llama"), asked.layout, [], chosen, causal=True, asking=asking, scored=late
    )
    best = dense.drawn.argsort(descending=True, stable=True)[:10] + late.position
    assert output.report.anchors == (*chosen, *sorted(best.tolist()))


@pytest.mark.parametrize("selector", SELECTORS)
def test_later_turns_and_retries_compute_their_new_text_and_a_page(selector, monkeypatch):
    engine = empty_engine(speculative_tokens=0)
    rows = count_rows(engine, monkeypatch)
    for number, (asked, _) in enumerate(conversation(engine, selector)):
        if len(TURNS[number]) == 1:
            assert rows[0] <= len(TURNS[number][0]) + 16
            assert rows[1:] == [1] * 7
        rows.clear()
        report = engine.generate(asked).report
        assert rows[0] == report.prompt_tokens - report.cached_tokens <= 16
        assert rows[1:] == [1] * 7
        rows.clear()


def test_other_settings_never_read_a_conversations_pages():
    engine = empty_engine()
    *_, (asked, _) = conversation(engine)
    others = [
        replace(asked, reuse=reuse)
        for reuse in (Reuse(), Reuse(anchor_ratio=0.3), replace(asked.reuse, anchors_only=True))
    ]
    warm = [engine.logits(other) for other in others]
    for other, logits in zip(others, warm, strict=True):
        torch.testing.assert_close(logits, empty_engine().logits(other), atol=2e-3, rtol=0)


def test_a_late_turn_resumes_elsewhere_and_survives_preemption():
    *_, (asked, _) = conversation(empty_engine())
    asked = replace(asked, sampling=replace(asked.sampling, max_tokens=60))
    whole = empty_engine().generate(asked)
    moved = replace(asked, resume=Resume(tuple(whole.tokens[:5]), whole.report.anchors))
    assert empty_engine().generate(moved).tokens == whole.tokens[5:]

    engine = new_engine(pages=40)
    rivals = [request(text(seed, 10), max_tokens=120) for seed in range(3)]
    assert engine.generate_all([*rivals, asked])[-1].tokens == whole.tokens
    assert engine.stats().counters.preemptions
    assert_idle(engine)


def test_without_a_turn_marker_the_end_of_the_prompt_chooses_for_all():
    parts = span(1, 60), text(2, 30), span(3, 50), text(6, 11)
    asked = request(*parts, reuse=Reuse(anchor_ratio=0.2))
    dense = dense_reuse(
        tiny_model("llama"), Layout(packed(*parts)), [], causal=True, asking=range(140, 151)
    )
    tokens = torch.tensor([*range(60), *range(90, 140)])
    best = tokens[dense.drawn.argsort(descending=True, stable=True)[:22]]
    assert empty_engine().generate(asked).report.anchors == tuple(sorted(best.tolist()))
