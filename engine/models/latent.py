"""Latent attention, with the expansion of keys and values absorbed into the queries and results.

All heads then read one vector for each token, as both key and value: the rotated key and the normed
latent, in `paired_order`. So a span moves as any other does, and no attention kernel knows of this.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from affix.engine.models import ops
from affix.engine.models.formats.interface import GroupedLinear, Linear, Routes, TensorSource
from affix.engine.models.matrices import MatrixReader, paired_order
from affix.engine.models.spec import ModelSpec

# Whatever the config gives the other norms.
_EPS = 1e-6


@dataclass(slots=True)
class Absorbed:
    heads: int
    query_norm: ops.Norm | None
    query_up: Linear | None
    """With these two, the layer's `qkv` gives a latent for the queries, and otherwise them."""
    key: Linear
    key_norm: ops.Norm
    """Its weight is [2, rank / 2], for the end of each half of the key."""
    absorb: GroupedLinear
    """By head, from a query to one that multiplies the cached vector."""
    expand: GroupedLinear
    """By head, from the weighted sum of those vectors to that of the values."""

    def project(self, asking: Tensor, x: Tensor) -> Tensor:
        """[rows, heads + 1, head_dim]"""
        if self.query_up and self.query_norm:
            asking = self.query_up(ops.norm(asking, self.query_norm))
        key = self.key(x)
        latent = key.view(len(x), 2, -1)[..., -self.key_norm.weight.shape[1] :]
        latent.copy_(ops.norm(latent, self.key_norm))
        return torch.cat([self._by_head(self.absorb, asking), key[:, None]], 1)

    def values(self, attended: Tensor) -> Tensor:
        return self._by_head(self.expand, attended).flatten(1)

    def _by_head(self, product: GroupedLinear, x: Tensor) -> Tensor:
        choices = torch.arange(self.heads, device=x.device).expand(len(x), -1)
        results = product(x.reshape(choices.numel(), -1), Routes.of(choices, self.heads))
        return results.view(*choices.shape, -1)


def read_latent(
    spec: ModelSpec, module: str, source: TensorSource, matrices: MatrixReader
) -> tuple[Linear, Absorbed]:
    """A layer's `qkv`, and the rest."""
    sizes = spec.latent
    assert sizes
    rank, rotated, unrotated = sizes.rank, sizes.rotated, sizes.unrotated
    turned = torch.arange(rotated)
    turned = turned.view(-1, 2).T.flatten() if sizes.interleaved else turned
    # Checkpoints have the latent first, and then the rotated key.
    order = torch.cat([rank + turned, torch.arange(rank)])[paired_order(spec.head_dim, rotated)]

    shape = spec.heads * (unrotated + sizes.value_dim), rank
    up = source(f"{module}.kv_b_proj.weight", shape).view(spec.heads, -1, rank)
    absorb = up.new_zeros(spec.heads, spec.head_dim, unrotated + rotated)
    absorb[:, :rank, :unrotated] = up[:, :unrotated].mT
    absorb[:, rank:, unrotated:] = torch.eye(rotated, device=up.device)
    expand = torch.nn.functional.pad(up[:, unrotated:], (0, rotated))

    def norm(name: str, *shape: int) -> ops.Norm:
        weight = source(f"{module}.{name}.weight", (torch.Size(shape).numel(),))
        return ops.Norm(weight.view(shape), None, _EPS, True)

    queries, query_norm, query_up = spec.heads * (unrotated + rotated), None, None
    if sizes.query_rank:
        first = matrices.whole(f"{module}.q_a_proj", sizes.query_rank, spec.hidden_size)
        query_norm = norm("q_a_layernorm", sizes.query_rank)
        query_up = matrices.whole(f"{module}.q_b_proj", queries, sizes.query_rank)
    else:
        first = matrices.whole(f"{module}.q_proj", queries, spec.hidden_size)
    return first, Absorbed(
        spec.heads,
        query_norm,
        query_up,
        key=matrices.product("qkv", [f"{module}.kv_a_proj_with_mqa"], [spec.head_dim], order),
        key_norm=norm("kv_a_layernorm", 2, rank // 2),
        absorb=matrices.by_head(absorb[:, order]),
        expand=matrices.by_head(expand[..., order]),
    )
