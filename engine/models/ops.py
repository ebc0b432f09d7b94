"""A layer's operations, attention and products aside. Activations are [rows, width]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from affix.engine.attention.quantized_kv import narrowed
from affix.engine.models.formats.interface import GroupedLinear, Linear, Routes
from affix.engine.models.spec import Activation, Experts

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(slots=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    rms: bool


class Rotation(NamedTuple):
    """Each is float32 [rows, 1, head_dim / 2]."""

    cos: Tensor
    sin: Tensor


def activate(
    x: Tensor, activation: Activation | None, gated: bool, added: Tensor | None = None
) -> Tensor:
    """If `gated`, the first half of each row is activated, and then scales the second."""
    x = x if added is None else x + added
    if activation is None:
        return x
    if activation == "clamped_swiglu":
        gate, up = x.clamp(max=7).chunk(2, dim=-1)
        return (up.clamp(min=-7) + 1) * gate * (1.702 * gate).sigmoid()
    if not gated:
        return _ACTIVATIONS[activation](x)
    if x.is_cuda and activation in ("silu", "gelu_tanh"):
        from affix.engine.models.ops_triton import gate_launch

        out = x.new_empty(len(x), x.shape[1] // 2)
        gate_launch(x, activation == "gelu_tanh", out).run(x.device)
        return out
    gate, up = x.chunk(2, dim=-1)
    return _ACTIVATIONS[activation](gate).mul_(up)


def norm(x: Tensor, layer: Norm) -> Tensor:
    if layer.rms:
        return functional.rms_norm(x, layer.weight.shape, layer.weight, layer.eps)
    return functional.layer_norm(x, layer.weight.shape, layer.weight, layer.bias, layer.eps)


def add_norm(residual: Tensor, update: Tensor, layer: Norm) -> Tensor:
    """Adds `update` to `residual` in place, and returns the norm of the sum."""
    if update.is_cuda and layer.rms and residual.is_contiguous():
        from affix.engine.models.ops_triton import add_norm_launch

        out = torch.empty_like(residual)
        add_norm_launch(residual, update, layer.weight, layer.eps, out).run(out.device)
        return out
    return norm(residual.add_(update), layer)


def rotation(positions: Tensor, frequencies: Tensor, gain: float = 1.0) -> Rotation:
    """A row has one position, or one for each frequency."""
    angles = positions.reshape(len(positions), 1, -1).float() * frequencies
    if gain == 1:
        return Rotation(angles.cos(), angles.sin())
    return Rotation(angles.cos() * torch.where(frequencies > 0, gain, 1), angles.sin() * gain)


def rotate(heads: Tensor, turn: Rotation | None) -> Tensor:
    """In place."""
    if turn is not None:
        low, high = heads.tensor_split(2, dim=-1)
        turned_low = torch.addcmul(low * turn.cos, high, turn.sin, value=-1)
        high.copy_(torch.addcmul(high * turn.cos, low, turn.sin))
        low.copy_(turned_low)
    return heads


def rotate_and_store(qkv: Tensor, turn: Rotation | None, kv: Tensor, slots: Tensor) -> Tensor:
    """Rotates queries and keys in place, writes keys and values, and returns the queries.

    `kv` is [parts, kv_heads, slots, head_dim], and `qkv` has the query heads before those parts'.
    """
    parts, kv_heads = 2 if kv.dtype == torch.uint8 else len(kv), kv.shape[1]
    heads = qkv.shape[1] - parts * kv_heads
    if qkv.is_cuda:
        from affix.engine.attention.triton.store import store_launch

        store_launch(qkv, turn, kv, slots).run(qkv.device)
        return qkv[:, :heads]
    rotate(qkv[:, : heads + kv_heads], turn)
    stored = torch.unflatten(qkv[:, heads:].transpose(0, 1), 0, (parts, -1))
    kv.index_copy_(2, slots, narrowed(stored, kv.dtype))
    return qkv[:, :heads]


@dataclass(slots=True)
class Mixture:
    """Which few experts each token goes through, and how their results add up."""

    experts: Experts
    router: Linear
    bias: Tensor | None
    """float32 [experts]"""
    up: GroupedLinear
    down: GroupedLinear
    gains: Tensor | None = None
    """float32 [experts]"""

    def __call__(self, x: Tensor, routed: Tensor) -> Tensor:
        """`routed` is what the router reads."""
        choices, weights = self._choose(self.router(routed).float())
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
        if self.gains is not None:
            weights *= self.gains[choices]
        return choices, weights * experts.scale
