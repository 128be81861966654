"""The CUDA target, which links the PTX of lib/cuda."""
