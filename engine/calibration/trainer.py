"""Fits low-rank factors of the queries, a lesson at a step."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from affix.engine.calibration.lessons import Lesson
from affix.engine.calibration.student import Student
from affix.engine.kernels.library import multiplies_natively
from affix.engine.models.calibration import Calibration
from affix.engine.models.formats.blocks import rounded
from affix.engine.models.formats.dense import DenseFormat
from affix.engine.models.formats.interface import GroupedLinear, TensorSource, WeightFormat
from affix.engine.models.formats.selection import Formats
from affix.engine.models.loading import read_checkpoint
from affix.engine.models.low_rank import Adapter, Trainable, lay_out
from affix.engine.models.ranks import ALONE
from affix.engine.models.spec import Activation, ModelSpec
from affix.engine.models.transformer import Model

_RANK = 8
_RATE = 0.002
# At which the rate was chosen. A sums over the width, so its steps shrink as that grows.
_WIDTH = 576
# Plain KL says little beyond the likeliest token, too little for a few dozen steps.
_TEMPERATURE = 3
_QUESTION_WEIGHT = 0.5


class _FloatFormat(DenseFormat):
    """The weights that an engine multiplies by, as floats, whose products have gradients."""

    def __init__(self, bits: int | None) -> None:
        self._bits = bits
        self.sizes: dict[str, tuple[int, int, float]] = {}
        """Each module's rows and columns, and the mean length of a row."""

    def load(
        self, source: TensorSource, module: str, rows: int, columns: int, transposed: bool = False
    ) -> Tensor:
        matrix = super().load(source, module, rows, columns, transposed)
        if self._bits and self._bits < 8:  # Eight bits change too little to matter.
            matrix = rounded(matrix, self._bits).widened().to(matrix)
        self.sizes[module] = rows, columns, float(matrix[::16].float().norm(dim=1).mean())
        return matrix

    def grouped(
        self, matrices: Iterable[Tensor], activation: Activation | None, gated: bool
    ) -> GroupedLinear:
        return WeightFormat.grouped(self, matrices, activation, gated)

    def rounding_to(self, bits: int | None) -> DenseFormat:
        return _FloatFormat(bits)


class Trainer:
    def __init__(self, spec: ModelSpec, device: torch.device, most_spans: int) -> None:
        halves = multiplies_natively(torch.bfloat16)
        if device.type == "cuda":
            halves = torch.cuda.get_device_capability(device) >= (8, 0)
        dtype = torch.bfloat16 if halves else torch.float32  # Gradients underflow in float16.
        formats = Formats(layers := _FloatFormat(spec.finer_rounding), DenseFormat())
        spec, _, weights = read_checkpoint(spec, device, dtype, ALONE, formats)
        self._model, self._most_spans = Model(spec, weights), most_spans
        self._student = Student(self._model, most_spans)
        self._sizes = layers.sizes
        self._pairs: dict[str, tuple[Tensor, Tensor]] = {}
        generator = torch.Generator().manual_seed(0)
        for index in range(spec.layers):
            rows, columns, _ = self._sizes[
                module := f"{spec.names.layer}.{index}.{spec.names.qkv[0]}"
            ]
            a, b = torch.randn(_RANK, columns, generator=generator), torch.zeros(rows, _RANK)
            self._pairs[module] = (a * columns**0.5 / _WIDTH).requires_grad_(), b.requires_grad_()
        self._parameters = [factor for pair in self._pairs.values() for factor in pair]
        self._optimizer = torch.optim.Adam(self._parameters, betas=(0.9, 0.98), foreach=True)

    @property
    def calibration(self) -> Calibration:
        pairs = self._factors().items()
        factors = {module: (a.detach().numpy(), b.detach().numpy()) for module, (a, b) in pairs}
        return Calibration(factors, self._most_spans)

    def step(self, lesson: Lesson, done: float) -> None:
        """`done` is the share of the time that is used. The steps shrink to nothing at 1."""
        logits = self._student.logits(lesson.examples, lesson.positions, self._adapter())
        expected, actual = (
            (each.to(logits.device) / _TEMPERATURE).log_softmax(-1)
            for each in (lesson.logprobs, logits.gather(1, lesson.tokens.to(logits.device)))
        )
        weights = torch.where(lesson.answering, 1.0, _QUESTION_WEIGHT).to(logits.device)
        kl = (expected.exp() * (expected - actual)).sum(1) @ weights / weights.sum()
        self._optimizer.zero_grad()
        # The root keeps a few hard lessons from drowning out the rest.
        kl.clamp(min=1e-6).sqrt().mul(2 * _TEMPERATURE).backward()  # type: ignore[no-untyped-call]
        torch.nn.utils.clip_grad_norm_(self._parameters, 1, error_if_nonfinite=True)
        self._optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - done))
        self._optimizer.step()

    @torch.no_grad()
    def compare(self, lesson: Lesson, *, calibrated: bool) -> Tensor:
        adapter = self._adapter() if calibrated else None
        return lesson.compare(self._student.logits(lesson.examples, lesson.positions, adapter))

    def state(self) -> dict[str, Any]:
        return {"factors": self._parameters, "optimizer": self._optimizer.state_dict()}

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for own, saved in zip(self._parameters, state["factors"], strict=True):
            own.copy_(saved)
        self._optimizer.load_state_dict(state["optimizer"])

    def _factors(self) -> Trainable:
        """Scaled so that a step changes each matrix by the same share, in a model of any size."""
        return {
            module: (a * (_WIDTH / a.shape[1]), b * self._sizes[module][2])
            for module, (a, b) in self._pairs.items()
        }

    def _adapter(self) -> Adapter:
        return lay_out(self._factors(), self._model.spec, self._model.weights, ALONE)
