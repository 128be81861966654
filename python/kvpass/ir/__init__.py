"""Our own operations, and tools for reading and building torch IR."""
