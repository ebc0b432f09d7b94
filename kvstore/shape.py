"""The shape of a model's KV, and the name tag of a piece of it."""

from dataclasses import dataclass

_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True, slots=True)
class KVShape:
    """KV for n tokens is a tensor [layers, 2, kv_heads, n, head_dim], keys before values."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str

    @property
    def bytes_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * _DTYPE_BYTES[self.dtype]


@dataclass(frozen=True, slots=True)
class Item:
    """What every tier caches: a span's whole encoding, or one page of an exact prefix."""

    key: bytes
    tokens: int
    span_ids: tuple[str, ...] = ()
    """The public ids of the spans that read this encoding. Empty for a prefix page."""
    parent: bytes | None = None
    """The prefix page before this one."""
    union: str | None = None
    tenant: str = ""

    @property
    def is_span(self) -> bool:
        return bool(self.span_ids)
