"""Fits a calibration: what brings reuse closer to full attention on some texts."""
