"""8-bit KV: what a row keeps, and each CPU back end against dense attention over what it holds."""

import pytest
import torch

from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.int8_kv import narrowed, widened
from affix.kvstore.shapes import KVShape
from support.dense_attention import random_case
from support.kernels import PATHS, use_path


@pytest.mark.parametrize("head_dim", [4, 24, 64, 80, 128])
def test_small_channels_survive_beside_huge_ones(head_dim):
    vectors = torch.randn(50, head_dim, generator=torch.Generator().manual_seed(0))
    vectors[:, 1] += 600
    vectors[0] = 0
    [rows] = narrowed(vectors[None], torch.int8)
    assert rows.shape == (50, KVShape(1, 1, head_dim, "int8").row_bytes)
    error = (widened(rows) - vectors).abs()
    # One scale for the row would give every channel steps of 4.7.
    assert error[:, [1, 1 + head_dim // 2]].max() < 2.4
    assert error[:, 0].max() < 0.04 and error[:, 2 + head_dim // 2 :].sum(0).lt(50 * 0.04).all()
    assert not error[0].any()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_reads_what_the_rows_hold(monkeypatch, path, dtype):
    use_path(path, monkeypatch)
    for seed in range(12):
        random_case(seed, dtype=dtype).in_int8().check(CpuAttention())
    for seed, head_dim in enumerate([24, 32, 64, 96, 128]):
        for requests, rows in [(1, 1), (16, 1), (1, 5), (1, 60)]:
            shape = {"head_dim": head_dim, "requests": requests, "rows": rows, "longest_span": 150}
            random_case(seed, dtype=dtype, **shape).in_int8().check(CpuAttention())
