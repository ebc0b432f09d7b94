"""The Triton kernel against dense attention."""

import mmap
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from support.dense_attention import TOLERANCE, Case, random_case
from support.triton_devices import CUDA, on_both_devices

# isort: split
from affix.engine.attention.interface import AttentionKind, KVRun, Read
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.launch import Gpu


@dataclass(frozen=True)
class Eager(Gpu):
    """Splits keys and cascades queries at sizes that the interpreter gets through."""

    least_keys: int = 40
    cascading: bool = True

    def worth_cascading(self, saved_keys):
        return self.cascading


def shape_of(case, gpu):
    heads = case.queries.shape[1]
    return TritonAttention(gpu).divide(case.reads, case.positions, heads, case.keys).shape


def plain_case(device, reads, positions, *, slots, heads=(2, 1), dtype=torch.float32, **kind):
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, heads[1], slots, 16, generator=generator).to(device, dtype)
    queries = torch.randn(len(positions), heads[0], 16, generator=generator).to(device, dtype)
    kind = AttentionKind(0.25, **{"causal": True, "frequencies": 0.4 ** torch.arange(8.0)} | kind)
    return Case(queries, keys, values, reads, np.array(positions), kind)


@on_both_devices
@pytest.mark.parametrize("seed", range(10))
def test_random_layouts(device, seed):
    dtype = torch.float16 if seed % 2 else torch.float32
    case = random_case(seed, dtype=dtype, device=device, requests=2, longest_span=40)
    case.check(TritonAttention())


@on_both_devices
@pytest.mark.parametrize("gpu", [Gpu(processors=1), Eager(processors=8)], ids=["whole", "merged"])
def test_a_sink_counts_once_and_a_latent_is_its_own_value(device, gpu):
    case = random_case(2, device=device, heads=(4, 1), head_dim=40, requests=2, rows=2)
    assert bool(shape_of(case, gpu).merges) == isinstance(gpu, Eager)
    replace(case.with_sinks(), values=case.keys).check(TritonAttention(gpu))


@on_both_devices
@pytest.mark.parametrize(("encoding", "pool"), [("rope", torch.uint8), ("alibi", None)], ids=str)
@pytest.mark.parametrize("gpu", [Gpu(processors=1), Eager(processors=8)], ids=["whole", "merged"])
def test_each_run_is_corrected_for_how_far_it_moved(device, gpu, encoding, pool):
    shape = {"heads": (4, 2), "head_dim": 32, "requests": 3, "rows": 2, "window": None}
    case = random_case(2, device=device, encoding=encoding, **shape)
    case = (case.quantized(pool) if pool else case).corrected()
    assert bool(shape_of(case, gpu).cascades.jobs) == isinstance(gpu, Eager)
    case.check(TritonAttention(gpu))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=CUDA) for seed in range(12)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_long_random_layouts_at_real_shapes(seed, dtype):
    heads = [(32, 32), (28, 4), (32, 8)][seed % 3]
    case = random_case(
        seed, dtype=dtype, device="cuda", heads=heads, head_dim=128, longest_span=600
    )
    case.check(TritonAttention())


@on_both_devices
@pytest.mark.parametrize(
    ("causal", "window", "encoding", "rows"),
    [
        (True, None, "rope", 1),
        (False, None, "rope", 8),
        (True, 90, "learned", 3),
        (False, 6, "alibi", 20),
    ],
)
def test_split_keys(device, causal, window, encoding, rows):
    case = random_case(
        5, device=device, heads=(2, 1), head_dim=16, requests=2, rows=rows, longest_span=120,
        causal=causal, window=window, encoding=encoding,
    )  # fmt: skip
    assert shape_of(case, Eager(cascading=False)).merges
    case.check(TritonAttention(Eager(cascading=False)))


@on_both_devices
@pytest.mark.parametrize(
    ("causal", "window", "encoding", "rows", "dtype"),
    [
        (True, None, "rope", 1, torch.float16),
        (False, None, "rope", 3, torch.float32),
        (True, 50, "learned", 2, torch.float32),
        (False, 40, "alibi", 3, torch.float16),
        (True, None, "rope", None, torch.float16),
    ],
)
def test_requests_cascade_their_queries_over_shared_spans(
    device, causal, window, encoding, rows, dtype
):
    """Each has the spans at its own offsets, with its own anchors. Some have one twice."""
    case = random_case(
        7, dtype=dtype, device=device, heads=(6, 2), head_dim=16, requests=7, rows=rows,
        longest_span=170, causal=causal, window=window, encoding=encoding,
    )  # fmt: skip
    assert shape_of(case, Eager()).cascades.jobs > 1
    case.check(TritonAttention(Eager()))


