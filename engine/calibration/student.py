"""Reuse under autograd: `Model.run` on dense weights, with spans' KV as constants."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.probe import turned
from affix.engine.execution.plan import Adapted
from affix.engine.models.hardware import free_memory
from affix.engine.models.low_rank import NO_ADAPTERS, AdaptedRows, Adapter
from affix.engine.models.transformer import Inputs, Model
from affix.engine.requests.arrangement import calibration_steps
from affix.engine.requests.layout import Encoding, Layout, Shared
from affix.kvstore.shapes import BorrowedKV
from affix.utils.memo import Memo

_SPAN_MEMORY_SHARE = 0.3
# Scores are made a few heads at a time, so that they stay in a processor's cache.
_CPU_SCORES = 1 << 21


class Example(NamedTuple):
    layout: Layout
    answer: tuple[int, ...]
    """What follows the prompt: forced tokens, or a diffusion model's masks."""
    anchors: tuple[int, ...] = ()
    """Indices into the layout's tokens."""


class _PackedRows:
    """Examples as the rows of one pass. Causal ones share the rows of the start that they share."""

    def __init__(self, examples: Sequence[Example], most_spans: int, bidirectional: bool) -> None:
        self.tokens, self.positions, self.scales = list[int](), list[int](), list[float]()
        self.spans: dict[Shared, int] = {}
        """Each with the number of its first key."""
        self.key_positions: list[int] = []
        self.row_at: list[dict[int, int]] = []
        """For each example, by position."""
        self._keys_read: list[list[int]] = []
        self._known: dict[object, int] = {}
        for number, (layout, answer, anchors) in enumerate(examples):
            end = layout.prompt_end + len(answer)
            parts = [
                *layout.prompt,
                *(replace(s, position=s.position + end) for s in layout.suffix),
            ]
            spans = [part for part in parts if isinstance(part, Shared)]
            every = [(p, at, t) for p in parts for at, t in enumerate(p.tokens, p.position)]
            own = [each for each in every if not isinstance(each[0], Shared)]
            rows = [(at, token) for _, at, token in own + [every[index] for index in anchors]]
            rows = sorted([*rows, *enumerate(answer, layout.prompt_end)])
            acting = Adapted(b"", *calibration_steps(spans, most_spans, bidirectional))
            self._add_rows(rows, spans, acting, ~number if bidirectional else -1)
            self._add_keys(spans)

    def visible(self) -> Tensor:
        """[rows, span keys and then rows], whatever their positions."""
        shared = len(self.key_positions)
        sees = torch.zeros(len(self.tokens), shared + len(self.tokens), dtype=torch.bool)
        for row_at, keys in zip(self.row_at, self._keys_read, strict=True):
            rows = torch.tensor([*row_at.values()])
            sees[rows[:, None], torch.cat([rows.new_tensor(keys), rows + shared])] = True
        return sees

    def _add_rows(
        self, rows: list[tuple[int, int]], spans: list[Shared], acting: Adapted, row: int
    ) -> None:
        self.row_at.append({})
        scales = acting.scales_at(np.array([position for position, _ in rows]))
        for (position, token), scale in zip(rows, scales, strict=True):
            path = row, position, token, *(span for span in spans if span.position <= position)
            row = self.row_at[-1][position] = self._known.setdefault(path, len(self.tokens))
            if row == len(self.tokens):
                self.tokens.append(token)
                self.positions.append(position)
                self.scales.append(scale)

    def _add_keys(self, spans: list[Shared]) -> None:
        self._keys_read.append(keys := [])
        for span in spans:
            places = range(span.position, span.position + len(span))
            if span not in self.spans:
                self.spans[span] = len(self.key_positions)
                self.key_positions += places
            numbered = enumerate(places, self.spans[span])
            keys += [key for key, position in numbered if position not in self.row_at[-1]]


