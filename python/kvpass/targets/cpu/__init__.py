"""The CPU target: C kernels where they apply, generated code elsewhere."""