@on_both_devices
def test_a_cascade_of_several_tiles_whose_edges_cut_rows(device):
    reads = [
        Read(1, [KVRun(0, 70, at, at, hidden=np.arange(70) % 7 == at % 7), KVRun(70 + at, 1, 99)])
        for at in range(25)
    ]
    case = plain_case(device, reads, [99] * 25, slots=95, heads=(3, 1), dtype=torch.float16)
    assert shape_of(case, Eager()).cascades.jobs > 1
    case.check(TritonAttention(Eager()))
    case.quantized().check(TritonAttention(Eager()))
    case = random_case(3, device=device, head_dim=32, requests=6, rows=1).quantized(torch.uint8)
    assert shape_of(case, Eager()).cascades.jobs
    case.check(TritonAttention(Eager()))


def test_cascades_are_formed_only_where_they_save_enough_reading():
    def cascaded(requests, keys):
        reads = [Read(1, [KVRun(0, keys, 0), KVRun(keys + at, 1, keys)]) for at in range(requests)]
        case = plain_case("cpu", reads, [keys] * requests, slots=1, heads=(32, 8))
        return shape_of(case, Gpu()).cascades.jobs > 0

    assert cascaded(16, 1000)
    assert not cascaded(1, 100_000)
    assert not cascaded(2, 200)


@on_both_devices
@pytest.mark.parametrize("head_dim", [8, 24, 80, 256])
def test_head_sizes_that_need_padding_or_smaller_tiles(device, head_dim):
    case = random_case(
        3, dtype=torch.float16, device=device, heads=(2, 2), head_dim=head_dim, requests=1,
        rows=2, encoding="rope", window=None, longest_span=150,
    )  # fmt: skip
    case.check(TritonAttention(Eager(least_keys=1000)))
    case.check(TritonAttention(Eager()))


@on_both_devices
def test_a_prefill_and_decodes_in_one_batch_each_get_their_own_tile(device):
    span = KVRun(0, 300, 4, shift=3)
    reads = [
        Read(1, [span, KVRun(300, 1, 304)]),
        Read(150, [KVRun(301, 150, 304), span]),
        Read(1, [KVRun(451, 9, 0)]),
    ]
    case = plain_case(device, reads, [304, *range(304, 454), 8], slots=460, dtype=torch.float16)
    case.check(TritonAttention())
    assert {grid.tiling.lanes for grid in shape_of(case, Gpu()).tiles} == {16, 128}


@on_both_devices
@pytest.mark.parametrize("causal", [True, False])
def test_keys_out_of_every_querys_reach_may_be_unwritten(device, causal):
    scattered = KVRun(100, 150, 100, positions=100 + 2 * np.arange(150))
    reads, window = [Read(4, [KVRun(0, 100, 0), scattered])], None if causal else 70
    case = plain_case(device, reads, range(160, 164), slots=250, causal=causal, window=window)
    expected = case.expected()
    for tensor in (case.keys, case.values):
        tensor[:, 132 if causal else 167 :] = torch.nan
        tensor[:, : 0 if causal else 91] = torch.nan
    plan = TritonAttention().plan(reads, case.positions)
    output = plan.attend(case.queries, case.keys, case.values, case.kind)
    torch.testing.assert_close(output.cpu().double(), expected, atol=2e-5, rtol=2e-5)


@on_both_devices
def test_a_shift_of_a_million_positions_loses_no_precision(device):
    far = 1_000_003
    reads = [Read(2, [KVRun(0, 40, far, shift=far), KVRun(40, 2, far + 40)])]
    plain_case(device, reads, [far + 40, far + 41], slots=42).check(TritonAttention())


@on_both_devices
def test_one_plan_serves_layers_of_different_kinds(device):
    case = plain_case(device, [Read(3, [KVRun(0, 20, 5, shift=5)])], [22, 23, 24], slots=20)
    plan = TritonAttention().plan(case.reads, case.positions)
    local = AttentionKind(0.25, causal=False, window=4, frequencies=0.7 ** torch.arange(8.0))
    for kind in (case.kind, local, case.kind):
        output = plan.attend(case.queries, case.keys, case.values, kind)
        expected = replace(case, kind=kind).expected()
        torch.testing.assert_close(output.cpu().double(), expected, atol=2e-5, rtol=2e-5)


@on_both_devices
@pytest.mark.parametrize("kv_heads", [1, 3])
def test_a_layer_of_more_than_two_billion_elements(device, kv_heads):
    """With one KV head the slot's offset passes 2**31, and with three the head's."""
    dtype = torch.float16
    small = plain_case(
        device, [Read(1, [KVRun(0, 70, 0)])], [69], slots=70, heads=(3, kv_heads), dtype=dtype
    )
    slots = 2**31 // 16 // max(kv_heads - 1, 1) + 160
    if device == "cuda":
        pool = torch.empty((kv_heads, slots, 16), dtype=dtype, device=device)
    else:
        untouched = mmap.mmap(-1, kv_heads * slots * 16 * dtype.itemsize)
        pool = torch.frombuffer(untouched, dtype=dtype).view(kv_heads, slots, 16)
    pool[:, -70:] = small.keys
    plan = TritonAttention().plan([Read(1, [KVRun(slots - 70, 70, 0)])], small.positions)
    output = plan.attend(small.queries, pool, pool, small.kind)
    expected = replace(small, values=small.keys).expected()
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(output.cpu().double(), expected, atol=tolerance, rtol=tolerance)
