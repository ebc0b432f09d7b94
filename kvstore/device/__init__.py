"""The device tier: its pages, and what they hold."""
