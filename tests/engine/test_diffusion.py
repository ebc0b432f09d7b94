"""Diffusion decoding against the upstream fixtures, and ACache against a dense reference."""

import json
from dataclasses import replace

import pytest
import torch

from affix.bench.common.random_models import shape_folder
from affix.engine import Denoising, Layout, Request, RequestError, Reuse, Sampling, sizing
from affix.engine.models import ops, transformer
from affix.engine.models.checkpoint import inspect_model
from affix.engine.requests.request import Resume
from support.dense_reuse import dense_reuse
from support.engines import assert_idle, empty_engine, new_engine, packed, request, span, text
from support.tiny_models import DIFFUSION_FAMILIES, tiny_model

SPAN, OTHER, QUERY = span(1, 45, head=()), span(2, 18, head=()), text(3, 11)
LAYOUTS = {
    "prefix": Layout(packed(SPAN, QUERY)),
    "infix": Layout(packed(QUERY, SPAN, text(4, 4))),
    "suffix": Layout(packed(QUERY), packed(SPAN)),
    "around": Layout(packed(QUERY, SPAN), packed(OTHER, text(5, 2))),
}


def denoised(layout, reuse=None, *, max_tokens=20, sampling=None, **settings):
    asked = request(max_tokens=max_tokens, reuse=reuse, **(sampling or {}))
    return replace(
        asked,
        layout=layout,
        denoising=Denoising(**{"block_length": 8, "cache": "dual", **settings}),
    )


def fixture_cases(family):
    expected = json.loads((tiny_model(family) / "expected.json").read_text())
    for prompt in expected["prompts"]:
        for case in prompt["cases"]:
            settings = Denoising(block_length=case["block_length"], cache=case["mode"])
            sampling = Sampling(max_tokens=32, ignore_eos=True)
            yield (
                Request(Layout.of_tokens(prompt["prompt_ids"]), sampling, denoising=settings),
                case,
            )


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_fixtures_match_alone_and_batched(family):
    engine = empty_engine(family)
    requests, cases = zip(*fixture_cases(family), strict=True)
    for asked, case in zip(requests, cases, strict=True):
        before = engine.stats().counters.forward_passes
        assert engine.generate(asked).tokens == case["output_ids"]
        assert engine.stats().counters.forward_passes - before <= case["forward_passes"]
    batched = engine.generate_all(requests)
    assert [output.tokens for output in batched] == [case["output_ids"] for case in cases]
    assert_idle(engine)


@pytest.mark.parametrize("family", DIFFUSION_FAMILIES)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_ratio_one_equals_plain_dual(family, layout):
    # At 0.999 every token is an anchor too, but through the probe and the hidden slots.
    settings = Reuse(cache=False), Reuse(anchor_ratio=1), Reuse(anchor_ratio=0.999)
    plain, whole, probed = empty_engine(family).generate_all(
        [denoised(layout, r) for r in settings]
    )
    assert plain.tokens == whole.tokens == probed.tokens


