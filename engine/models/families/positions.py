"""RoPE frequencies and ALiBi slopes from a configuration."""

from typing import Any, NamedTuple

from affix.engine.errors import ModelError
from affix.engine.models.spec import LayerAttention

_SCALINGS = ("default", "linear", "llama3", "yarn", "longrope", "dynamic", "proportional")


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    """Zero for the pairs that aren't turned."""
    scale: float
    gain: float
    max_positions: int
    static: bool

    def attention(self, window: int | None = None) -> LayerAttention:
        return LayerAttention(self.scale, window, self.frequencies, gain=self.gain)

    @property
    def rotated_dims(self) -> int | None:
        return None if all(self.frequencies) else 2 * self.frequencies.index(0)


def read_rope(
    config: Any,
    head_dim: int,
    layer_type: str | None = None,
    *,
    may_be_partial: bool = False,
    long: bool = False,
    unturned: int = 0,
) -> Rope:
    """A scaling that depends on length holds up to where it first changes, or if `long` after.

    A head may have `unturned` more components than the config's size.
    """
    import torch  # Late, like transformers in `typed_config`.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    scaling = settings["rope_type"]
    if scaling not in _SCALINGS:
        raise ModelError(f"RoPE scaling {scaling!r} is not supported")
    rotated = int(head_dim * settings.get("partial_rotary_factor", 1.0))
    if scaling == "proportional":
        rotated = head_dim  # Its pairs span the whole head, and some have no frequency.
    if rotated % 2 or head_dim % 2 or (rotated != head_dim and not may_be_partial):
        raise ModelError("RoPE over part of a head is not supported")

    limit = config.max_position_embeddings
    if scaling == "longrope" and not long:
        limit = settings["original_max_position_embeddings"]
    if scaling == "default":
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
        frequencies, factor = 1.0 / settings["rope_theta"] ** exponents, 1.0
    else:
        frequencies, factor = ROPE_INIT_FUNCTIONS[scaling](
            config, seq_len=limit, layer_type=layer_type
        )
    if scaling == "yarn":
        stretched = settings["original_max_position_embeddings"] * (settings["factor"] or 1)
        limit = max(limit, int(stretched))
    # transformers multiplies both queries and keys by the factor as it rotates them. If it rotates
    # whole heads, the factor counts the same in the scale.
    head_dim += unturned
    gain = 1.0 if rotated == head_dim else factor
    scale = (factor / gain) ** 2 * head_dim**-0.5
    zeros = (0.0,) * ((head_dim - rotated) // 2)
    return Rope((*frequencies.tolist(), *zeros), scale, gain, limit, scaling != "dynamic")


def alibi_slopes(heads: int, max_bias: float = 8, scale: float = 1.0) -> tuple[float, ...]:
    """A geometric series. Heads beyond a power of two take the values in between."""
    count = 1 << (heads - 1).bit_length()
    slopes = [scale * 2 ** (-max_bias * (head + 1) / count) for head in range(count)]
    return tuple(slopes if count == heads else (slopes[1::2] + slopes[::2])[:heads])