class _Attend(torch.autograd.Function):
    """Only the rows' own KV gets gradients. On a CPU, torch's attention is five times slower."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, own: Tensor, fixed: Tensor, mask: Tensor) -> Tensor:
        """Queries are [kv_heads, columns, head_dim], and KV [2, kv_heads, tokens, head_dim]."""
        heads = len(queries) if queries.is_cuda else max(1, _CPU_SCORES // mask.numel())
        ctx.own, ctx.heads, ctx.parts, results = own.shape[2], heads, [], []
        kv = torch.split(torch.cat([fixed, own], 2), heads, 1)
        for asking, (keys, values) in zip(torch.split(queries, heads), kv, strict=True):
            weights = torch.baddbmm(mask, asking, keys.mT).softmax(-1)
            results.append(weights @ values)
            if any(ctx.needs_input_grad):
                ctx.parts.append((asking, keys, values, weights))
        return torch.cat(results)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        of_queries, of_own = [], []
        for part in torch.split(gradient.contiguous(), ctx.heads):
            asking, keys, values, weights = ctx.parts.pop(0)
            scores = torch._softmax_backward_data(part @ values.mT, weights, -1, weights.dtype)
            of_queries.append(scores @ keys)
            pairs = (scores, asking), (weights, part)
            of_own.append(torch.stack([a[..., -ctx.own :].contiguous().mT @ b for a, b in pairs]))
        return torch.cat(of_queries), torch.cat(of_own, 1), None, None


class _DensePlan:
    """An `AttentionPlan` whose rows also read some fixed KV: the next layer's at each call."""

    def __init__(self, fixed: Iterator[Tensor], sees: Tensor, distances: Tensor) -> None:
        self._fixed, self._sees, self._distances = fixed, sees, distances
        self._masks: dict[AttentionKind, Tensor] = {}

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        kind: AttentionKind,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, heads, size = queries.shape
        if kind not in self._masks:
            sees = self._sees & (self._distances >= 0) if kind.causal else self._sees
            sees = sees & (self._distances.abs() < kind.window) if kind.window else sees
            mask = torch.where(sees, 0, -torch.inf).to(queries.dtype)
            self._masks[kind] = mask.repeat(heads // len(keys), 1)
        columns = (queries * kind.scale).transpose(0, 1).reshape(len(keys), -1, size)
        given = columns, torch.stack([keys, values]), next(self._fixed), self._masks[kind]
        mixed: Tensor = _Attend.apply(*given)  # type: ignore[no-untyped-call]
        return mixed.view(heads, rows, size).transpose(0, 1).contiguous()


class Student:
    """Predicts what an engine does with a calibration that was fitted on `most_spans`."""

    def __init__(self, model: Model, most_spans: int) -> None:
        self._model, self._most_spans = model, most_spans
        room = int(_SPAN_MEMORY_SHARE * free_memory(model.device))
        self._encoded: Memo[Encoding, list[Tensor]] = Memo(room)

    def logits(
        self, examples: Sequence[Example], wanted: Sequence[range], adapter: Adapter | None
    ) -> Tensor:
        """The outputs at each example's `wanted` positions."""
        model, device = self._model, self._model.device
        packed = _PackedRows(examples, self._most_spans, model.spec.bidirectional)
        encoded = {span: self._kv(span.encoding) for span in packed.spans}
        shifts = [[span.shift] for span in packed.spans for _ in range(len(span))]
        moved = torch.tensor(shifts, device=device)

        def fixed(layer: int) -> Tensor:
            kv = torch.cat([own[layer][:, :, s.start : s.end] for s, own in encoded.items()], 2)
            kv[0] = turned(kv[0].float(), moved, model.kinds[layer])
            return kv

        scales = {adapter: np.array(packed.scales, np.float32)} if adapter else {}
        places = zip(packed.row_at, wanted, strict=True)
        rows = [row_at[position] for row_at, own in places for position in own]
        given = packed.tokens, packed.positions, packed.key_positions, fixed, packed.visible()
        # The pass works in place, on tensors that its gradients need as they were.
        with torch.autograd.graph.saved_tensors_hooks(_kept, lambda saved: saved):
            return model.logits(self._run(*given, AdaptedRows(scales, device))[0][rows])

    def _kv(self, encoding: Encoding) -> list[Tensor]:
        if (kv := self._encoded.find(encoding)) is None:
            before = self._kv(encoding.lead_in) if encoding.lead_in else self._new_kv(0)
            start, end = encoding.offset, encoding.offset + len(encoding.tokens)
            sees = torch.ones(end - start, end, dtype=torch.bool)
            given = encoding.tokens, range(start, end), range(start), before.__getitem__, sees
            _, kv = self._run(*given, NO_ADAPTERS)
            self._encoded.put(encoding, sum(layer.nbytes for layer in kv), kv)
        return kv

    def _run(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        fixed_positions: Sequence[int],
        fixed: Callable[[int], Tensor],
        sees: Tensor,
        adapted: AdaptedRows,
    ) -> tuple[Tensor, list[Tensor]]:
        """The rows' final states, and their KV."""
        device, kv = self._model.device, self._new_kv(len(tokens))
        ids, at, slots = torch.tensor([tokens, positions, range(len(tokens))], device=device)
        distances = at[:, None] - torch.cat([at.new_tensor(fixed_positions), at])
        plan = _DensePlan(map(fixed, range(len(kv))), sees.to(device), distances)
        inputs = Inputs(ids, at, slots, plan, adapted=adapted)
        return self._model.run(inputs, dict(enumerate(kv))), kv

    def _new_kv(self, tokens: int) -> list[Tensor]:
        model, kv = self._model, list[Tensor]()
        for index, cache in enumerate(model.spec.caches):
            heads, size = model.spec.head_shape(index)
            own = torch.zeros(2, heads, tokens, size, dtype=model.dtype, device=model.device)
            kv.append(kv[cache.layer] if isinstance(cache, BorrowedKV) else own)
        return kv


def _kept(saved: Tensor) -> Tensor:
    return saved.detach().clone() if saved.requires_grad else saved
