"""The CPU target: the C kernels of lib/, linked into the module."""
