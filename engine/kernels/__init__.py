"""Native CPU kernels, compiled on first use. Everything here has a fallback in torch."""
