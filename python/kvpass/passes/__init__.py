"""Target-neutral rewrites of the IR."""
