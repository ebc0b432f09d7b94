"""Static buffers, padding and replay. On a CPU, a recording of the step stands in for the graph."""

import gc
import logging
import os
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from support.tiny_models import tiny_model
from support.triton_devices import CUDA, on_both_devices

# isort: split
from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import KVRun, Read
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.launch import Gpu, Launch
from affix.engine.execution.graphs import CudaCapture, GraphRunner, padded_rows
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.loading import load_model
from affix.engine.models.transformer import Batch

SLOTS = 512
SPAN = 40


class Recording(TorchDispatchMode):
    """Replays a step's operations on the very tensors that they had, as a CUDA graph would."""

    def __init__(self, step):
        super().__init__()
        self.operations = []
        run_kernel = Launch.run

        def record_kernel(*args):
            self.operations.append((run_kernel, args, {}, None))

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(Launch, "run", record_kernel)
            self.output = step()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        assert name not in {"item", "_local_scalar_dense", "nonzero", "lift_fresh"}, "host access"
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def __call__(self):
        with _disable_current_modes():
            for operation, args, kwargs, target in self.operations:
                result = operation(*args, **kwargs)
                if isinstance(target, torch.Tensor) and target.data_ptr() != result.data_ptr():
                    target.copy_(result)
        return self.output


def step_batch(rows, shift):
    """Request i computes rows[i] tokens after a shared span, which sits at `shift + i`."""
    tokens, positions, slots, reads = [], [], [], []
    for index, count in enumerate(rows):
        at, slot = shift + index, SPAN + 20 * index
        hidden = np.arange(SPAN) % 5 == index if index % 2 else None
        span = KVRun(0, SPAN, at, at, hidden=hidden)
        reads.append(Read(count, [span, KVRun(slot, count, at + SPAN)]))
        tokens += range(shift + index, shift + index + count)
        positions += range(at + SPAN, at + SPAN + count)
        slots += range(slot, slot + count)
    outputs = np.cumsum(rows) - 1
    return Batch(np.array(tokens), np.array(positions), np.array(slots), reads, outputs)


class Bench:
    """A graph runner, and the CPU back end on a pool of its own to hold it against."""

    def __init__(self, family, device, capture=None, gpu=None):
        spec = inspect_model(str(tiny_model(family)))
        self.reference = load_model(spec, torch.device("cpu"), "float32")
        shape = (spec.layers, 2, spec.kv_heads, SLOTS, spec.head_dim)
        self.expected_kv = torch.full(shape, torch.nan)
        self.expected_kv[:, :, :, :SPAN].normal_(generator=torch.Generator().manual_seed(0))
        self.kv = self.expected_kv.to(device, copy=True)
        # The torch operations that CUDA runs, not the CPU's own kernels.
        with mock.patch.dict(os.environ, AFFIX_NATIVE="0"):
            model = load_model(spec, torch.device(device), "float32")
        capture = capture or (Recording if device == "cpu" else None)
        self.runner = GraphRunner(model, self.kv, TritonAttention(gpu), capture)

    def check(self, batch):
        expected = self.reference.forward(batch, self.expected_kv, CpuAttention())
        hidden = self.runner.forward(batch)
        close = {"atol": 2e-4, "rtol": 2e-4, "equal_nan": True}
        torch.testing.assert_close(hidden.cpu(), expected, **close)
        # Padding touches the last slot alone.
        torch.testing.assert_close(
            self.kv[..., :-1, :].cpu(), self.expected_kv[..., :-1, :], **close
        )
        return hidden, expected


@on_both_devices
def test_one_graph_serves_decodes_of_other_sizes_and_shifts(device):
    bench = Bench("llama", device)
    first, expected = bench.check(step_batch([1, 1, 1, 1], shift=3))
    bench.check(step_batch([1, 1, 1], shift=90))
    assert [shape.rows for shape in bench.runner.captured] == [4]
    torch.testing.assert_close(first.cpu(), expected, atol=2e-4, rtol=2e-4)


@on_both_devices
@pytest.mark.slow
def test_one_graph_serves_ragged_blocks_under_local_and_global_layers(device):
    bench = Bench("modernbert", device)
    bench.check(step_batch([16, 2], shift=7))
    bench.check(replace(step_batch([3, 15], shift=50), outputs=np.array([], np.int64)))
    assert [shape.rows for shape in bench.runner.captured] == [32]


@on_both_devices
def test_a_failed_capture_falls_back_to_eager_steps(device, caplog):
    attempts = []

    def failing(step):
        attempts.append(step)
        raise RuntimeError("operation not permitted when stream is capturing")

    bench = Bench("llama", device, failing)
    with caplog.at_level(logging.WARNING):
        bench.check(step_batch([1], shift=0))
        bench.check(step_batch([2], shift=5))
    assert len(attempts) == 1
    assert not bench.runner.captured
    assert "run eagerly: operation not permitted" in caplog.text


@on_both_devices
def test_a_read_map_too_large_for_the_buffers_runs_eagerly(device, monkeypatch):
    monkeypatch.setattr("affix.engine.execution.graphs._TABLE_WORDS", 8)
    bench = Bench("llama", device)
    bench.check(step_batch([1, 1], shift=0))
    assert not bench.runner.captured


@pytest.mark.parametrize("rows", [pytest.param(rows, marks=CUDA) for rows in ([1, 1, 1], [16, 9])])
def test_a_replayed_step_never_waits_for_the_device(rows):
    bench = Bench("llama", "cuda")
    bench.check(step_batch(rows, shift=0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        bench.runner.forward(step_batch(rows, shift=9))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(bench.runner.captured) == 1


@on_both_devices
def test_one_graph_serves_cascades_beside_a_question(device, monkeypatch):
    monkeypatch.setattr(Gpu, "worth_cascading", lambda self, saved_keys: True)
    bench = Bench("llama", device, gpu=Gpu(processors=8))
    bench.check(step_batch([1, 1, 1, 12], shift=3))
    bench.check(step_batch([13, 1, 1], shift=40))
    [shape] = bench.runner.captured
    assert shape.cascades.jobs
    assert len(shape.tiles) == 2


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=CUDA)])
def test_a_graph_outlives_a_failed_capture_and_no_capture_meets_a_collection(device):
    capture, x = CudaCapture(torch.device(device)), torch.randn(64, 8192, device=device).half()
    collecting = []

    def product():
        collecting.append(gc.isenabled())
        return x @ x.T

    replay = capture(product)
    with pytest.raises(RuntimeError):
        capture(lambda: product().sum().item())
    del capture
    gc.collect()
    torch.cuda.empty_cache()
    x.mul_(0.5)
    torch.testing.assert_close(replay(), x @ x.T)
    assert not any(collecting)
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("rows", "padded"),
    [([1], 1), ([1] * 17, 32), ([32] * 16, 512), ([1] * 20 + [30], 64), ([32] * 48, None)],
)
def test_steps_are_padded_little(rows, padded):
    assert padded_rows(step_batch(rows, shift=0)) == padded


def test_probes_and_shallow_passes_run_eagerly():
    batch = step_batch([1], shift=0)
    assert padded_rows(replace(batch, observer=print)) is None
    assert padded_rows(replace(batch, depth=1)) is None
