"""Hands projections and attention to kernels, which take the same arguments on every target."""
