"""Everything about a model but its weights. It pickles, without torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from affix.engine.models.tensor_names import TensorNames
from affix.kvstore.shapes import (
    BorrowedKV,
    KVShape,
    LayerCache,
    LayerKV,
    RecurrentState,
    cache_groups,
    stored_shape,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ROUNDED_BITS = {4: 5.0, 8: 8.5}

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu"]
PositionEncoding = Literal["rope", "alibi", "learned"]


@dataclass(frozen=True, slots=True)
class LayerAttention:
    """How one layer attends; see `AttentionKind`."""

    scale: float
    """Includes the square of YaRN's attention factor, so that rotations stay pure."""
    window: int | None = None
    frequencies: tuple[float, ...] | None = None
    slopes: tuple[float, ...] | None = None
    gain: float = 1.0
    cache: LayerCache | None = None
    """What it caches, unless that is KV of the model's heads, over its window."""


@dataclass(frozen=True, slots=True)
class LongContext:
    """LongRoPE's second set of factors, which a server with a longer context uses throughout."""

    max_positions: int
    attention: tuple[LayerAttention, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts:
    """Gated MLPs, of which a router chooses a few for each token."""

    count: int
    chosen: int
    size: int
    layers: frozenset[int]
    """The others have a plain MLP."""
    shared_size: int = 0
    """Of an MLP that every token goes through as well."""
    sigmoid: bool = False
    """In place of a softmax. A bias then steers the choice, but not the weights."""
    renormalized: bool = True
    """The chosen ones' weights add up to 1, before `scale`."""
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    """Experts are chosen from this many groups: those whose two best score highest."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Recurrence:
    """What mixes tokens in the layers that cache a `RecurrentState`; see `recurrent.py`."""

    delta_rule: bool
    """Gated DeltaNet, or else Mamba-2, whose C, B and x are the queries, keys and values."""
    heads: int
    key_heads: int
    """Consecutive heads share a query and a key."""
    key_dim: int
    value_dim: int
    taps: int
    """Of the causal convolution that queries, keys and values pass first."""

    @property
    def key_size(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_size + self.value_size

    @property
    def transition_dim(self) -> int:
        """Some rows map each head's state by a square matrix of this size, and add to it."""
        return self.key_dim if self.delta_rule else 1

    @property
    def layer(self) -> LayerAttention:
        """A state is [heads, key_dim, value_dim], and then the last [taps - 1, channels] inputs."""
        size = self.key_dim * self.value_size + (self.taps - 1) * self.channels
        return LayerAttention(1.0, cache=RecurrentState(size))

    def parameters(self, hidden_size: int) -> int:
        rows = self.channels + 2 * self.value_size + self.heads * (1 + self.delta_rule)
        return rows * hidden_size + self.channels * self.taps


@dataclass(frozen=True, slots=True, kw_only=True)
class Latent:
    """Attention whose heads' keys and values all follow from one vector; see `latent.py`."""

    rank: int
    query_rank: int | None
    rotated: int
    unrotated: int
    value_dim: int
    interleaved: bool
    """The checkpoint pairs neighbouring components for RoPE."""

    def parameters(self, hidden_size: int, heads: int) -> int:
        queries = heads * (self.unrotated + self.rotated)
        asking = (hidden_size + queries) * (self.query_rank or 0) or hidden_size * queries
        expanding = heads * (self.unrotated + self.value_dim) * self.rank
        rows = self.rank + self.rotated + heads * self.value_dim
        return asking + expanding + rows * hidden_size


@dataclass(frozen=True, slots=True, kw_only=True)
class CanvasSpec:
    """A causal model's answer comes in canvases, each denoised from random tokens."""

    length: int = 256
    steps: int = 48
    t_max: float = 0.8
    t_min: float = 0.4
    entropy_bound: float = 0.1
    stability: int = 1
    confidence: float = 0.005


@dataclass(frozen=True, slots=True)
class Vision:
    """How the text model takes an image."""

    token: int
    """The placeholder, whose embedding the vision tower's replaces."""
    tower_products: int
    """How many the tower's weights make for each placeholder."""
    brackets: tuple[int, ...] = ()
    """The tokens before and after. Without them, it comes in tiles that have markers."""
    tile_tokens: int = 0
    """If every tile, or every image, has as many."""
    bidirectional: Literal["all", "windowed"] | None = None
    """The layers in which its tokens all see each other."""
    axes: tuple[int, ...] = ()
    """M-RoPE: whether each frequency goes by time (0), height (1) or width (2)."""
    stand_in: int | None = None
    """The token whose per-layer embeddings its tokens have."""
    chat_template: str | None = field(default=None, repr=False)
    """The processor's, where that is kept apart from the tokenizer's."""

    @property
    def longest_block(self) -> int:
        """The most rows that have to be in one step. 1,120 is Gemma 4's largest budget."""
        return (self.tile_tokens or 1120) if self.bidirectional else 0


@dataclass(frozen=True, slots=True)
class Quantization:
    """How a checkpoint's matrices are stored, where that isn't plain floating point."""

    method: Literal["gguf", "awq", "gptq", "gptq_v2", "compressed-tensors", "fp8", "mxfp4"]
    name: str
    bits: float | None
    """For each weight of the layers in memory, scales included. None if they become floats."""
    table_bits: float | None = None
    """The same for the head, if it is in integers."""
    files: tuple[str, ...] = ()
    """A GGUF file, or its parts: their paths, or their names in the hub's repository."""
    block_shape: tuple[int, ...] = ()
    """FP8: the rows and columns that share a scale."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    name: str
    folder: Path
    """Holds the config and tokenizer files, and the weights once fetched."""
    commit: str | None = None
    """The hub's revision. None for a local folder."""
    family: str
    stored_dtype: str | None = None
    quantization: Quantization | None = None
    rounding: int | None = None
    """The bits to which floating-point weights are rounded as they load."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    vocab_size: int
    max_positions: int
    attention: tuple[LayerAttention, ...] = field(repr=False)
    long_context: LongContext | None = field(default=None, repr=False)
    rotated_dims: int | None = None
    """RoPE turns only a head's first components. Loading spreads them over its two halves."""
    experts: Experts | None = None
    recurrence: Recurrence | None = None
    latent: Latent | None = None
    vision: Vision | None = None
    keys_as_values: frozenset[int] = frozenset()
    """Layers in which the keys' matrix gives the values too."""
    doubled_mlps: frozenset[int] = frozenset()
    layer_embedding_size: int = 0
    """Each token has an embedding for each layer, which that layer gates into the residual."""
    names: TensorNames = field(repr=False)

    norm_eps: float
    rms_norm: bool = True
    norm_offset: float = 0.0
    """Is added to each norm's stored weights."""
    activation: Activation = "silu"
    gated: bool = True
    parallel_mlp: bool = False
    """Attention and the MLP both read the layer's input."""
    qkv_clip: float | None = None
    value_norm: bool = False
    """An RMS norm without weights."""
    attention_gate: bool = False
    """Each query comes with a vector whose sigmoid scales that head's result."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Of what attention and the MLP add."""
    logit_scale: float = 1.0
    logit_cap: float | None = None
    overflows_float16: bool = False
    tied_head: bool = False
    head_activation: Activation = "gelu"
    biased: frozenset[str] = frozenset()
    """Which of norm, qkv, out, mlp, head_dense and head have a bias."""

    movable_spans: bool = True
    canvas: CanvasSpec | None = None
    diffusion: bool = False
    causal_block: int = 1
    """A token sees its whole block, counted from position 0. Above 1, diffusion is block-causal."""
    masked_lm: bool = False
    """The tokenizer's start and end tokens wrap the whole canvas."""
    shifted_logits: bool = False
    """Diffusion only: row p predicts position p + 1."""
    mask_token: int | None = None
    eos_tokens: tuple[int, ...] = ()
    request_defaults: Mapping[str, float] = field(default_factory=dict, hash=False)
    """What its publisher samples with, by the names of a request's fields."""

    @property
    def layers(self) -> int:
        return len(self.attention)

    @property
    def uses_long_context(self) -> bool:
        return bool(self.long_context and self.max_positions == self.long_context.max_positions)

    @property
    def bidirectional(self) -> bool:
        return self.diffusion and self.causal_block == 1

    @property
    def position_encoding(self) -> PositionEncoding:
        if self.names.position_embedding:
            return "learned"
        return "alibi" if self.attention[0].slopes else "rope"

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def head_shape(self, index: int) -> tuple[int, int]:
        """The KV heads that a layer reads, and their size."""
        match self.attention[index].cache:
            case BorrowedKV(lender):
                return self.head_shape(lender)
            case LayerKV(kv_heads, head_dim):
                return kv_heads, head_dim
        return self.kv_heads, self.head_dim

    def borrows(self, index: int) -> bool:
        return isinstance(self.attention[index].cache, BorrowedKV)

    def recurrence_of(self, index: int) -> Recurrence | None:
        return self.recurrence if isinstance(self.attention[index].cache, RecurrentState) else None

    def experts_of(self, index: int) -> Experts | None:
        return self.experts if self.experts and index in self.experts.layers else None

    def mlp_size_of(self, index: int) -> int:
        """Of the MLP that every token goes through."""
        experts = self.experts_of(index)
        return (experts.shared_size if experts else self.mlp_size) << (index in self.doubled_mlps)

    def layer_parameters(self, index: int, *, active: bool = False) -> int:
        """Counts the matrices. With `active`, only the experts that one token goes through."""
        rows, inner = 3 * self.layer_embedding_size, self.mlp_size_of(index)
        if experts := self.experts_of(index):
            rows += experts.count + bool(self.names.experts and self.names.experts.shared_gate)
            inner += (experts.chosen if active else experts.count) * experts.size
        rows += inner * (3 if self.gated else 2)
        return rows * self.hidden_size + self._mixing_parameters(index)

    @property
    def tower_cost(self) -> float:
        if not self.vision:
            return 0.0
        text = sum(self.layer_parameters(index, active=True) for index in range(self.layers))
        return self.vision.tower_products / text

    def _mixing_parameters(self, index: int) -> int:
        if recurrence := self.recurrence_of(index):
            return recurrence.parameters(self.hidden_size)
        if self.latent:
            return self.latent.parameters(self.hidden_size, self.heads)
        kv_heads, head_dim = self.head_shape(index)
        stored = 0 if self.borrows(index) else 1 if index in self.keys_as_values else 2
        heads = self.heads * (2 + self.attention_gate) + stored * kv_heads
        return heads * head_dim * self.hidden_size

    @property
    def _table_parameters(self) -> int:
        width = self.hidden_size * (1 if self.tied_head else 2)
        return self.vocab_size * (width + self.layers * self.layer_embedding_size)

    @property
    def parameters(self) -> int:
        """Counts the matrices. Norms and biases add about a thousandth."""
        rows = self.max_positions if self.names.position_embedding else 0
        rows += self.hidden_size if self.names.head_dense else 0
        layers = sum(map(self.layer_parameters, range(self.layers)))
        return self._table_parameters + rows * self.hidden_size + layers

    @property
    def finer_rounding(self) -> int | None:
        """For all but the MLP's opening matrices, which are half a layer and suffer least."""
        return self.rounding and max(self.rounding, 5)

    @property
    def integer_bits(self) -> float | None:
        """About what each weight of the layers takes in memory, if they are integers."""
        if self.rounding:
            return _ROUNDED_BITS[self.rounding]
        return self.quantization.bits if self.quantization else None

    @property
    def weight_type(self) -> str | None:
        """For people to read. None for plain floating point."""
        return (
            f"int{self.rounding}"
            if self.rounding
            else self.quantization.name
            if self.quantization
            else None
        )

    def weight_bytes(self, float_bytes: int) -> int:
        """An estimate, given the size of a floating-point weight."""
        if not (bits := self.integer_bits):
            return self.parameters * float_bytes
        tables = self._table_parameters
        return int((self.parameters - tables) * bits + tables * self.table_bits(float_bytes)) // 8

    def table_bits(self, float_bytes: int) -> float:
        """For each weight of the embedding and the head."""
        stored = self.quantization and self.quantization.table_bits
        return _ROUNDED_BITS[8] if self.rounding else stored or 8 * float_bytes

    def for_context(self, tokens: int | None) -> "ModelSpec":
        """As a server with that longest context runs it."""
        long = self.long_context
        if not long or (tokens or 0) <= self.max_positions:
            return self
        return replace(self, max_positions=long.max_positions, attention=long.attention)

    @property
    def caches(self) -> list[LayerCache]:
        usual = self.kv_heads, self.head_dim
        return [layer.cache or LayerKV(*usual, layer.window) for layer in self.attention]

    @property
    def uniform_cache(self) -> bool:
        """One tensor holds every layer, as CUDA graphs and ranks need."""
        return not any(layer.cache for layer in self.attention)

    def kv_shape(self, dtype: str) -> KVShape:
        return stored_shape([*cache_groups(self.caches, dtype)])
