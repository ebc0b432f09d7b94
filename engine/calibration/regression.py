"""Fits the corrections by least squares, from spans' own KV to full attention's.

RoPE isn't all that says where a token is: its KV also tells how much text came before it. Heads
that copy go by that, and take spans that were encoded at one place for each other.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.interface import KVRun, Read
from affix.engine.attention.probe import turned
from affix.engine.calibration.prompts import Example
from affix.engine.execution.executor import default_attention
from affix.engine.models.calibration import Calibration
from affix.engine.models.hardware import free_memory
from affix.engine.models.transformer import Batch, Model
from affix.engine.requests.arrangement import distance_moved
from affix.engine.requests.layout import Encoding, Shared
from affix.kvstore.shapes import BorrowedKV
from affix.utils.memo import Memo

# For spans' KV, and as much again for a prompt's.
_MEMORY_SHARE = 0.3
_CHUNK_ROWS = 512


class Regression:
    """A value's target is the difference, and a key's the complex ratio, which a move keeps."""

    def __init__(self, model: Model, sums: dict[str, Tensor]) -> None:
        self.sums = sums
        """By layer, and `reach`. They are all that it has learned."""
        self._model, self._attention = model, default_attention(model.device)
        size = int(_MEMORY_SHARE * free_memory(model.device))
        self._encoded: Memo[Encoding, list[Tensor]] = Memo(size)
        token_bytes = sum(layer.nbytes for layer in self._computed([0]))
        self.room = min(model.spec.max_positions, size // token_bytes)
        """The tokens that an example may have."""

    def add(self, example: Example) -> None:
        (layout, answer), model = example, self._model
        tokens, end = layout.tokens, layout.prompt_end
        tokens[end:end] = answer
        suffix = [replace(s, position=s.position + end + len(answer)) for s in layout.suffix]
        spans = [each for each in (*layout.prompt, *suffix) if isinstance(each, Shared)]
        reach = spans[-1].position + len(spans[-1])
        full = self._computed(tokens if model.spec.bidirectional else tokens[:reach])
        for span in spans:
            places = slice(span.position, span.position + len(span))
            for index, kv in enumerate(self._encoding(span.encoding)):
                own = kv[:, :, span.start : span.end].float()
                keys, exact = turned(own[0], span.shift, model.kinds[index]), full[index]
                sums = _sums(keys, own[1], exact[:, :, places].float(), distance_moved(span, reach))
                self.sums[str(index)] = sums + self.sums.get(str(index), 0)
        self.sums["reach"] = torch.tensor(max(reach, int(self.sums.get("reach", 0))))

    def _encoding(self, encoding: Encoding) -> list[Tensor]:
        if (kv := self._encoded.find(encoding)) is None:
            before = self._encoding(encoding.lead_in) if encoding.lead_in else ()
            whole = self._computed(encoding.tokens, before)
            kv = [layer[:, :, encoding.offset :].clone() for layer in whole]
            self._encoded.put(encoding, sum(layer.nbytes for layer in kv), kv)
        return kv

    def _computed(self, tokens: Sequence[int], before: Sequence[Tensor] = ()) -> list[Tensor]:
        """Each layer's KV, of what came `before` and then of the tokens."""
        model, kv = self._model, list[Tensor]()
        start = before[0].shape[2] if before else 0
        for index, cache in enumerate(model.spec.caches):
            heads, size = model.spec.head_shape(index)
            shape = 2, heads, start + len(tokens), size
            own = torch.empty(shape, dtype=model.dtype, device=model.device)
            if before:
                own[:, :, :start] = before[index]
            kv.append(kv[cache.layer] if isinstance(cache, BorrowedKV) else own)
        rows = len(tokens) if model.spec.bidirectional else _CHUNK_ROWS
        for first in range(0, len(tokens), rows):
            chunk = np.array(tokens[first : first + rows])
            at = start + first + np.arange(len(chunk))
            read = Read(len(chunk), [KVRun(0, int(at[-1]) + 1, 0)])
            model.forward(
                Batch(chunk, at, at, [read], at[:0]), dict(enumerate(kv)), self._attention
            )
        return kv


def _sums(keys: Tensor, values: Tensor, exact: Tensor, moved: int) -> Tensor:
    """A span's part in the numerators and denominators of a layer's correction."""
    own, error = (torch.complex(*each.chunk(2, -1)) for each in (keys, exact[0] - keys))
    of_keys, sizes = (error * own.conj()).sum(1), own.abs().square().sum(1).repeat(1, 2)
    errors = torch.stack(
        [torch.cat([of_keys.real, of_keys.imag], 1), (exact[1] - values).sum(1)], 1
    )
    weights = torch.stack([sizes, torch.full_like(sizes, keys.shape[1])], 1)
    return torch.stack([moved * errors.cpu().double(), moved**2 * weights.cpu().double()])


def solved(sums: dict[str, Tensor], layers: int) -> Calibration:
    corrections = []
    for index in range(layers):
        errors, weights = sums[str(index)]
        if not sums[str(index)].isfinite().all():
            raise ValueError(f"the model's KV isn't finite in layer {index}")
        corrections.append(torch.where(weights > 0, errors / weights, 0).float().numpy())
    return Calibration(corrections, int(sums["reach"]))
