"""How a family says where its checkpoints keep each tensor."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertNames:
    router: str
    up: tuple[str, ...]
    down: str
    """An expert's index goes in the braces. Without any, one tensor stacks them all."""
    shared: str = "mlp"
    """What takes the place of `mlp` in the names of the shared MLP."""
    shared_gate: str | None = None
    bias: str = "expert_bias"
    """The router's, which steers its choice."""
    interleaved: bool = False
    """Where experts are stacked, each is [in, out], and its gate's and up's outputs alternate."""
    gains: str | None = None
    """A factor for each expert's weight."""
    norms: tuple[str, str, str, str] | None = None
    """Tensors, in the order of `ExpertNorms`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RecurrentNames:
    module: str
    """Holds the others, and conv1d, A_log, dt_bias, D, norm and out_proj."""
    project: tuple[str, ...]
    """Gives queries, keys, values and gates."""
    rates: tuple[str, ...]
    """Gives the strengths of writing, if the rule has them, and then the steps."""
    by_key_head: bool = False
    """Each of the two is one matrix, with all that belongs to a key head together."""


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
    sinks: str | None = None
    out: str
    recurrent: RecurrentNames | None = None
    attention_post_norm: str | None = None
    mlp_norm: str | None
    """None where the MLP reads the attention norm's result."""
    up: tuple[str, ...]
    """One matrix, which may be a fused gate and up, or those two."""
    down: str
    experts: ExpertNames | None = None
    mlp_post_norm: str | None = None
    layer_scale: str | None = None
    canvas_scale: str | None = None
    """These two are whole names, with braces for the layer's index."""
    final_norm: str
    head_dense: str | None = None
    head_norm: str | None = None
    head: str = "lm_head"
    transposed: bool = False
    """A layer's matrices are stored [in, out]."""
    grouped_qkv: bool = False
    """The fused matrix goes by KV head: its queries, its key, its value."""
    prefixes: tuple[tuple[str, str], ...] = ()
    """A name that starts with a pair's first may be stored with its second there."""
    unused: str | None = None
    """A pattern for tensors that are published, but play no part."""
