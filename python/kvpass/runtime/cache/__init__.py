"""The paged cache: pages and their reference counts, prefix caching, and saved caches."""
