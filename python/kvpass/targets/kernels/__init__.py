"""Hands projections and attention to kernels, whose arguments and layouts are the same on every target."""
