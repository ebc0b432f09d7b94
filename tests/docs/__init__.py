"""Holds the product to its manual. README.md says how examples must be written."""
