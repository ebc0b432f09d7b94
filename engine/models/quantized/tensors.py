"""Brings a quantized module's tensors into `Blocks`, or FP8 ones into floats.

Checkpoints may leave modules out, or give some other settings, so each module's own tensors say
how it is stored. Wrong ones raise ValueError.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from affix.engine.models.formats.blocks import BLOCK, Blocks, by_slices

Lookup = Callable[[str], Tensor | None]
"""Gives one of the module's tensors, such as `qweight`, if there is one."""

# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def read_blocks(method: str, find: Lookup, rows: int, columns: int) -> Blocks | None:
    """None if the module's weights aren't integers."""
    if method in ("awq", "gptq", "gptq_v2"):
        if (words := find("qweight")) is None:
            return None
        if method == "awq":
            return _awq(words, find, rows, columns)
        return _gptq(words, find, rows, columns, zeros_less_one=method == "gptq")
    if method == "mxfp4":
        return None if (pairs := find("blocks")) is None else _mxfp4(pairs, find, rows, columns)
    if (words := find("weight_packed")) is not None:
        return _pack_quantized(words, find, rows, columns)
    if (codes := find("weight")) is not None and codes.dtype == torch.int8:
        return _int_quantized(codes, find, rows, columns)
    return None


def scaled_fp8(weight: Tensor, find: Lookup, block_shape: tuple[int, ...]) -> Tensor:
    """float32. Scales are of the whole matrix, of rows, of groups in a row, or of blocks."""
    scales = find("weight_scale_inv")  # A factor, despite its name.
    scales = _needed(find, "weight_scale") if scales is None else scales
    scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1)
    for axis, size in enumerate(weight.shape):
        count = scales.shape[axis]
        if count not in (1, size):
            step = block_shape[axis] if block_shape else size // count
            if count != -(-size // step):
                raise ValueError(f"its {list(scales.shape)} scales don't fit {list(weight.shape)}")
            scales = scales.repeat_interleave(step, axis).narrow(axis, 0, size)
    return weight.float().mul_(scales)


def _awq(words: Tensor, find: Lookup, rows: int, columns: int) -> Blocks:
    def by_output(packed: Tensor) -> Tensor:
        return torch.unflatten(_fields(packed, 4), 1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T

    _check_shape("qweight", words, columns, rows // 8)
    scales, zeros = _needed(find, "scales").T, by_output(_needed(find, "qzeros"))
    return _grouped(
        lambda part: by_output(words[:, part.start // 8 : part.stop // 8]),
        4, (rows, columns), scales, zeros, None,
    )  # fmt: skip


def _gptq(words: Tensor, find: Lookup, rows: int, columns: int, zeros_less_one: bool) -> Blocks:
    bits = _bits(len(words), columns)
    _check_shape("qweight", words, columns * bits // 32, rows)
    zeros = _fields(_needed(find, "qzeros"), bits).T[:rows] + zeros_less_one & (1 << bits) - 1
    return _grouped(
        lambda part: _fields(words[:, part].T, bits),
        bits, (rows, columns), _needed(find, "scales").T, zeros, find("g_idx"),
    )  # fmt: skip


def _pack_quantized(words: Tensor, find: Lookup, rows: int, columns: int) -> Blocks:
    bits = _bits(words.shape[-1], columns)
    _check_shape("weight_packed", words, rows, -(-columns * bits // 32))
    if (zeros := find("weight_zero_point")) is not None:
        packed = zeros.dtype == torch.int32
        zeros = _fields(zeros.T, bits).T[:rows] if packed else zeros.int() + (1 << bits - 1)
    return _grouped(
        lambda part: _fields(words[part], bits)[:, :columns],
        bits, (rows, columns), _by_row(_needed(find, "weight_scale"), rows), zeros,
        find("weight_g_idx"),
    )  # fmt: skip


def _int_quantized(codes: Tensor, find: Lookup, rows: int, columns: int) -> Blocks:
    _check_shape("weight", codes, rows, columns)
    if (zeros := find("weight_zero_point")) is not None:
        zeros = _by_row(zeros.int() + 128, rows)
    return _grouped(
        lambda part: codes[part].view(torch.uint8) ^ 128,
        8, (rows, columns), _by_row(_needed(find, "weight_scale"), rows), zeros,
        find("weight_g_idx"),
    )  # fmt: skip


def _mxfp4(pairs: Tensor, find: Lookup, rows: int, columns: int) -> Blocks:
    """A byte holds two neighbours, the first in its low half."""
    exponents = _needed(find, "scales")
    _check_shape("blocks", pairs, rows, columns // BLOCK, BLOCK // 2)
    _check_shape("scales", exponents, rows, columns // BLOCK)
    if {pairs.dtype, exponents.dtype} != {torch.uint8}:
        raise ValueError(f"it is stored in {pairs.dtype} and {exponents.dtype}, not in bytes")

    def convert(part: slice) -> Blocks:
        codes = torch.stack((pairs[part] & 15, pairs[part] >> 4), 3).flatten(1)
        return Blocks.of_mxfp4(codes, exponents[part])

    return by_slices(rows, columns, convert)


def _grouped(
    codes: Callable[[slice], Tensor],
    bits: int,
    shape: tuple[int, int],
    scales: Tensor,
    zeros: Tensor | None,
    group_of: Tensor | None,
) -> Blocks:
    """A weight is `scale * (code - zero)`, with both [rows, groups]. No zeros means the middle."""
    rows, columns = shape
    _check_shape("scales", scales, rows, scales.shape[1])
    if group_of is None:
        group_of = torch.arange(columns) // -(-columns // scales.shape[1])
    _check_shape("g_idx", group_of, columns)
    # Act-order scatters a group's inputs, and sorting gathers them into blocks again.
    group_of, order = group_of.long().sort(stable=True)
    in_order = torch.equal(order, torch.arange(columns))
    groups = group_of[::BLOCK]
    whole = torch.equal(groups.repeat_interleave(BLOCK)[:columns], group_of)
    if not (whole and groups[0] >= 0 and groups[-1] < scales.shape[1]):
        raise ValueError(f"its {scales.shape[1]} groups aren't made of blocks of {BLOCK} inputs")
    offsets = None
    if zeros is not None and (below_middle := (1 << bits - 1) - zeros.int()).any():
        _check_shape("zeros", zeros, *scales.shape)
        offsets = below_middle * scales.float()

    def convert(part: slice) -> Blocks:
        own = codes(part) if in_order else codes(part)[:, order]
        own_offsets = None if offsets is None else offsets[part][:, groups]
        return Blocks.of_codes(own, bits, scales[part][:, groups], own_offsets)

    return replace(by_slices(rows, columns, convert), order=None if in_order else order)


def _fields(words: Tensor, bits: int) -> Tensor:
    """uint8: the fields of each row's int32 words, lowest first."""
    if words.dtype != torch.int32:
        raise ValueError(f"its packed weights are {words.dtype}, not int32")
    octets = words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), 2).flatten(1)


def _bits(words: int, columns: int) -> int:
    if (bits := 32 * words // columns) not in (4, 8):
        raise ValueError(f"it has {bits} bits for each of {columns} inputs, not 4 or 8")
    return bits


def _by_row(tensor: Tensor, rows: int) -> Tensor:
    return (
        tensor.reshape(1, 1).expand(rows, 1)
        if tensor.numel() == 1
        else tensor.view(len(tensor), -1)
    )


def _needed(find: Lookup, name: str) -> Tensor:
    if (tensor := find(name)) is None:
        raise ValueError(f"it lacks {name}")
    return tensor


def _check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"its {name} is {list(tensor.shape)}, but its config means {list(shape)}")
