"""Anchors that are chosen and recomputed only in the first layers."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from affix.engine import Engine, Reuse
from affix.engine.errors import RequestError
from affix.engine.requests.request import AnchorSelector
from support.dense_reuse import dense_reuse
from support.engines import assert_idle, empty_engine, primed, request, span, text
from support.tiny_models import tiny_model

MARKER = (258, 10, 257, *b"assistant\n")
FIRST = (text(3, 20), span(1, 70), text(4, 5), primed(2, 50, text(0, 9)), text(5, 12) + MARKER)
SECOND = (*FIRST, span(6, 40), text(7, 9) + MARKER)
HALF = Reuse(anchor_ratio=0.3, anchor_depth=0.5)


@pytest.fixture(params=[16, 512], ids=["chunked", "whole"])
def engine(request):
    folder = tiny_model("llama", num_hidden_layers=5)
    return Engine(folder, dtype="float32", device_cache=8 << 20, token_budget=request.param)


def dense(engine, asked, *arguments, **options):
    folder = tiny_model("llama", num_hidden_layers=5)
    return dense_reuse(folder, asked.layout, *arguments, causal=True, depth=2, **options)


@pytest.mark.parametrize("selector", get_args(AnchorSelector))
@pytest.mark.parametrize("parts", [FIRST, SECOND], ids=["one turn", "two turns"])
def test_later_layers_read_the_spans_own_kv(engine, selector, parts):
    asked = request(*parts, reuse=replace(HALF, anchor_selector=selector))
    plain = request(text(8, 30))
    output, _ = engine.generate_all([asked, plain])
    expected = dense(engine, asked, output.tokens, output.report.anchors).logits
    expected = expected[asked.layout.prompt_end - 1 : -1]
    assert output.tokens == expected.argmax(-1).tolist()
    torch.testing.assert_close(engine.logits(asked, output.tokens), expected, atol=5e-3, rtol=0)
    assert_idle(engine)


def test_only_the_first_layers_attention_chooses(engine):
    asked = request(*FIRST, reuse=HALF)
    drawn = dense(engine, asked, [], asking=range(145, asked.layout.prompt_end)).drawn
    best = torch.tensor([*range(20, 90), *range(95, 145)])[drawn.argsort(descending=True)[:36]]
    assert engine.generate(asked).report.anchors == tuple(sorted(best.tolist()))


def test_the_same_anchors_at_another_depth_share_no_page(engine):
    shallow = request(*FIRST, reuse=replace(HALF, anchor_selector="first"))
    deep = replace(shallow, reuse=replace(shallow.reuse, anchor_depth=1))
    engine.generate(shallow)
    assert engine.generate(deep).report.prefix_tokens == 16
    assert engine.generate(shallow).report.cached_anchors == 36


def test_a_depth_is_refused_out_of_range_and_on_diffusion_models():
    with pytest.raises(RequestError, match=r"anchor_depth must be from 0\.1 to 1"):
        empty_engine().generate(request(*FIRST, reuse=Reuse(anchor_depth=0)))
    with pytest.raises(RequestError, match="anchor_depth needs a causal model"):
        empty_engine("llada").generate(request(text(1, 9), reuse=HALF))
