"""Benchmarks of one engine's first token and decoding."""
