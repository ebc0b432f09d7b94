"""Tenants' schemas and declared spans, as an ingress sees them."""
