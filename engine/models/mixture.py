"""A mixture of experts: which few each token goes through, and how their results add up."""

from dataclasses import dataclass

import torch
from torch import Tensor

from affix.engine.models.formats.grouped import GroupedLinear, Routes
from affix.engine.models.formats.interface import Linear
from affix.engine.models.spec import Experts


@dataclass(slots=True)
class Mixture:
    experts: Experts
    router: Linear
    bias: Tensor | None
    """float32 [experts]"""
    up: GroupedLinear
    down: GroupedLinear

    def __call__(self, x: Tensor) -> Tensor:
        choices, weights = self._choose(self.router(x).float())
        routes = Routes.of(choices, self.experts.count)
        results = self.down(self.up(x, routes), routes).view(*choices.shape, -1)
        return (results * weights[..., None]).sum(1).to(x.dtype)

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [rows, chosen]."""
        experts = self.experts
        scores = logits.sigmoid() if experts.sigmoid else logits.softmax(-1)
        merits = scores if self.bias is None else scores + self.bias
        if experts.chosen_groups < experts.groups:
            groups = merits.view(len(merits), experts.groups, -1)
            best = groups.topk(2).values.sum(-1).topk(experts.chosen_groups).indices
            barred = groups.new_full(groups.shape[:2], -torch.inf).scatter_(1, best, 0)
            merits = (groups + barred[..., None]).flatten(1)
        choices = merits.topk(experts.chosen).indices
        weights = scores.gather(1, choices)
        if experts.renormalized:
            weights /= weights.sum(-1, keepdim=True) + 1e-20
        return choices, weights * experts.scale
