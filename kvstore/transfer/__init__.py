"""Moves KV between the device and the tiers below it."""
