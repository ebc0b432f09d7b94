"""Weight formats. Each loads, fuses and multiplies its own matrices."""
