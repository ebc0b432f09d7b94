"""Takes GGUF's integer types apart. The `gguf` package would only turn them into floats."""

from dataclasses import replace

import gguf
import torch
from torch import Tensor

from affix.engine.models.formats.blocks import IQ4, Blocks, rounded
from affix.engine.models.gguf.header import WIDENED_TYPES

Unpacked = tuple[Tensor, Tensor, Tensor | None]
"""Codes, scales, and the weight that code 0 stands for, unless codes are centred."""


def to_blocks(kind: str, data: Tensor) -> Blocks:
    """`data` is uint8 [rows, bytes]."""
    stored = gguf.GGMLQuantizationType[kind]
    if kind in WIDENED_TYPES:
        return rounded(torch.from_numpy(gguf.dequantize(data.numpy(), stored)), 8)
    records = data.reshape(-1, gguf.GGML_QUANT_SIZES[stored][1])
    if kind == "MXFP4":
        nibbles, exponents = _spread(records[:, 1:], 4), records[:, 0]
        return Blocks.of_mxfp4(nibbles.view(len(data), -1), exponents.reshape(len(data), -1))
    bits = int(kind.lstrip("IQ")[0])
    if kind == "Q8_0":
        unpacked: Unpacked = records[:, 2:] ^ 128, _float(records, 0), None
    elif unpack := {"Q2_K": _q2_k, "Q3_K": _q3_k, "Q6_K": _q6_k, "IQ4_XS": _iq4_xs}.get(kind):
        unpacked = unpack(records)
    elif kind.endswith("K"):
        unpacked = _q4_k_or_q5_k(records, bits)
    else:
        unpacked = _small_blocks(records, bits, has_least=kind.endswith("1"))
    codes, scales, least = (
        None if part is None else part.reshape(len(data), -1) for part in unpacked
    )
    assert codes is not None and scales is not None
    offsets = None if least is None else least + scales * (1 << bits - 1)
    return replace(Blocks.of_codes(codes, bits, scales, offsets), codebook=IQ4 * ("IQ" in kind))


def _small_blocks(records: Tensor, bits: int, has_least: bool) -> Unpacked:
    codes = _spread(records[:, -16:], 4)
    if bits == 5:
        codes |= _spread(records[:, -20:-16, None], 1).flatten(1) << 4
    return codes, _float(records, 0), _float(records, 2) if has_least else None


def _q2_k(records: Tensor) -> Unpacked:
    codes = _spread(torch.unflatten(records[:, 16:80], 1, (2, 32)), 2)
    scales, minimums = _spread(records[:, :16], 4).chunk(2, 1)
    return codes, _float(records, 80) * scales, -_float(records, 82) * minimums


def _q3_k(records: Tensor) -> Unpacked:
    low = _spread(torch.unflatten(records[:, 32:96], 1, (2, 32)), 2).flatten(1)
    scales = _spread(records[:, 96:104], 4) | _spread(records[:, 104:108], 2) << 4
    return low | _spread(records[:, :32], 1) << 2, _float(records, 108) * (scales - 32.0), None


def _iq4_xs(records: Tensor) -> Unpacked:
    low, high = _spread(records[:, 4:8, None], 4), _spread(records[:, 2:4, None], 2)
    scales = low.flatten(1) | high.flatten(1) << 4
    codes = _spread(torch.unflatten(records[:, 8:], 1, (8, 16)), 4)
    return codes, _float(records, 0) * (scales - 32.0), None


def _q4_k_or_q5_k(records: Tensor, bits: int) -> Unpacked:
    codes = _spread(torch.unflatten(records[:, -128:], 1, (4, 32)), 4).flatten(1)
    if bits == 5:
        codes |= _spread(records[:, 16:48], 1) << 4
    first, last = records[:, 4:12], _spread(records[:, 12:16], 4)
    # Four scales and four minimums lie whole in six bits. The others are in two pieces.
    numbers = torch.stack((first & 63, last | first >> 6 << 4), 1)
    scales, minimums = numbers[..., :4].flatten(1), numbers[..., 4:].flatten(1)
    return codes, _float(records, 0) * scales, -_float(records, 2) * minimums


def _q6_k(records: Tensor) -> Unpacked:
    low = _spread(torch.unflatten(records[:, :128], 1, (2, 64)), 4)
    high = _spread(torch.unflatten(records[:, 128:192], 1, (2, 32)), 2)
    return low | high << 4, _float(records, 208) * records[:, 192:208].view(torch.int8), None


def _spread(octets: Tensor, width: int) -> Tensor:
    """Along the last axis: the lowest `width` bits of every byte, then the next, and so on."""
    return torch.cat([octets >> shift & (1 << width) - 1 for shift in range(0, 8, width)], -1)


def _float(records: Tensor, at: int) -> Tensor:
    return records[:, at : at + 2].flatten().view(torch.float16).float()[:, None]
