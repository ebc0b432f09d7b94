"""The decoding modes: which passes a request needs, and what it makes of them. No torch."""
