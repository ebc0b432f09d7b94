"""An engine with a calibration: what that changes, and what it leaves."""

import sys
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from affix.engine import Layout, Reuse
from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import inspect_model
from affix.engine.requests.validation import prepare
from affix.kvstore import LocalStore
from support.calibrations import REACH, random_calibration
from support.dense_attention import with_ratio
from support.dense_reuse import dense_model, dense_reuse
from support.engines import HEAD, empty_engine, new_engine, packed, request, span, text
from support.kernels import PATHS, threads, use_path
from support.tiny_models import tiny_model

PARTS = [part for n in range(4) for part in (text(n, 17), span(10 + n, 20))] + [text(5, 20)]
ANSWER = text(6, 4)


def calibrated(family="llama", seed=0, **options):
    return new_engine(family, calibration=random_calibration(family, seed)[0], **options)


def in_transformers(layout, anchors=(), family="llama", depth=None):
    """Spans are encoded by the plain model, and the request's own rows read corrected copies."""
    model, moved, own = (
        dense_model(tiny_model(family)),
        [],
        len(layout) + len(ANSWER) + len(anchors),
    )
    for each in layout.shared:
        middle = each.position + len(each) // 2
        moved += [min(middle, REACH) - (middle - each.shift)] * len(each.encoding.tokens)
        own -= len(each)
    moved = torch.tensor([*moved, *[0] * own])[:, None]
    modeling = sys.modules[type(model).__module__]
    attend = modeling.eager_attention_forward

    def corrected(module, queries, keys, values, *rest, **options):
        correction = random_calibration(family)[1].corrections[module.layer_idx]
        ratio, offset = moved * torch.from_numpy(correction).transpose(0, 1)[:, :, None]
        output, weights = attend(module, queries, keys, values, *rest, **options)
        changed = with_ratio(keys, ratio), values + offset
        output[:, -own:] = attend(module, queries, *changed, *rest, **options)[0][:, -own:]
        return output, weights

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modeling, "eager_attention_forward", corrected)
        dense = dense_reuse(tiny_model(family), layout, ANSWER, anchors, causal=True, depth=depth)
    return dense.logits[-5:-1]


@pytest.mark.parametrize(
    ("family", "path"),
    [*(("llama", path) for path in PATHS), *((f, PATHS[0]) for f in ("smollm3", "gpt_oss"))],
)
def test_spans_are_corrected_for_how_far_they_moved(family, path, monkeypatch):
    use_path(path, monkeypatch)
    with calibrated(family, token_budget=24) as engine:
        for reuse in (Reuse(), Reuse(anchor_ratio=0.2)):
            asked = request(*PARTS, reuse=reuse)
            expected = in_transformers(asked.layout, engine.generate(asked).report.anchors, family)
            torch.testing.assert_close(engine.logits(asked, ANSWER), expected, atol=2e-4, rtol=0)
    assert (empty_engine(family).logits(asked, ANSWER) - expected).abs().max() > 0.05


def test_anchors_keep_the_correction_in_the_layers_that_they_copy():
    asked = request(*PARTS, reuse=Reuse(anchor_ratio=0.2, anchor_depth=0.6))
    with calibrated() as engine:
        expected = in_transformers(asked.layout, engine.generate(asked).report.anchors, depth=2)
        torch.testing.assert_close(engine.logits(asked, ANSWER), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"quantization": "int4", "kv_dtype": "int8"}])
def test_only_requests_with_spans_change_and_drafts_change_none(options):
    exact = [
        request(text(1, 50)),
        request(*PARTS, reuse=Reuse(cache=False)),
        request(*PARTS, reuse=Reuse(anchor_ratio=1)),
        request(HEAD, span(1, 20), text(2, 5)),  # It is where it was encoded.
    ]
    asked = request(*PARTS, max_tokens=12)
    with calibrated(speculative_tokens=0, **options) as engine, new_engine(**options) as plain:
        for each in exact:
            assert torch.equal(engine.logits(each, ANSWER), plain.logits(each, ANSWER))
        assert (engine.logits(asked) - plain.logits(asked)).abs().max() > 0.05
        tokens = engine.generate(asked).tokens
    with calibrated(**options) as engine:
        drafted = engine.generate(request(*PARTS, max_tokens=12, prediction=tuple(tokens)))
    assert drafted.tokens == tokens
    assert drafted.drafts.accepted


