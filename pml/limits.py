"""Limits on one schema or prompt."""

MAX_CHARACTERS = 8 * 2**20
MAX_DEPTH = 64
MAX_TAGS = 20_000
MAX_NAME_LENGTH = 128
MAX_RESERVED_TOKENS = 2**20
"""The sum of a schema's parameter lengths."""
