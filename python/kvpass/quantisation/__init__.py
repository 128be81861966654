"""Quantised weights: reading and fitting them, their one form, and its packing. Needs no MLIR."""
