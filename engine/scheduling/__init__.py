"""Decides what each step computes, and which pages it uses. No torch."""
