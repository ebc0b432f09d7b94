"""The whole engine on the Triton back end and padded steps, against itself on the CPU's."""

from dataclasses import replace

import pytest
import torch

from support.triton_devices import CUDA, needs_interpreter, on_both_devices

# isort: split
from affix.engine import Denoising, Engine, Layout, Request, Reuse, Sampling
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.launch import Gpu, Launch
from affix.engine.execution.executor import warm_up_plans
from support.calibrations import random_calibration
from support.dense_reuse import dense_reuse
from support.engines import assert_idle, empty_engine, new_engine, packed, request, span, text
from support.tiny_models import CAUSAL_FAMILIES, DIFFUSION_FAMILIES, RECENT_FAMILIES, tiny_model


def cases(families, interpreted):
    """Every family on CUDA, but only one in the interpreter, which is slow."""
    on_cuda = [pytest.param(family, "cuda", marks=CUDA) for family in families]
    return [pytest.param(interpreted, "cpu", marks=needs_interpreter), *on_cuda]


def assert_same_outputs(family, device, requests, **options):
    expected = empty_engine(family, device="cpu", **options).generate_all(requests)
    with new_engine(family, device=device, attention=TritonAttention(), **options) as engine:
        outputs = engine.generate_all(requests)
        assert_idle(engine)
    assert [output.tokens for output in outputs] == [output.tokens for output in expected]
    assert [output.report for output in outputs] == [output.report for output in expected]
    return outputs


@pytest.mark.parametrize(("family", "device"), cases(CAUSAL_FAMILIES, "llama"))
def test_causal_requests_share_a_span_at_different_offsets(family, device):
    shared = span(1, 20)
    requests = [
        request(text(2, 3), shared, text(3, 4), max_tokens=3, reuse=Reuse(anchor_ratio=0.2)),
        request(shared, text(4, 2), max_tokens=2),
        request(text(5, 6), max_tokens=3),
    ]
    anchored, *_ = assert_same_outputs(family, device, requests)
    assert len(anchored.report.anchors) == 4


@pytest.mark.parametrize(("family", "device"), cases(["llama"], "llama"))
@pytest.mark.slow
def test_a_calibration_acts_as_on_the_cpu(family, device):
    asked = request(span(1, 6), span(2, 6), span(3, 6), text(4, 3), max_tokens=3)
    path, _ = random_calibration(family)
    [output] = assert_same_outputs(family, device, [asked], calibration=path)
    assert output.tokens != empty_engine(family, device="cpu").generate(asked).tokens


@pytest.mark.parametrize(("family", "device"), cases(DIFFUSION_FAMILIES, "dream"))
@pytest.mark.slow
def test_a_diffusion_request_with_an_infix_and_a_suffix(family, device):
    layout = Layout(packed(text(1, 2), span(2, 10, head=())), suffix=packed(span(3, 5, head=())))
    denoising = Denoising(block_length=4, steps_per_block=2)
    asked = Request(layout, Sampling(max_tokens=4, ignore_eos=True, seed=0), denoising=denoising)
    [output] = assert_same_outputs(family, device, [asked])
    assert len(output.report.anchors) >= 3


@on_both_devices
@pytest.mark.parametrize(
    "family", [*RECENT_FAMILIES, "sdar_moe", "llada2_moe", "gemma4_text", "gpt_oss", "deepseek_v3"]
)
@pytest.mark.slow
def test_recent_families_read_a_moved_span_as_the_dense_reference_does(family, device):
    asked = request(
        text(2, 7), span(1, 26), text(3, 4), reuse=Reuse(anchor_ratio=0.2), max_tokens=1
    )
    with new_engine(family, device=device, attention=TritonAttention()) as engine:
        logits, block = engine.logits(asked).cpu(), engine.info.causal_block
    anchors = empty_engine(family, device="cpu").generate(asked).report.anchors
    masks = [engine.spec.mask_token] * len(logits) if block > 1 else []
    dense = dense_reuse(tiny_model(family), asked.layout, masks, anchors, causal=True, block=block)
    torch.testing.assert_close(logits, dense.logits[-len(logits) :], atol=2e-3, rtol=0)


@on_both_devices
def test_logits_are_the_same_with_graphs_and_without(device):
    asked = request(text(1, 9))
    expected = empty_engine(device="cpu").logits(asked)
    for graphs in (True, False):
        with new_engine(device=device, attention=TritonAttention(), graphs=graphs) as engine:
            logits = engine.logits(replace(asked, id=str(graphs)))
        torch.testing.assert_close(logits.cpu(), expected.cpu(), atol=2e-4, rtol=2e-4)


def build_of(launch):
    """What Triton builds a kernel anew for."""

    def seen(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, name in ("at", "slots") or value.data_ptr() % 16 == 0
        if name.isupper() or value is None:
            return value
        counts = ("window", "lane_count", "tokens", "blocks")
        return isinstance(value, int) and name not in counts and (value == 1, value % 16 == 0)

    arguments = ((name, seen(name, value)) for name, value in launch.arguments.items())
    return launch.kernel.__name__, *arguments, *launch.options.items()


@on_both_devices
@pytest.mark.parametrize("family", ["llama", "llada"])
def test_the_warm_up_meets_every_build_that_requests_need(family, device, monkeypatch):
    builds, shared, anchored = set(), span(1, 150, head=()), Reuse(anchor_ratio=0.2)
    monkeypatch.setattr(Launch, "run", lambda launch, device: builds.add(build_of(launch)))
    monkeypatch.setattr(Gpu, "worth_cascading", lambda self, saved_keys: saved_keys > 0)
    monkeypatch.setenv("AFFIX_NATIVE", "0")
    options = {"dtype": "float16", "device_cache": 1 << 24, "attention": TritonAttention(Gpu(90))}
    with Engine(tiny_model(family), device=device, **options) as engine:
        for plan in warm_up_plans(engine.info.max_model_len):
            engine._executor.execute(plan)
        warmed = builds.copy()
        builds.clear()
        engine.generate_all([request(shared, text(n, 3 * n), reuse=anchored) for n in range(1, 8)])
    assert {"attend_tiles", "attend_cascades", "merge_parts"} <= {name for name, *_ in builds}
    assert builds <= warmed
