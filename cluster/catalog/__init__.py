"""Tenants' schemas, spans and collections, as an ingress sees them."""
