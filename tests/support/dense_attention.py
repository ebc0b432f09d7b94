"""Attention by its definition, and seeded random layouts to hold a back end against it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from affix.engine.attention.interface import AttentionKind, KVRun, Read
from affix.engine.attention.quantized_kv import KEYS, VALUES, narrowed, widened

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def rotate(vectors, positions, frequencies):
    """RoPE in float64. `vectors` is [..., n, head_dim] and `positions` has n entries."""
    angles = torch.as_tensor(positions).double()[:, None] * frequencies.double().cpu()
    pairs = torch.complex(*vectors.double().chunk(2, dim=-1))
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


def dense_attention(queries, keys, values, reads, positions, kind, sinks=None, correction=None):
    """Float64 [rows, heads, head_dim]. Unlike a back end, it copies keys and moves them."""
    values, outputs = values.cpu().double(), []
    weighed = dense_weights(queries, keys, reads, positions, kind, sinks, correction)
    for read, (weights, slots) in zip(reads, weighed, strict=True):
        own = values[:, slots] + _corrected_by(read, correction, 1)
        own = own.repeat_interleave(len(weights) // len(own), 0)
        outputs.append(torch.einsum("hqk,hkd->qhd", weights, own))
    return torch.cat(outputs)


def with_ratio(keys, ratio):
    """Multiplied by one plus it, as complex numbers."""
    pairs = torch.complex(*keys.chunk(2, -1)) * (1 + torch.complex(*ratio.chunk(2, -1)))
    return torch.cat([pairs.real, pairs.imag], -1)


def _corrected_by(read, correction, part):
    moved = torch.tensor([[key[3]] for key in _readable_keys(read)])
    return 0 if correction is None else moved * correction.cpu().double()[:, None, part]


def dense_weights(queries, keys, reads, positions, kind, sinks=None, correction=None):
    """For each read: its softmax, [heads, rows, keys], and the slots of those keys."""
    queries, keys, row = queries.cpu().double(), keys.cpu().double(), 0
    for read in reads:
        slots, key_positions, shifts, _ = np.array(list(_readable_keys(read))).T
        context = keys[:, slots]
        if correction is not None:
            context = with_ratio(context, _corrected_by(read, correction, 0))
        context = context.repeat_interleave(queries.shape[1] // len(keys), 0)
        if kind.frequencies is not None:
            context = rotate(context, shifts, kind.frequencies)
        rows = slice(row, row + read.rows)
        behind = torch.from_numpy(positions[rows, None] - key_positions)
        scores = torch.einsum("qhd,hkd->hqk", queries[rows], context) * kind.scale
        if kind.slopes is not None:
            scores -= kind.slopes.cpu().double()[:, None, None] * behind.abs()
        if kind.causal:
            scores[:, behind < 0] = -torch.inf
        if kind.window is not None:
            scores[:, behind.abs() >= kind.window] = -torch.inf
        if sinks is not None:
            scores = torch.cat([scores, sinks.cpu()[:, None, None].expand(-1, read.rows, 1)], 2)
        yield scores.softmax(-1)[..., : len(slots)], slots
        row += read.rows


def _readable_keys(read):
    for run in read.runs:
        for index in range(run.length):
            if run.hidden is None or not run.hidden[index]:
                position = run.position + index if run.positions is None else run.positions[index]
                yield run.slot + index, position, run.shift, run.moved


@dataclass(frozen=True)
class Case:
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    reads: list
    positions: np.ndarray
    kind: AttentionKind
    sinks: torch.Tensor | None = None
    correction: torch.Tensor | None = None

    def expected(self):
        keys, values = widened(self.keys, KEYS), widened(self.values, VALUES)
        layout = self.reads, self.positions, self.kind
        return dense_attention(self.queries, keys, values, *layout, self.sinks, self.correction)

    def with_sinks(self):
        heads = self.queries.shape[1]
        return replace(self, sinks=torch.linspace(-2, 6, heads, device=self.keys.device))

    def corrected(self):
        """Runs that lie at the same shift have moved differently, and private ones not at all."""
        shape = len(self.keys), 2, self.queries.shape[2]
        correction = 0.02 * torch.randn(shape, generator=torch.Generator().manual_seed(0))

        def moved(run):
            return run._replace(moved=(run.position + run.slot) % 21 - 5 if run.shift else 0)

        reads = [Read(rows, [*map(moved, runs)]) for rows, runs in self.reads]
        return replace(self, reads=reads, correction=correction.to(self.keys.device))

    def quantized(self, pool_dtype=torch.int8):
        half = self.keys.shape[2] // 2
        sizes = 4.0 ** -(torch.arange(half, device=self.keys.device) % 5).repeat(2)
        kv = narrowed(torch.stack([self.keys, self.values]) * sizes, pool_dtype)
        return replace(self, keys=kv[0], values=kv[-1])

    def check(self, backend):
        """Asserts that `backend` agrees with the reference, and returns its output."""
        plan = backend.plan(self.reads, self.positions)
        output = plan.attend(
            self.queries, self.keys, self.values, self.kind, self.sinks, self.correction
        )
        assert output.is_contiguous()
        assert output.dtype == self.queries.dtype
        # Over integers, queries and weights are rounded to 16 bits.
        tolerance = max(TOLERANCE[output.dtype], 0 if self.keys.is_floating_point() else 2e-4)
        torch.testing.assert_close(
            output.cpu().double(), self.expected(), atol=tolerance, rtol=tolerance
        )
        return output


def random_case(
    seed,
    *,
    dtype=torch.float32,
    device="cpu",
    heads=None,
    head_dim=None,
    causal=None,
    window="random",
    encoding=None,
    requests=None,
    rows=None,
    longest_span=70,
):
    """A batch of requests over a few shared spans. What isn't given is drawn from the seed.

    `heads` is (query heads, KV heads), `encoding` is "rope", "alibi" or "learned", and `rows` fixes
    each request's number of queries (1 is a decode step). Slots outside every run hold NaN.
    """
    random = np.random.default_rng(seed)

    def pick(given, *choices):
        drawn = choices[random.integers(len(choices))]
        return drawn if given is None else given

    query_heads, kv_heads = pick(heads, (2, 2), (4, 2), (9, 3), (5, 1))
    head_dim = pick(head_dim, 16, 32, 64)
    encoding = pick(encoding, "rope", "rope", "alibi", "learned")
    drawn_window = pick(None, None, None, 5, 40)
    frequencies = 10000 ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
    slopes = 2 ** -torch.linspace(1, 8, query_heads, device=device)
    kind = AttentionKind(
        scale=head_dim**-0.5,
        causal=pick(causal, True, False),
        window=drawn_window if window == "random" else window,
        frequencies=frequencies if encoding == "rope" else None,
        slopes=slopes if encoding == "alibi" else None,
    )
    layouts = _Layouts(random, longest_span)
    drawn = [layouts.request(rows) for _ in range(pick(requests, 1, 2, 3, 6))]
    reads = [read for read, _ in drawn]
    positions = np.concatenate([asking for _, asking in drawn])

    generator = torch.Generator().manual_seed(seed)
    pool = torch.full((2, kv_heads, layouts.slots + 3, head_dim), torch.nan)
    for run in (run for read in reads for run in read.runs):
        pool[:, :, run.slot : run.slot + run.length].normal_(generator=generator)
    keys, values = pool.to(device, dtype)
    # Rows are strided, as they are when cut from a fused projection.
    fused = torch.randn(len(positions), query_heads + 2, head_dim, generator=generator)
    return Case(fused.to(device, dtype)[:, :query_heads], keys, values, reads, positions, kind)


def with_kind(case, **changes):
    return replace(case, kind=replace(case.kind, **changes))


class _Layouts:
    """Draws requests that place the same spans in their own orders, with their own anchors."""

    def __init__(self, random, longest_span):
        self.random = random
        self.longest = longest_span
        self.slots = 0
        lengths = random.integers(1, longest_span + 1, 3).tolist()
        self.spans = [(self._allocate(length), length) for length in lengths]

    def request(self, rows):
        """A read, and the positions of its queries."""
        random = self.random
        anchor_ratio = random.choice([0, 0, 0.2, 0.9])
        runs, private, position = [], [], 0
        for span in random.integers(len(self.spans), size=random.integers(5)):
            text = int(random.integers(4))
            private += range(position, position + text)
            position += text + int(random.choice([0, 0, 0, 17, 300]))
            slot, length = self.spans[span]
            hidden = random.random(length) < anchor_ratio
            private += (position + np.flatnonzero(hidden)).tolist()
            shift = position - int(random.integers(4))
            runs.append(
                KVRun(slot, length, position, shift, hidden=hidden if hidden.any() else None)
            )
            position += length
        private += range(position, position + (rows or 1) + int(random.integers(self.longest)))
        private = np.array(private)
        runs += self._private_runs(private)
        count = rows or int(random.choice([1, min(3, len(private)), len(private)]))
        # Mostly the last tokens ask; a prefill chunk or a diffusion block has keys after it too.
        end = random.integers(count, len(private) + 1) if random.random() < 0.3 else len(private)
        shuffled = [runs[index] for index in random.permutation(len(runs))]
        return Read(count, shuffled), private[end - count : end]

    def _private_runs(self, positions):
        cuts = np.sort(self.random.integers(len(positions), size=self.random.integers(3)))
        for piece in filter(len, np.split(positions, cuts)):
            scattered = piece if piece[-1] - piece[0] >= len(piece) else None
            yield KVRun(self._allocate(len(piece)), len(piece), int(piece[0]), positions=scattered)

    def _allocate(self, length):
        slot = self.slots + int(self.random.integers(3))
        self.slots = slot + length
        return slot
