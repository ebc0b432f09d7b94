"""RoPE frequencies and ALiBi slopes from a configuration."""

from typing import Any, NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from affix.engine.errors import ModelError
from affix.engine.models.spec import LayerAttention

_STATIC_SCALINGS = ("default", "linear", "llama3", "yarn")
_LENGTH_DEPENDENT_SCALINGS = ("dynamic", "longrope")


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    scale: float
    max_positions: int
    static: bool

    def attention(self, window: int | None = None) -> LayerAttention:
        return LayerAttention(self.scale, window, self.frequencies)


def read_rope(config: Any, head_dim: int, layer_type: str | None = None) -> Rope:
    """A scaling that depends on length is served only up to the length where it first changes."""
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    scaling = settings["rope_type"]
    if scaling not in _STATIC_SCALINGS + _LENGTH_DEPENDENT_SCALINGS:
        raise ModelError(f"RoPE scaling {scaling!r} is not supported")
    if settings.get("partial_rotary_factor", 1.0) != 1.0 or head_dim % 2:
        raise ModelError("RoPE over part of a head is not supported")

    if scaling == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, factor = 1.0 / settings["rope_theta"] ** exponents, 1.0
    else:
        frequencies, factor = ROPE_INIT_FUNCTIONS[scaling](config, layer_type=layer_type)

    limit = config.max_position_embeddings
    if scaling == "longrope":
        limit = settings["original_max_position_embeddings"]
    elif scaling == "yarn":
        stretched = settings["original_max_position_embeddings"] * (settings["factor"] or 1)
        limit = max(limit, int(stretched))
    # transformers multiplies both queries and keys by the factor as it rotates them. In the scale
    # it counts the same, however often a query is turned.
    scale = factor**2 * head_dim**-0.5
    return Rope(tuple(frequencies.tolist()), scale, limit, scaling in _STATIC_SCALINGS)


def alibi_slopes(heads: int, max_bias: float = 8, scale: float = 1.0) -> tuple[float, ...]:
    """A geometric series. Heads beyond a power of two take the values in between."""
    count = 1 << (heads - 1).bit_length()
    slopes = [scale * 2 ** (-max_bias * (head + 1) / count) for head in range(count)]
    return tuple(slopes if count == heads else (slopes[1::2] + slopes[::2])[:heads])
