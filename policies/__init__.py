"""Eviction and routing policies."""
