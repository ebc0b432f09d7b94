"""Everything about a model but its weights. It pickles, without torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from affix.kvstore.items import KVShape

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
PositionEncoding = Literal["rope", "alibi", "learned"]


@dataclass(frozen=True, slots=True)
class LayerAttention:
    """How one layer attends; see `AttentionKind`."""

    scale: float
    """Includes the square of YaRN's attention factor, so that rotations stay pure."""
    window: int | None = None
    frequencies: tuple[float, ...] | None = None
    slopes: tuple[float, ...] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TensorNames:
    """Where a checkpoint keeps each module. Those of a layer follow `layer` and its index."""

    embedding: str
    position_embedding: str | None = None
    embedding_norm: str | None = None
    """Takes the place of the first layer's attention norm."""
    layer: str
    attention_norm: str
    qkv: tuple[str, ...]
    """One fused matrix, or three."""
    query_norm: str | None = None
    key_norm: str | None = None
    out: str
    mlp_norm: str | None
    """None where the MLP reads the attention norm's result."""
    up: tuple[str, ...]
    """One matrix, which may be a fused gate and up, or those two."""
    down: str
    final_norm: str
    head_dense: str | None = None
    head_norm: str | None = None
    head: str = "lm_head"
    transposed: bool = False
    """A layer's matrices are stored [in, out]."""
    grouped_qkv: bool = False
    """The fused matrix goes by KV head: its queries, its key, its value."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    name: str
    folder: Path
    """Holds the config and tokenizer files, and the weights once fetched."""
    commit: str | None = None
    """The hub's revision. None for a local folder."""
    family: str
    stored_dtype: str | None = None

    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    vocab_size: int
    max_positions: int
    attention: tuple[LayerAttention, ...] = field(repr=False)
    names: TensorNames = field(repr=False)

    norm_eps: float
    rms_norm: bool = True
    activation: Activation = "silu"
    gated: bool = True
    parallel_mlp: bool = False
    """Attention and the MLP both read the layer's input."""
    qkv_clip: float | None = None
    tied_head: bool = False
    head_activation: Activation = "gelu"
    biased: frozenset[str] = frozenset()
    """Which of norm, qkv, out, mlp, head_dense and head have a bias."""

    movable_spans: bool = True
    diffusion: bool = False
    masked_lm: bool = False
    """The tokenizer's start and end tokens wrap the whole canvas."""
    shifted_logits: bool = False
    """Diffusion only: row p predicts position p + 1."""
    mask_token: int | None = None
    eos_tokens: tuple[int, ...] = ()

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def position_encoding(self) -> PositionEncoding:
        if self.names.position_embedding:
            return "learned"
        return "alibi" if self.attention[0].slopes else "rope"

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def up_size(self) -> int:
        return self.mlp_size * (2 if self.gated else 1)

    @property
    def parameters(self) -> int:
        """Counts the matrices. Norms and biases add about a thousandth."""
        layer = self.qkv_size + self.heads * self.head_dim + self.up_size + self.mlp_size
        rows = self.layers * layer + self.vocab_size * (1 if self.tied_head else 2)
        rows += self.max_positions if self.names.position_embedding else 0
        rows += self.hidden_size if self.names.head_dense else 0
        return rows * self.hidden_size

    def kv_shape(self, dtype: str) -> KVShape:
        return KVShape(self.layers, self.kv_heads, self.head_dim, dtype)
