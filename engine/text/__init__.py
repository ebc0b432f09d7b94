"""Text to layouts, and tokens back to text."""
