"""SDAR and LLaDA2 against whole canvases under a dense mask, in transformers."""

import math
from dataclasses import replace

import pytest
import torch

from affix.engine import Denoising, Layout, RequestError, Reuse
from affix.engine.requests.request import Resume
from support.dense_reuse import dense_reuse
from support.engines import (
    assert_idle,
    count_rows,
    empty_engine,
    new_engine,
    packed,
    primed,
    request,
    span,
    text,
)
from support.kernels import use_path
from support.stand_ins import MASK
from support.tiny_models import tiny_model

BLOCKS = {"sdar": 4, "sdar_moe": 6, "llada2_moe": 32}
SPANS = (text(1, 21), span(2, 43), text(3, 2), primed(4, 22, text(5, 13)), text(6, 9))
THRESHOLD = 0.2


def denoised(*parts, steps=None, **options):
    settings = Denoising(confidence_threshold=THRESHOLD, steps_per_block=steps)
    return replace(request(*parts, **options), denoising=settings)


def dense_decoding(family, layout, count, anchors=()):
    """Every pass computes the whole canvas up to its block's end. Gives the first's logits too."""
    size, origin, canvas, first = BLOCKS[family], layout.prompt_end, [], None
    while len(canvas) < count:
        canvas += [MASK] * (size - (origin + len(canvas)) % size)
        while masks := [place for place, token in enumerate(canvas) if token == MASK]:
            dense = dense_reuse(
                tiny_model(family), layout, canvas, anchors, causal=True, block=size
            )
            logits = dense.logits[origin:][masks]
            first = logits if first is None else first
            confidence, tokens = logits.softmax(-1)[:, :MASK].max(-1)
            for place, token, own in zip(masks, tokens.tolist(), confidence, strict=True):
                if own >= min(THRESHOLD, confidence.max()):
                    canvas[place] = token
    return canvas[:count], first


@pytest.mark.parametrize("path", ["native", "torch"])
@pytest.mark.parametrize("family", BLOCKS)
def test_cold_and_warm_answers_equal_dense_decoding(family, path, monkeypatch):
    use_path(path, monkeypatch)
    engine, asked = new_engine(family, token_budget=21), denoised(text(1, 90), max_tokens=15)
    expected, logits = dense_decoding(family, asked.layout, 15)
    cold, warm = engine.generate(asked), engine.generate(asked)
    assert cold.tokens == warm.tokens == expected
    assert warm.report.cached_tokens == (64 if family == "llada2_moe" else 80)
    torch.testing.assert_close(engine.logits(asked), logits, atol=2e-3, rtol=0)
    assert_idle(engine)


@pytest.mark.parametrize("family", BLOCKS)
@pytest.mark.parametrize("parts", [SPANS, SPANS[:2]], ids=["between", "last"])
@pytest.mark.parametrize(
    "reuse",
    [Reuse(), Reuse(anchor_ratio=0.3), Reuse(anchor_ratio=0.3, anchor_selector="deviation")],
    ids=["direct", "attention", "deviation"],
)
def test_spans_equal_a_dense_reference(family, parts, reuse):
    engine, asked = empty_engine(family, token_budget=21), denoised(*parts, reuse=reuse)
    cold, warm = engine.generate(asked), engine.generate(asked)
    expected, logits = dense_decoding(family, asked.layout, 8, cold.report.anchors)
    assert cold.tokens == warm.tokens == expected
    torch.testing.assert_close(engine.logits(asked), logits, atol=2e-3, rtol=0)
    assert_idle(engine)


@pytest.mark.parametrize("family", BLOCKS)
def test_anchors_are_what_the_question_and_the_first_masks_attend_to(family):
    asked, size = denoised(*SPANS, reuse=Reuse(anchor_ratio=0.2)), BLOCKS[family]
    end, masks = asked.layout.prompt_end, [MASK] * (size - asked.layout.prompt_end % size)
    asking = range(end - len(SPANS[-1]), end + len(masks))
    drawn = dense_reuse(
        tiny_model(family), asked.layout, masks, causal=True, block=size, asking=asking
    ).drawn
    places = torch.tensor([*range(21, 64), *range(66, 88)])
    expected = places[drawn.topk(math.ceil(0.2 * 65)).indices].sort().values.tolist()
    assert list(empty_engine(family).generate(asked).report.anchors) == expected


