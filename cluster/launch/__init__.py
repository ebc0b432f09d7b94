"""Starts and stops what `affix serve` runs."""
