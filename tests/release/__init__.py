"""Holds today's code to what each release offered and stored. `pin.py` adds a release."""
