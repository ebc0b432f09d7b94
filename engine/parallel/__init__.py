"""Tensor parallelism: one executor on several ranks, of which the first is the engine's own."""
