"""What every tier caches, and its keys: SHA-256 over all that decides a piece of KV."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum

DEFAULT_KV_TTL = 86400.0
ANY_SOURCE = "*"
"""Stands for sources that aren't known, or are too many to list. Any deletion matches it."""
_MOST_SOURCES = 256


class Retention(IntEnum):
    """Where and how long KV may stay. Of all who have brought its text, the highest counts."""

    MEMORY = 0
    """It expires, and never reaches the disk."""
    EXPIRING = 1
    UNKNOWN = 2
    """A span from a file that doesn't say. It stays until the registry has been asked."""
    DECLARED = 3


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """What every tier caches: a span's encoding, an exact prefix's page, or a state after one."""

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
    sources: frozenset[str] = field(default=frozenset(), compare=False)
    """The ids of the spans and stored responses upstream of it, whose deletion takes it too."""
    retention: Retention = field(default=Retention.EXPIRING, compare=False)
    used_at: float = field(default=0.0, compare=False)
    """When it was last used, as of leaving the device. 0 for just now."""
    cost: int | None = field(default=None, compare=False)
    """The tokens that would take as long to compute, if those aren't its `tokens`."""

    @property
    def is_span(self) -> bool:
        return bool(self.span_ids)

    @property
    def ids(self) -> frozenset[str]:
        """Those whose deletion removes it."""
        return self.sources.union(self.span_ids) if self.span_ids else self.sources

    @property
    def expires(self) -> bool:
        return self.retention <= Retention.EXPIRING


def deleted_with(ids: Iterable[str], tenant: str) -> Callable[[CacheEntry], bool]:
    """Tells the items that go when a tenant deletes these spans or responses."""
    deleted = {*ids, ANY_SOURCE}
    return lambda item: item.tenant == tenant and not deleted.isdisjoint(item.ids)


def expiry_interval(ttl: float) -> float:
    """The seconds between two searches for what has expired."""
    return min(60.0, ttl / 10)


def joined_sources(first: frozenset[str], *others: Iterable[str]) -> frozenset[str]:
    """`first` itself if the others add nothing, so that a chain's pages share one set."""
    if ANY_SOURCE in first or all(each is first or first.issuperset(each) for each in others):
        return first
    joined = first.union(*others)
    return joined if len(joined) <= _MOST_SOURCES else frozenset([ANY_SOURCE])


def span_length(copies: Iterable[CacheEntry]) -> int:
    """In tokens, of a span that may be held under several salts, lead-ins or encodings."""
    return max(copy.text_tokens or copy.tokens for copy in copies)


def span_lengths(items: Iterable[CacheEntry]) -> dict[str, int]:
    """In tokens, by id. A span may be held under several salts, lead-ins or encodings."""
    lengths: dict[str, int] = {}
    for item in items:
        for id in item.span_ids:
            lengths[id] = max(lengths.get(id, 0), item.text_tokens or item.tokens)
    return lengths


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


def state_key(page: bytes) -> bytes:
    return _digest(b"state", page)


def state_after(page: CacheEntry, tokens: int, rows: int) -> CacheEntry:
    """The recurrent layers' state at a page's end, which fills the slots of that many tokens.

    It and the `rows` before it save those rows only together, so it takes its room's share of that.
    """
    cost = max(1, rows * tokens // (rows + tokens))
    return replace(page, key=state_key(page.key), tokens=tokens, parent=page.key, cost=cost)


def _digest(*fields: bytes) -> bytes:
    # Lengths keep ("ab", "c") apart from ("a", "bc").
    return hashlib.sha256(b"".join(b"%d:%b" % (len(field), field) for field in fields)).digest()
