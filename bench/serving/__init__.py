"""Benchmarks of a whole server and of its policies."""
