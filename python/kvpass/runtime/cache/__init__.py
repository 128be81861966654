"""Pages, who holds them, the index of prefixes, and saved caches."""
