"""Finds text that recurs across requests, for `--discover`."""
