"""Integer KV: what a row keeps, and each CPU back end against dense attention over that."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import AttentionKind, KVRun, Read
from affix.engine.attention.quantized_kv import KEYS, hadamard, narrowed, widened, widened_parts
from affix.kvstore.shapes import KVShape
from support.dense_attention import Case, random_case
from support.kernels import PATHS, use_path


@pytest.mark.parametrize("head_dim", [4, 24, 64, 80, 128])
def test_small_channels_survive_beside_huge_ones(head_dim):
    vectors = torch.randn(50, head_dim, generator=torch.Generator().manual_seed(0))
    vectors[:, 1] += 600
    vectors[0] = 0
    [rows] = narrowed(vectors[None], torch.int8)
    assert rows.shape == (50, KVShape(1, 1, head_dim, "int8").row_bytes)
    error = (widened(rows, KEYS) - vectors).abs()
    # One scale for the row would give every channel steps of 4.7.
    assert error[:, [1, 1 + head_dim // 2]].max() < 2.4
    assert error[:, 0].max() < 0.04 and error[:, 2 + head_dim // 2 :].sum(0).lt(50 * 0.04).all()
    assert not error[0].any()


@pytest.mark.parametrize("head_dim", [64, 96, 128, 256])
def test_4_bits_take_under_30_percent_and_a_large_channel_does_no_harm(head_dim):
    kv = torch.randn(2, 200, head_dim, generator=torch.Generator().manual_seed(0))
    kv[:, :100, 1] += 10
    kv[:, 0] = 0
    rows = narrowed(kv, torch.uint8)
    assert rows.shape == (1, 200, KVShape(1, 1, head_dim, "int4", 1).row_bytes)
    assert rows.nbytes <= 0.3 * kv.half().nbytes
    back = widened_parts(rows)
    # The best scalar codes for a normal distribution leave 0.050 in 5 bits, and 0.097 in 4.
    keys, values = (back - kv).flatten(1).norm(dim=1) / kv.flatten(1).norm(dim=1)
    assert keys < 0.056 and values < 0.11 and not back[:, 0].any()
    torch.testing.assert_close((back * kv).sum(-1), kv.square().sum(-1), rtol=0.005, atol=0)


def test_the_rotation_is_hadamards():
    signs = torch.tensor([[(-1) ** (i & j).bit_count() for i in range(32)] for j in range(32)])
    torch.testing.assert_close(hadamard(torch.eye(96)), torch.block_diag(*[signs / 32**0.5] * 3))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_reads_what_the_rows_hold(monkeypatch, path, dtype):
    use_path(path, monkeypatch)
    for seed in range(12):
        random_case(seed, dtype=dtype).quantized().check(CpuAttention())
    for seed, head_dim in enumerate([24, 32, 64, 96, 128]):
        for requests, rows in [(1, 1), (16, 1), (1, 5), (1, 60)]:
            shape = {"head_dim": head_dim, "requests": requests, "rows": rows, "longest_span": 150}
            for pool in [torch.int8, torch.uint8][: 1 + (head_dim % 32 == 0)]:
                random_case(seed, dtype=dtype, **shape).quantized(pool).check(CpuAttention())


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("rows", [1, 40])
def test_integer_products_neither_overflow_nor_lose_what_is_far_below_a_sink(
    monkeypatch, path, rows
):
    use_path(path, monkeypatch)
    kv = torch.ones(2, 1, 9600, 128)
    kv[0, 0, 96:] *= 0.9  # Each then has a 100,000th of a first one's weight.
    kv[1, 0, :96] = 0
    keys, values = narrowed(kv, torch.int8)
    reads, kind = [Read(rows, [KVRun(0, 9600, 0)])], AttentionKind(0.9, causal=False)
    case = Case(torch.ones(rows, 1, 128), keys, values, reads, np.arange(rows), kind)
    torch.testing.assert_close(
        case.check(CpuAttention()).double(), case.expected(), rtol=0.01, atol=0
    )
    replace(case, queries=0 * case.queries).check(CpuAttention())
