"""The one form of integer weights, whatever file they came from and whatever multiplies them.

A row is cut into blocks of 32 inputs, and a weight is `scale * (code - 2^(bits - 1)) + offset`.
A block's codes are `bits` 32-bit words. Byte b of a word belongs to input 4q + b of some quad q:

- at 8 bits, word q is quad q;
- else word q / 2 has the quad's low four bits, in the low nibble if q is even;
- at 5 bits, bit q of word 4 is the fifth;
- at 6 bits, word 4 + q / 4 has the top two from bit 2 * (q % 4), and each half block has a scale.

MXFP4's four bits are an E2M1 floating-point number, and its weight is `scale * 2 * number`.
Doubled, those numbers are integers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 32
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
# Conversions go by slices of about this many weights, which stay in a processor's cache.
_SLICE_WEIGHTS = 1 << 19
_GPU_SLICE_WEIGHTS = 1 << 24


@dataclass(frozen=True, slots=True)
class Blocks:
    words: Tensor
    """int32 [rows, blocks, bits]"""
    factors: Tensor
    """float16 [rows, blocks, planes]: the scale, a 6-bit block's second, and any offset."""
    inputs: int
    order: Tensor | None = None
    """The input that each column multiplies, if they are out of order."""
    e2m1: bool = False

    @classmethod
    def of_codes(
        cls, codes: Tensor, bits: int, scales: Tensor, offsets: Tensor | None = None
    ) -> "Blocks":
        """`codes` are uint8 [rows, inputs]. The others are [rows, blocks or half blocks]."""
        rows, inputs = codes.shape
        whole = pad(codes, (0, -inputs % BLOCK)) if inputs % BLOCK else codes.contiguous()
        quads = whole.view(torch.int32).view(rows, -1, BLOCK // 4)
        planes = [scales.reshape(rows, quads.shape[1], -1).half()]
        planes += [] if offsets is None else [offsets[..., None].half()]
        return cls(_pack(quads, bits), torch.cat(planes, 2), inputs)

    @classmethod
    def of_mxfp4(cls, codes: Tensor, exponents: Tensor) -> "Blocks":
        """`exponents` are uint8 [rows, blocks]. Weights below 4e-7 may become 0."""
        scales = torch.ldexp(torch.ones(()).expand(exponents.shape), exponents.int() - 128)
        return replace(cls.of_codes(codes, 4, scales), e2m1=True)

    @property
    def rows(self) -> int:
        return len(self.words)

    @property
    def bits(self) -> int:
        return self.words.shape[2]

    @property
    def has_offsets(self) -> bool:
        return self.bits != 6 and self.factors.shape[2] == 2

    def stacks_with(self, other: "Blocks") -> bool:
        if (self.bits, self.has_offsets, self.e2m1) != (other.bits, other.has_offsets, other.e2m1):
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return torch.equal(self.order, other.order)

    def take(self, rows: Tensor | slice) -> "Blocks":
        return replace(self, words=self.words[rows], factors=self.factors[rows])

    def columns(self, part: range) -> "Blocks":
        """From a block's start. They are then in order, whichever inputs they multiplied."""
        own = slice(part.start // BLOCK, -(-part.stop // BLOCK))
        words, factors = self.words[:, own].contiguous(), self.factors[:, own].contiguous()
        return Blocks(words, factors, len(part), None, self.e2m1)

    def to(self, device: torch.device) -> "Blocks":
        order = None if self.order is None else self.order.to(device)
        return replace(
            self, words=self.words.to(device), factors=self.factors.to(device), order=order
        )

    def widened(self) -> Tensor:
        """float32 [rows, inputs]"""
        factors, halves = self.factors.float()[..., None], 2 if self.bits == 6 else 1
        codes = _unpack(self.words).view(torch.uint8).view(*self.words.shape[:2], halves, -1)
        if self.e2m1:
            weights = factors.new_tensor(_DOUBLED_E2M1)[codes.int()]
        else:
            weights = codes.float() - (1 << self.bits - 1)
        weights *= factors[:, :, :halves]
        if self.has_offsets:
            weights += factors[:, :, 1:]
        weights = weights.flatten(1)[:, : self.inputs]
        return weights if self.order is None else weights[:, self.order.argsort()]


def stack(parts: Sequence[Blocks]) -> Blocks:
    if len(parts) == 1:
        return parts[0]
    words, factors = [part.words for part in parts], [part.factors for part in parts]
    return replace(parts[0], words=torch.cat(words), factors=torch.cat(factors))


def row_slices(rows: int, columns: int) -> Iterator[slice]:
    """Each starts at a multiple of 128, so that none cuts a word or a group of scales."""
    step = max(1, _SLICE_WEIGHTS // columns // 128) * 128
    return (slice(first, min(rows, first + step)) for first in range(0, rows, step))


def by_slices(rows: int, columns: int, convert: Callable[[slice], Blocks]) -> Blocks:
    """Each slice goes straight to its place, so that the matrix is never in memory twice."""
    whole = None
    for part in row_slices(rows, columns):
        own = convert(part)
        if whole is None:
            words, factors = (x.new_empty(rows, *x.shape[1:]) for x in (own.words, own.factors))
            whole = replace(own, words=words, factors=factors)
        whole.words[part], whole.factors[part] = own.words, own.factors
    assert whole
    return whole


def rounded(weights: Tensor, bits: int) -> Blocks:
    """The nearest 8-bit or 4-bit blocks to floating-point [rows, inputs]."""
    round_blocks = _round_to_8_bits if bits == 8 else _round_to_4_bits
    inputs = weights.shape[1]

    def convert(rows: slice) -> Blocks:
        blocks = torch.unflatten(pad(weights[rows].float(), (0, -inputs % BLOCK)), 1, (-1, BLOCK))
        codes, scales, offsets = round_blocks(blocks)
        codes = codes.add_(1 << bits - 1).to(torch.uint8).flatten(1)
        return replace(Blocks.of_codes(codes, bits, scales, offsets), inputs=inputs)

    if weights.is_cuda:  # Slices that fit a cache would each wait for their launches.
        parts = range(0, len(weights), step := max(1, _GPU_SLICE_WEIGHTS // inputs))
        return stack([convert(slice(first, first + step)) for first in parts])
    return by_slices(len(weights), inputs, convert)


def _round_to_8_bits(blocks: Tensor) -> tuple[Tensor, Tensor, None]:
    scales = (blocks.abs().amax(2) / 127).half().float()
    return (blocks * _inverse(scales)).round_().clamp_(-127, 127), scales, None


def _round_to_4_bits(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Spreads the codes over each block's range, then fits the line to them by least squares."""
    low = blocks.amin(2, keepdim=True)
    codes = (blocks - low).mul_(_inverse((blocks.amax(2) - low[..., 0]) / 15)).round_().sub_(8)
    middle = codes.mean(2)
    codes -= middle[..., None]
    scales = ((codes * blocks).sum(2) / codes.square().sum(2).clamp_(min=1e-6)).half().float()
    offsets = (blocks.mean(2) - scales * middle).half().float()
    codes = (blocks - offsets[..., None]).mul_(_inverse(scales)).round_().clamp_(-8, 7)
    return codes, scales, offsets


def _inverse(scales: Tensor) -> Tensor:
    return torch.where(scales.abs() > 1e-30, 1 / scales, 0)[..., None]


def _pack(quads: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return quads.clone()
    low = quads & 0x0F0F0F0F
    words = [low[..., 0::2] | low[..., 1::2] << 4]
    if spare := bits - 4:
        high = torch.unflatten(quads >> 4 & _byte_mask(spare), 2, (spare, -1))
        words.append((high << _places(spare, quads)).sum(3, dtype=torch.int32))
    return torch.cat(words, 2)


def _unpack(words: Tensor) -> Tensor:
    if words.shape[2] == 8:
        return words.contiguous()
    quads = (words[..., :4, None] >> _places(4, words) & 0x0F0F0F0F).flatten(2)
    if spare := words.shape[2] - 4:
        quads |= (words[..., 4:, None] >> _places(spare, words) & _byte_mask(spare)).flatten(2) << 4
    return quads.contiguous()


def _places(width: int, beside: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.int32, device=beside.device)


def _byte_mask(width: int) -> int:
    return 0x01010101 * ((1 << width) - 1)
