"""Holds today's code to what each release stored. `pin.py` adds a release."""
