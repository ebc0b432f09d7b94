"""Attention over a read map."""
