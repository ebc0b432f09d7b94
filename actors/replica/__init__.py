"""A decoder replica: one engine, served to ingresses."""
