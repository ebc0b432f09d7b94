"""Moved to `rows`."""

from affix.cluster.catalog.rows import DeclaredText, Match

__all__ = ["DeclaredText", "Match"]
