"""KV storage: the page pool, its keys, and the host and disk tiers."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from affix.kvstore.tiers.store import LocalStore

__all__ = ["LocalStore"]


def __getattr__(name: str) -> object:
    # Routers import this package's plain types without paying for Arrow.
    if name == "LocalStore":
        from affix.kvstore.tiers.store import LocalStore

        return LocalStore
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
