"""Which span tokens each selector recomputes."""

from dataclasses import replace

import pytest
import torch

from affix.engine import Denoising, Layout, Reuse
from support.dense_reuse import dense_model, dense_reuse
from support.engines import assert_idle, empty_engine, packed, request, span, text
from support.tiny_models import DIFFUSION_FAMILIES, tiny_model

A, B = span(1, 40), span(2, 20)
PARTS = (text(3, 20), A, text(4, 5), B, text(5, 12))
SPAN_TOKENS = torch.tensor([*range(20, 60), *range(65, 85)])


def anchors(engine, selector, ratio=0.2, **sampling):
    reuse = Reuse(anchor_ratio=ratio, anchor_selector=selector)
    found = engine.generate(request(*PARTS, reuse=reuse, **sampling)).report.anchors
    assert_idle(engine)
    return list(found)


def top(scores, count=12):
    return sorted(SPAN_TOKENS[scores.argsort(descending=True, stable=True)[:count]].tolist())


@pytest.mark.parametrize("family", ["llama", "mistral", "mpt", "gpt2"])
def test_causal_attention_anchors_are_those_the_question_attends_to(family):
    layout = Layout(packed(*PARTS))
    dense = dense_reuse(tiny_model(family), layout, [], causal=True, asking=range(85, 97))
    assert anchors(empty_engine(family, token_budget=32), "attention") == top(dense.drawn)


@pytest.mark.parametrize("family", DIFFUSION_FAMILIES)
def test_diffusion_attention_anchors_are_those_the_masks_attend_to(family):
    engine = empty_engine(family)
    layout = Layout(packed(*PARTS[:3]), packed(*PARTS[3:]))
    masks = [engine.spec.mask_token] * 8
    dense = dense_reuse(tiny_model(family), layout, masks, causal=False, asking=range(65, 73))
    asked = replace(request(), layout=layout, denoising=Denoising(block_length=4))
    assert list(engine.generate(asked).report.anchors) == top(dense.drawn)


def test_deviation_anchors_are_those_whose_kv_moves_most():
    model = dense_model(tiny_model("llama"))

    def second_layer_kv(tokens, first_position):
        positions = first_position + torch.arange(len(tokens))
        layer = model(torch.tensor([tokens]), position_ids=positions[None]).past_key_values.layers[
            1
        ]
        return torch.cat((layer.keys[0], layer.values[0]))

    layout = Layout(packed(*PARTS))
    alone = [second_layer_kv(s.encoding.tokens, s.shift)[:, s.start :] for s in layout.shared]
    moved = second_layer_kv(layout.tokens, 0)[:, SPAN_TOKENS] - torch.cat(alone, 1)
    assert anchors(empty_engine(token_budget=32), "deviation") == top(moved.square().sum((0, 2)))


def test_first_takes_the_same_share_of_each_span():
    assert anchors(empty_engine(), "first") == [*range(20, 28), *range(65, 69)]


def test_random_anchors_follow_the_seed():
    one, again, other = (anchors(empty_engine(), "random", seed=seed) for seed in (1, 1, -2))
    assert one == again != other
    assert len(one) == 12
    assert set(one) <= set(SPAN_TOKENS.tolist())


@pytest.mark.parametrize(("ratio", "count"), [(0.001, 1), (0.35, 21), (0.55, 33)])
def test_the_budget_rounds_up_but_not_from_float_noise(ratio, count):
    assert len(anchors(empty_engine(), "first", ratio)) == count


def test_kv_under_anchors_serves_another_question_only_up_to_the_first_span():
    engine, reuse = empty_engine(), Reuse(anchor_ratio=0.2)
    for seed in range(2):
        report = engine.generate(request(*PARTS, text(seed, 4), reuse=reuse)).report
    assert (report.prefix_tokens, report.cached_tokens) == (16, 16 + 60 - 12)
