"""What every tier caches, its shape, and its keys: SHA-256 over all that decides a piece of KV."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

_DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True, slots=True)
class KVShape:
    """KV for n tokens is a tensor [layers, 2, kv_heads, n, head_dim], keys before values."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str

    @property
    def row_bytes(self) -> int:
        """Of one head's key or value."""
        if self.dtype == "int8":
            return int8_row_bytes(self.head_dim)
        return self.head_dim * _DTYPE_BYTES[self.dtype]

    @property
    def bytes_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.row_bytes


def int8_row_bytes(head_dim: int) -> int:
    """In int8 the last axis is longer than `head_dim`: the codes' scales follow them."""
    return head_dim + 4 * -(-head_dim // 32) + 4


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
    text_tokens: int | None = field(default=None, compare=False)
    """A span's `tokens` without the head and the end tokens."""

    @property
    def is_span(self) -> bool:
        return bool(self.span_ids)


def span_length(copies: Iterable[Item]) -> int:
    """In tokens, of a span that may be held under several salts, lead-ins or encodings."""
    return max(copy.text_tokens or copy.tokens for copy in copies)


def scope_key(identity: str, tenant: str, salt: str) -> bytes:
    """The root of every key that one model, tenant and salt may share."""
    names = (name.encode(errors="surrogatepass") for name in (identity, tenant, salt))
    return _digest(b"scope", *names)


def encoding_key(scope: bytes, tokens_digest: bytes, offset: int = 0) -> bytes:
    """`offset` is where the tokens were encoded, for models with learned positions."""
    return _digest(b"encoding", scope, tokens_digest, b"%d" % offset)


def page_key(parent: bytes, tokens: bytes, positions: bytes, spans_before: bytes) -> bytes:
    """A page of private tokens. Its KV depends on all before it, shared spans included."""
    return _digest(b"page", parent, tokens, positions, spans_before)


def _digest(*fields: bytes) -> bytes:
    # Lengths keep ("ab", "c") apart from ("a", "bc").
    return hashlib.sha256(b"".join(b"%d:%b" % (len(field), field) for field in fields)).digest()
