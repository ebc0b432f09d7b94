"""The host and disk tiers."""
