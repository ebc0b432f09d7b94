"""Each node's host and disk tiers, as an actor."""
