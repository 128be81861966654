"""The GPU targets: the kernels as workgroups in MLIR, which IREE compiles for Vulkan, CUDA, HIP and Metal."""
