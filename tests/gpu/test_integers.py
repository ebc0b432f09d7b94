"""The Triton kernels for integer weights and quantized KV."""

import pytest
import torch

from support.blocks import KINDS, random_blocks
from support.dense_attention import random_case
from support.triton_devices import on_both_devices

# isort: split
from affix.engine.attention.quantized_kv import narrowed, widened_parts
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.launch import Launch
from affix.engine.attention.triton.store import store_launch
from affix.engine.models.formats.block_triton import product_launch, triton_product, widening_launch
from affix.engine.models.formats.blocks import Blocks
from affix.engine.models.formats.grouped_triton import TritonGrouped
from affix.engine.models.formats.interface import Routes
from affix.engine.models.ops import rotate_and_store, rotation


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
@pytest.mark.parametrize(
    ("seed", "head_dim", "pool"),
    [(seed, size, torch.int8) for seed, size in enumerate([16, 64, 24, 32])]
    + [(0, 96, torch.uint8), (1, 64, torch.uint8)],
)
def test_attention_over_quantized_kv(device, seed, head_dim, pool):
    dtype = torch.float16 if seed % 2 else torch.float32
    shape = {"head_dim": head_dim, "requests": 2, "longest_span": 70, "window": None}
    random_case(seed, dtype=dtype, device=device, **shape).quantized(pool).check(TritonAttention())


@on_both_devices
@pytest.mark.parametrize(
    ("head_dim", "pool"),
    [(8, torch.int8), (80, torch.int8), (128, torch.int8), (96, torch.uint8), (64, torch.uint8)],
)
def test_kv_is_written_as_the_cpu_writes_it(device, head_dim, pool):
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(3, 6 + 2 * 2, head_dim, generator=generator)
    qkv *= 4.0 ** torch.randint(4, (head_dim,), generator=generator)
    expected = narrowed(torch.ones(2, 2, 10, head_dim), pool)
    kv, slots = expected.clone().to(device), torch.tensor([9, 2, 3])
    turn = rotation(slots, torch.rand(head_dim // 2, generator=generator))
    queries = rotate_and_store(qkv.clone(), turn, expected, slots)
    qkv, turn = qkv.to(device), [each.to(device) for each in turn]
    store_launch(qkv, turn, kv, slots.to(device)).run(kv.device)
    torch.testing.assert_close(widened_parts(kv.cpu()), widened_parts(expected))
    torch.testing.assert_close(qkv[:, :6].cpu(), queries)


def test_grids_fit_cuda_at_the_largest_shapes():
    """Gemma's vocabulary, and a whole step through 512 experts. Each launch checks its own grid."""
    with pytest.raises(ValueError, match="beyond CUDA's"):
        Launch(None, (1, 65536), {}, {})
    words, x = torch.empty(262_144, 168, 4, device="meta"), torch.empty(8192, 5376, device="meta")
    blocks = Blocks(words, words[..., :1], 5376)
    launches = [product_launch(x[:rows], blocks)[0] for rows in (1, 16, 64)]
    launches.append(widening_launch(blocks, x))
    routes = Routes.of(torch.zeros(8192, 10, dtype=torch.int64), 512)
    launches.append(TritonGrouped(blocks, 512, None, False).launch(x, routes, routes.visits))
    assert launches[0].grid[0] == 65536
