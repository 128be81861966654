"""Kernels that are written as Python and built as MLIR loops, for any target."""
