"""PML schemas and prompts, as encodings and layouts for one model."""