@pytest.mark.parametrize("family", [*DIFFUSION_FAMILIES, "llada_moe"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    "reuse",
    [
        Reuse(anchor_ratio=0),
        Reuse(),
        Reuse(anchor_selector="deviation"),
        Reuse(anchor_ratio=0.3, anchors_only=True),
    ],
    ids=["direct", "attention", "deviation", "ablation"],
)
def test_other_ratios_equal_a_dense_reference(family, layout, reuse):
    engine = empty_engine(family)
    asked = denoised(layout, reuse, max_tokens=12, block_length=4, steps_per_block=1)
    output = engine.generate(asked)
    mask, first = engine.spec.mask_token, layout.prompt_end - engine.spec.shifted_logits
    canvas = [mask] * 12
    for start in range(0, 12, 4):
        logits = dense_reuse(
            tiny_model(family),
            layout,
            canvas,
            output.report.anchors,
            causal=False,
            anchors_only=reuse.anchors_only,
        ).logits[first + start :][:4]
        if not start:
            torch.testing.assert_close(engine.logits(asked), logits, atol=2e-3, rtol=0)
        logits[:, mask] = -torch.inf
        canvas[start : start + 4] = logits.argmax(-1).tolist()
    assert output.tokens == canvas
    assert_idle(engine)


def test_dream_recomputes_the_span_token_before_its_block():
    report = (
        empty_engine("dream").generate(denoised(LAYOUTS["around"], Reuse(anchor_ratio=0))).report
    )
    assert report.anchors == (len(QUERY) + len(SPAN) - 1,)


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("cache", ["dual", "prefix", "none"])
def test_steps_per_block_fixes_the_number_of_passes(family, cache):
    engine = empty_engine(family)
    before = engine.stats().counters.forward_passes
    output = engine.generate(denoised(Layout(packed(QUERY)), steps_per_block=3, cache=cache))
    assert len(output.tokens) == 20
    assert engine.stats().counters.forward_passes - before == 9


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("cache", ["dual", "prefix", "none"])
def test_a_sampled_request_resumes_from_anywhere(family, cache):
    engine = empty_engine(family)
    asked = denoised(LAYOUTS["around"], sampling={"temperature": 2.0}, cache=cache)
    whole = engine.generate(asked)
    for sent in (3, 8, 13):
        resume = Resume(tuple(whole.tokens[:sent]), whole.report.anchors)
        assert engine.generate(replace(asked, resume=resume)).tokens == whole.tokens[sent:]
    assert engine.generate(replace(asked, choice=1)).tokens != whole.tokens


def test_spans_are_encoded_once_and_only_anchors_take_private_pages():
    engine = empty_engine("llada", pages=100)
    document = span(6, 320, head=())
    requests = [
        denoised(Layout(packed(text(i, 12), document, QUERY)), max_tokens=9) for i in range(8)
    ]
    together = engine.generate_all(requests)
    counters = engine.stats().counters
    assert (counters.encoded_spans, counters.peak_pages_in_use) == (1, 20 + 8 * 6)
    for asked, batched in zip(requests, together, strict=True):
        alone = engine.generate(asked)
        assert (alone.tokens, alone.report.anchors) == (batched.tokens, batched.report.anchors)
        assert alone.report.cached_tokens == 320 - 64


def test_the_mask_is_never_committed_and_one_in_the_prompt_is_never_filled():
    engine = empty_engine("llada")
    mask = engine.spec.mask_token
    layout = Layout(packed((*QUERY, mask, mask, 65)))
    output = engine.generate(denoised(layout, sampling={"logit_bias": {mask: 100}}))
    assert len(output.tokens) == 20
    assert mask not in output.tokens


def test_text_streams_from_the_left_and_stops_at_the_end_token():
    engine, layout = empty_engine("llada"), Layout(packed(QUERY))
    asked = denoised(layout, max_tokens=32)
    whole, pieces = engine.generate(asked), list(engine.stream(asked))
    assert len(pieces) >= 4
    assert "".join(piece.text for piece in pieces) == whole.text

    end = whole.tokens[9]
    before = engine.stats().counters.recomputes
    cut = engine.generate(denoised(layout, max_tokens=32, sampling={"stop_token_ids": (end,)}))
    assert (cut.tokens, cut.finish_reason) == (whole.tokens[: whole.tokens.index(end) + 1], "stop")
    assert engine.stats().counters.recomputes - before <= 2


def test_options_of_the_other_family_are_refused():
    with pytest.raises(RequestError, match="presence_penalty needs a causal model"):
        empty_engine("llada").generate(request(QUERY, presence_penalty=1))
    with pytest.raises(RequestError, match="are for diffusion models"):
        empty_engine("llama").generate(replace(request(), layout=LAYOUTS["suffix"]))


def test_a_long_pass_takes_its_mlp_a_slice_at_a_time(monkeypatch):
    monkeypatch.setenv("AFFIX_NATIVE", "0")  # The pass that a GPU runs.
    engine, asked = new_engine("dream"), denoised(LAYOUTS["around"], Reuse(cache=False))
    whole, widest, activate = engine.logits(asked), [], ops.activate
    monkeypatch.setattr(transformer, "MLP_ROWS", 30)
    monkeypatch.setattr(
        ops, "activate", lambda x, *how: widest.append(x.shape) or activate(x, *how)
    )
    torch.testing.assert_close(engine.logits(asked), whole)
    assert max(rows for rows, width in widest if width == 2 * engine.spec.mlp_size) == 30


def test_a_pass_too_long_for_a_gpus_spare_memory_is_refused(monkeypatch, tmp_path):
    dream, gpu = inspect_model(shape_folder("dream-7b", tmp_path)), torch.device("cuda")
    for spare, fits in [(3 << 30, False), (7 << 30, True)]:
        monkeypatch.setattr(sizing, "free_memory", lambda device, spare=spare: spare)
        assert (sizing.longest_pass(dream, torch.bfloat16, gpu) > 50_000) == fits

    monkeypatch.setattr(sizing, "longest_pass", lambda *_: 50)
    engine = new_engine("dream")
    assert len(engine.generate(denoised(LAYOUTS["prefix"])).tokens) == 20
    with pytest.raises(RequestError, match=r"request takes 76 tokens .* room for 50"):
        engine.generate(denoised(LAYOUTS["prefix"], Reuse(cache=False)))
    with pytest.raises(RequestError, match="span-9 takes 60 tokens"):
        engine.warm([span(9, 60, head=())])
