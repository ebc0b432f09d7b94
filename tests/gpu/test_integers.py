"""The Triton kernels for integer weights and 8-bit KV."""

import pytest
import torch

from support.blocks import KINDS, random_blocks
from support.dense_attention import random_case
from support.triton_devices import on_both_devices

# isort: split
from affix.engine.attention.int8_kv import narrowed, widened
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.store import store_launch
from affix.engine.models.formats.block_triton import triton_product


@on_both_devices
@pytest.mark.parametrize(("bits", "offsets"), KINDS)
def test_products_match_for_one_row_for_few_and_for_many(device, bits, offsets):
    for dtype, width, shuffled in [(torch.float32, 70, False), (torch.float16, 64, True)]:
        blocks, weights = random_blocks(37, width, bits, offsets, shuffled)
        x = torch.randn(70, width, generator=torch.Generator().manual_seed(0)).to(dtype)
        expected = x.double() @ weights.T
        tolerance = expected.abs().max() * (1e-5 if dtype == torch.float32 else 3e-3)
        for rows in (70, 20, 1):
            ours = triton_product(x[:rows].to(device), blocks.to(device))
            torch.testing.assert_close(ours.cpu().double(), expected[:rows], atol=tolerance, rtol=0)


@on_both_devices
@pytest.mark.parametrize(("seed", "head_dim"), [(0, 16), (1, 64), (2, 24), (3, 32)])
def test_attention_over_8_bit_kv(device, seed, head_dim):
    dtype = torch.float16 if seed % 2 else torch.float32
    shape = {"head_dim": head_dim, "requests": 2, "longest_span": 70, "window": None}
    random_case(seed, dtype=dtype, device=device, **shape).in_int8().check(TritonAttention())


@on_both_devices
@pytest.mark.parametrize("head_dim", [8, 80, 128])
def test_kv_is_written_as_the_cpu_writes_it(device, head_dim):
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(3, 4 + 2 * 2, head_dim, generator=generator)
    qkv *= 4.0 ** torch.randint(4, (head_dim,), generator=generator)
    expected = narrowed(torch.ones(2, 2, 10, head_dim), torch.int8)
    kv, slots = expected.clone().to(device), torch.tensor([9, 2, 3])
    expected[:, :, slots] = narrowed(qkv[:, 4:].transpose(0, 1).unflatten(0, (2, 2)), torch.int8)
    store_launch(qkv.to(device), None, kv, slots.to(device)).run(kv.device)
    torch.testing.assert_close(widened(kv.cpu()), widened(expected))
