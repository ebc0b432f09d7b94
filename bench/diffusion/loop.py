"""Masked diffusion as a plain loop over transformers' ModernBERT, with no cache of any kind."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForMaskedLM

from affix.bench.diffusion.runs import DiffusionCase
from affix.engine.models.hardware import DTYPES
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.layout import Layout


class PlainLoop:
    """Every pass runs the whole canvas. Like the engine, it takes logits only for the block."""

    def __init__(self, spec: ModelSpec, device: str, dtype: str) -> None:
        model: Any = AutoModelForMaskedLM.from_pretrained(spec.folder, dtype=DTYPES[dtype])
        self._model = model.to(device).eval().requires_grad_(False)
        self._mask = spec.mask_token or 0

    def tokens_per_second(self, case: DiffusionCase, timed_passes: int) -> float:
        """All passes are of one size, so the quickest of a few stands for each."""
        block, steps = case.denoising.block_length, case.denoising.steps_per_block or 1
        seconds, started = [], time.perf_counter()
        for _ in islice(self.passes(case.layouts, case.max_tokens, block, steps), timed_passes):
            seconds.append(time.perf_counter() - started)
            started = time.perf_counter()
        blocks = (min(block, left) for left in range(case.max_tokens, 0, -block))
        passes = sum(min(steps, length) for length in blocks)
        return len(case.layouts) * case.max_tokens / (passes * min(seconds))

    def passes(
        self, layouts: Sequence[Layout], length: int, block: int, steps: int
    ) -> Iterator[list[list[int]]]:
        """Yields every request's generated region after each pass."""
        device = self._model.device
        canvases = []
        for layout in layouts:
            tokens, start = layout.tokens, layout.prompt_end
            canvases.append(torch.tensor(tokens[:start] + [self._mask] * length + tokens[start:]))
        canvas = pad_sequence(canvases, batch_first=True).to(device)
        real = pad_sequence([torch.ones_like(row) for row in canvases], batch_first=True).to(device)
        starts = torch.tensor([[layout.prompt_end] for layout in layouts])
        region = (starts + torch.arange(length)).to(device)
        for places in torch.split(region, block, dim=1):
            masked = places.shape[1]
            for step in range(min(steps, masked)):
                count = -(-masked // (steps - step))
                self._commit(canvas, real, places, count)
                masked -= count
                yield canvas.gather(1, region).tolist()

    def _commit(self, canvas: Tensor, real: Tensor, places: Tensor, count: int) -> None:
        model = self._model
        hidden = model.model(input_ids=canvas, attention_mask=real).last_hidden_state
        rows = hidden.take_along_dim(places[..., None], dim=1)
        scores = model.decoder(model.head(rows)).float().log_softmax(-1)
        scores[..., self._mask] = -torch.inf
        confidence, tokens = scores.max(-1)
        confidence[canvas.gather(1, places) != self._mask] = -torch.inf
        chosen = confidence.topk(count).indices
        canvas.scatter_(1, places.gather(1, chosen), tokens.gather(1, chosen))
