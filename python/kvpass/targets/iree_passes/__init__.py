"""Passes on IREE's own IR, which run between the phases of `iree-compile`. CUDA's are in `targets/cuda`."""