@pytest.mark.parametrize("family", BLOCKS)
def test_recomputing_every_span_token_is_full_attention(family):
    settings = Reuse(cache=False), Reuse(anchor_ratio=1), Reuse(anchor_ratio=0.999)
    outputs = empty_engine(family).generate_all([denoised(*SPANS, reuse=each) for each in settings])
    assert outputs[0].tokens == outputs[1].tokens == outputs[2].tokens


@pytest.mark.parametrize("family", ["sdar_moe", "llada2_moe"])
@pytest.mark.parametrize("rest", [lambda seed: text(seed, 30), lambda seed: span(seed, 30)])
def test_a_page_serves_no_prompt_that_differs_later_in_its_block(family, rest):
    engine = empty_engine(family)
    first, second = (denoised(text(1, 17), rest(seed), text(2, 40)) for seed in (3, 4))
    expected = engine.logits(second)
    engine.clear()
    engine.generate(first)
    torch.testing.assert_close(engine.logits(second), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", BLOCKS)
def test_finished_blocks_serve_the_next_turn_exactly(family):
    engine, opening = empty_engine(family), text(1, 21)
    answer = engine.generate(denoised(opening, max_tokens=80, steps=2)).tokens
    follow_up = denoised((*opening, *answer, *text(2, 9)), steps=2)
    warm = engine.generate(follow_up)
    assert warm.report.cached_tokens == 96
    assert warm.tokens == engine.generate(replace(follow_up, reuse=Reuse(cache=False))).tokens


def test_a_block_is_stored_by_the_next_ones_first_pass(monkeypatch):
    engine = new_engine("sdar")
    rows = count_rows(engine, monkeypatch)
    engine.generate(denoised(text(1, 10), max_tokens=10, steps=2))
    assert rows == [12, 4, 8, 4, 8, 4]


@pytest.mark.parametrize("family", BLOCKS)
def test_a_sampled_request_resumes_from_anywhere_and_survives_preemption(family):
    engine = empty_engine(family)
    asked = denoised(*SPANS, max_tokens=60, temperature=1.5, steps=3, reuse=Reuse(anchor_ratio=0.2))
    whole = engine.generate(asked)
    for sent, anchors in ((1, whole.report.anchors), (31, None), (47, whole.report.anchors)):
        resume = Resume(tuple(whole.tokens[:sent]), anchors)
        assert engine.generate(replace(asked, resume=resume)).tokens == whole.tokens[sent:]

    requests = [denoised(text(n, 20), max_tokens=100, temperature=1.5, steps=2) for n in range(3)]
    crowded = new_engine(family, pages=16)
    outputs = crowded.generate_all(requests)
    assert [each.tokens for each in outputs] == [engine.generate(each).tokens for each in requests]
    assert crowded.stats().counters.preemptions
    assert_idle(crowded)


def test_without_a_limit_it_fills_the_pool():
    engine = new_engine("sdar_moe", pages=4)
    output = engine.generate(denoised(text(1, 11), max_tokens=None, steps=1))
    assert output.finish_reason == "length" and len(output.tokens) > 16


def test_what_needs_full_attention_or_other_blocks_is_refused():
    engine = empty_engine("sdar")
    with pytest.raises(RequestError, match="suffix needs a bidirectional model"):
        engine.generate(replace(request(), layout=Layout(packed(text(1, 4)), packed(text(2, 4)))))
    with pytest.raises(RequestError, match="block_length is always 4"):
        engine.generate(replace(request(text(1, 4)), denoising=Denoising(block_length=8)))
