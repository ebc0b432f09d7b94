"""The one form of integer weights, whatever file they came from and whatever multiplies them.

A row is cut into blocks of 32 inputs, and a weight is `scale * (code - 2^(bits - 1)) + offset`.
A block's codes are `bits` 32-bit words. Byte b of a word belongs to input 4q + b of some quad q:

- at 8 bits, word q is quad q;
- at 4 to 6 bits, word q / 2 has the quad's low four bits, in the low nibble if q is even;
- at 2 and 3 bits, word q / 4 has its low two, from bit 2 * (q % 4);
- at 3 and 5 bits, bit q of the last word is the top one;
- at 6 bits, word 4 + q / 4 has the top two from bit 2 * (q % 4).

At 2, 3 and 6 bits, each half block has a scale and any offset of its own. With a codebook, a weight
is its scale times the integer that its four bits stand for.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 32
E2M1, IQ4 = 1, 2
CODEBOOKS = {
    E2M1: (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # MXFP4's numbers, doubled.
    IQ4: (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}
# Conversions go by slices of about this many weights, which stay in a processor's cache.
_SLICE_WEIGHTS = 1 << 19
_GPU_SLICE_WEIGHTS = 1 << 24


@dataclass(frozen=True, slots=True)
class Blocks:
    words: Tensor
    """int32 [rows, blocks, bits]"""
    factors: Tensor
    """float16 [rows, blocks, planes]: the scales, and then any offsets."""
    inputs: int
    order: Tensor | None = None
    """The input that each column multiplies, if they are out of order."""
    codebook: int = 0

    @classmethod
    def of_codes(
        cls, codes: Tensor, bits: int, scales: Tensor, offsets: Tensor | None = None
    ) -> "Blocks":
        """`codes` are uint8 [rows, inputs]. The others are [rows, blocks or half blocks]."""
        rows, inputs = codes.shape
        whole = pad(codes, (0, -inputs % BLOCK)) if inputs % BLOCK else codes.contiguous()
        quads = whole.view(torch.int32).view(rows, -1, BLOCK // 4)
        factors = [scales] if offsets is None else [scales, offsets]
        planes = [each.reshape(rows, quads.shape[1], -1).half() for each in factors]
        return cls(_pack(quads, bits), torch.cat(planes, 2), inputs)

    @classmethod
    def of_mxfp4(cls, codes: Tensor, exponents: Tensor) -> "Blocks":
        """`exponents` are uint8 [rows, blocks]. Weights below 4e-7 may become 0."""
        scales = torch.ldexp(torch.ones(()).expand(exponents.shape), exponents.int() - 128)
        return replace(cls.of_codes(codes, 4, scales), codebook=E2M1)

    @property
    def rows(self) -> int:
        return len(self.words)

    @property
    def bits(self) -> int:
        return self.words.shape[2]

    @property
    def halves(self) -> int:
        return 2 if self.bits in (2, 3, 6) else 1

    @property
    def has_offsets(self) -> bool:
        return self.factors.shape[2] > self.halves

    def stacks_with(self, other: "Blocks") -> bool:
        if len({(each.bits, each.has_offsets, each.codebook) for each in (self, other)}) > 1:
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
        return Blocks(words, factors, len(part), None, self.codebook)

    def to(self, device: torch.device) -> "Blocks":
        order = None if self.order is None else self.order.to(device)
        return replace(
            self, words=self.words.to(device), factors=self.factors.to(device), order=order
        )

    def widened(self) -> Tensor:
        """float32 [rows, inputs]"""
        factors, halves = self.factors.float()[..., None], self.halves
        codes = _unpack(self.words).view(torch.uint8).view(*self.words.shape[:2], halves, -1)
        if self.codebook:
            weights = factors.new_tensor(CODEBOOKS[self.codebook])[codes.int()]
        else:
            weights = codes.float() - (1 << self.bits - 1)
        weights *= factors[:, :, :halves]
        if self.has_offsets:
            weights += factors[:, :, halves:]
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
    """Floating-point [rows, inputs] in 4, 5 or 8 bits. A block's largest weight stays as it is."""
    inputs, half = weights.shape[1], 1 << bits - 1

    def convert(rows: slice) -> Blocks:
        blocks = torch.unflatten(pad(weights[rows].float(), (0, -inputs % BLOCK)), 1, (-1, BLOCK))
        high, low = blocks.amax(2), blocks.amin(2)
        # With few codes, it takes the one that has no opposite.
        scales = high.maximum(-low) / 127 if bits == 8 else high.where(high > -low, low) / -half
        scales = scales.half().float()
        codes = (blocks * torch.where(scales.abs() > 1e-30, 1 / scales, 0)[..., None]).round_()
        codes = codes.clamp_(-min(half, 127), half - 1).add_(half).to(torch.uint8)
        return replace(Blocks.of_codes(codes.flatten(1), bits, scales), inputs=inputs)

    if weights.is_cuda:  # Slices that fit a cache would each wait for their launches.
        parts = range(0, len(weights), step := max(1, _GPU_SLICE_WEIGHTS // inputs))
        return stack([convert(slice(first, first + step)) for first in parts])
    return by_slices(len(weights), inputs, convert)


def _pack(quads: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return quads.clone()
    words = []
    for shift, width in _fields(bits):
        own = torch.unflatten(quads >> shift & _byte_mask(width), 2, (width, -1))
        words.append((own << _places(width, quads)).sum(3, dtype=torch.int32))
    return torch.cat(words, 2)


def _unpack(words: Tensor) -> Tensor:
    if words.shape[2] == 8:
        return words.contiguous()
    quads = words.new_zeros(*words.shape[:2], BLOCK // 4)
    for shift, width in _fields(words.shape[2]):
        own = words[..., shift : shift + width, None] >> _places(width, words) & _byte_mask(width)
        quads |= own.flatten(2) << shift
    return quads


def _fields(bits: int) -> list[tuple[int, int]]:
    """The first bit and the width of a code's low part, and of any high one."""
    low = 4 if bits >= 4 else 2
    return [(0, low), (low, bits - low)][: 1 + (bits > low)]


def _places(width: int, beside: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.int32, device=beside.device)


def _byte_mask(width: int) -> int:
    return 0x01010101 * ((1 << width) - 1)
