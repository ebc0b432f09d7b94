"""Products with integer weights, against float64 products of the same numbers."""

import os

import pytest
import torch
from torch.nn.functional import pad, silu

from affix.engine.kernels.library import native_library
from affix.engine.models.formats.blocks import Blocks, rounded
from affix.engine.models.formats.dense import DenseFormat
from affix.engine.models.formats.integer import IntegerFormat, Parts
from support.blocks import KINDS, random_blocks
from support.kernels import PATHS, threads, use_path

CPU = torch.device("cpu")


@pytest.fixture(params=[*PATHS, "AVX2"])
def library(request, monkeypatch):
    if request.param != "AVX2":
        return use_path(request.param, monkeypatch)
    if use_path("native", monkeypatch).integers == "portable":
        pytest.skip("needs x86-64")
    flags = os.environ.get("AFFIX_NATIVE_FLAGS", "")
    monkeypatch.setenv("AFFIX_NATIVE_FLAGS", f"{flags} -O1 -mno-avx512f -DDOT=1")
    return native_library()


def linear(library, dtype, stretches, bias=None, activation=None, gated=False):
    integers = IntegerFormat(DenseFormat(), None, None, CPU, dtype, library)
    return integers.linear(integers.fuse([Parts([s]) for s in stretches]), bias, activation, gated)


def as_multiplied(x, blocks):
    """Inputs rounded to 8 bits, in the blocks that the weights' order makes."""
    order = torch.arange(x.shape[1]) if blocks.order is None else blocks.order
    groups = pad(x[:, order], (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    top = groups.abs().amax(2, keepdim=True).clamp(min=1e-20)
    whole = (groups * (127 / top)).round() * (top / 127)
    return whole.flatten(1)[:, : x.shape[1]][:, order.argsort()]


def inputs(rows, width):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(rows))
    x[:, 3] *= 50
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("bits", "offsets"), KINDS)
def test_products_match_and_rows_ignore_their_batch(library, dtype, bits, offsets):
    for outputs, width, shuffled in [(300, 96, False), (37, 70, False), (64, 64, True)]:
        blocks, weights = random_blocks(outputs, width, bits, offsets, shuffled)
        bias, x = torch.linspace(-1, 1, outputs), inputs(101, width)
        layer = linear(library, dtype, [blocks], bias)
        multiplied = as_multiplied(x, blocks) if library and dtype != torch.float32 else x
        expected, whole = multiplied.double() @ weights.T + bias, layer(x)
        torch.testing.assert_close(
            whole.double(), expected, atol=1e-5 * expected.abs().max(), rtol=0
        )
        for rows, count in [(1, 1), (2, 2), (3, 3), (9, 2)] if library else []:
            with threads(count):
                assert torch.equal(layer(x[-rows:]), whole[-rows:])


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_largest_codes_and_inputs_do_not_overflow(library, bits):
    top = (1 << bits) - 1
    codes = torch.full((8, 64), top, dtype=torch.uint8)
    blocks = Blocks.of_codes(codes, bits, torch.ones(8, 4 if bits == 6 else 2))
    x = torch.tensor([[127.0], [-127.0], [0.0]]).expand(3, 64)
    expected = x.sum(1, keepdim=True).expand(3, 8) * (top - (1 << bits - 1))
    assert torch.equal(linear(library, torch.bfloat16, [blocks])(x), expected)


def test_nor_do_mxfp4s(library):
    codes, exponents = (torch.full((8, n), v, dtype=torch.uint8) for n, v in [(64, 7), (2, 127)])
    layer = linear(library, torch.bfloat16, [Blocks.of_mxfp4(codes, exponents)])
    assert torch.equal(layer(torch.full((1, 64), 127.0)), torch.full((1, 8), 6.0 * 127 * 64))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("second", [(4, False), (6, False), ("MXFP4", False), (4, False, True)])
def test_fused_parts_may_differ(library, gated, second):
    (gate, gate_weights), (up, up_weights) = (
        random_blocks(21, 64, 4, False),
        random_blocks(21, 64, *second),
    )
    bias, x = torch.linspace(-1, 1, 42), inputs(5, 64)
    halves = (x.double() @ torch.cat([gate_weights, up_weights]).T + bias).chunk(2, 1)
    expected = silu(halves[0]) * halves[1] if gated else silu(torch.cat(halves, 1))
    ours = linear(library, torch.float32, [gate, up], bias, "silu", gated)(x)
    torch.testing.assert_close(ours.double(), expected, atol=1e-5 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize(("bits", "offsets"), KINDS)
def test_an_embedding_is_looked_up_in_the_memory_that_its_head_multiplies(library, bits, offsets):
    blocks, weights = random_blocks(70, 64, bits, offsets)
    integers, matrix = (
        IntegerFormat(DenseFormat(), None, None, CPU, torch.float32, library),
        Parts([blocks]),
    )
    rows = torch.tensor([69, 0, 17, 33, 17])
    torch.testing.assert_close(integers.embedding(matrix)[rows], weights[rows].float())
    if library:
        head = integers.linear(matrix, None, None, False)
        assert head.struct.weight == matrix.table.rows.memory.data_ptr()
        torch.testing.assert_close(matrix.table[rows], weights[rows].float())


@pytest.mark.parametrize(("bits", "kind"), [(8, "Q8_0"), (5, "Q5_0"), (4, "Q4_0")])
def test_rounding_is_at_least_as_close_as_ggufs(bits, kind):
    import gguf

    weights = torch.randn(200, 96, generator=torch.Generator().manual_seed(0)) / 20
    weights[0], weights[1] = 0, 0.5
    kind = gguf.GGMLQuantizationType[kind]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind))
    assert (rounded(weights, bits).widened() - weights).norm() < 1.001 * (theirs - weights).norm()
