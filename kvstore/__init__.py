"""KV storage: the page pool, its keys, and the host and disk tiers."""