@pytest.mark.parametrize("reuse", [Reuse(), Reuse(anchor_ratio=0.2)])
def test_calibrations_share_spans_and_what_precedes_them_and_nothing_else(reuse, tmp_path):
    asked, cached = request(*PARTS, reuse=reuse), []
    with closing(LocalStore(8 << 20, 0, tmp_path)) as store:
        for seed in (None, 0, 1, 0):
            options = {"store": store, "always_load": True}
            with new_engine(**options) if seed is None else calibrated(seed=seed, **options) as own:
                report = own.generate(asked).report
            cached.append((report.prefix_tokens, {use.source for use in report.spans}))
    assert cached[:3] == [(0, {"computed"}), (16, {"host"}), (16, {"host"})]
    # Which anchors were chosen is kept only in an engine.
    assert cached[3] == (16 if reuse.anchor_ratio else 80, {"host"})


def test_a_later_turn_finds_the_earlier_ones_kv():
    later = request(*PARTS[:5], span(20, 20), text(21, 5))
    with calibrated() as engine:
        cold = engine.logits(later)
        engine.clear()
        engine.generate(request(*PARTS[:5]))
        assert engine.generate(later).report.prefix_tokens == 48
        torch.testing.assert_close(engine.logits(later), cold, atol=1e-4, rtol=0)


def test_a_replica_goes_by_its_own_calibration_whatever_the_ingress_knew():
    asked = request(*PARTS)
    with calibrated() as engine, calibrated(seed=1) as other:
        for replica, ingress in (engine, empty_engine()), (other, engine), (empty_engine(), other):
            prepared = prepare(asked, ingress.info)
            assert replica.generate(prepared).tokens == replica.generate(asked).tokens


def test_a_lone_span_is_corrected_in_a_bidirectional_model():
    layout = Layout(packed(text(1, 9)), suffix=packed(span(2, 20, head=())))
    asked, plain = replace(request(max_tokens=2), layout=layout), empty_engine("modernbert")
    with calibrated("modernbert") as engine:
        assert (engine.logits(asked) - plain.logits(asked)).abs().max() > 0.05
        exact = replace(asked, reuse=Reuse(cache=False))
        assert torch.equal(engine.logits(exact), plain.logits(exact))


@pytest.mark.slow
def test_two_ranks_give_one_ranks_logits():
    asked = request(*PARTS)
    with threads(1), calibrated(device="cpu", tensor_parallel_size=2) as engine:
        logits = engine.logits(asked, ANSWER)
    torch.testing.assert_close(logits, in_transformers(asked.layout), atol=2e-4, rtol=0)


def test_other_files_are_refused(tmp_path):
    path, file = random_calibration("llama")[0], tmp_path / "file"
    with safe_open(path, "numpy") as opened:
        facts, tensors = opened.metadata(), load_file(path)

    def refused(reason, family="llama", given=file):
        with pytest.raises(ModelError, match=reason):
            new_engine(family, calibration=given)

    refused("there is no calibration file")
    refused("calibrates other weights", "qwen3", path)
    refused("is not a calibration", given=tiny_model("llama") / "model.safetensors")
    save_file(tensors, file, facts | {"version": "2"})
    refused("has format 2")
    for damaged in (b"", path.read_bytes()[:-8], path.read_bytes()[:-4] + b"\0\0\xc0\x7f"):
        file.write_bytes(damaged)
        refused("is damaged")
    fitted, spec = random_calibration("llama")[1], inspect_model(tiny_model("llama"))
    file.write_bytes(replace(fitted, corrections=fitted.corrections[1:]).serialized(spec))
    refused("doesn't fit the layers")
    for family in ("gpt2", "qwen3_next", "deepseek_v3"):
        refused(f"not supported for {family} models, which have", family, path)
