"""`affix bench diffusion`."""
