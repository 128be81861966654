"""Lowers what the passes leave, and compiles it with IREE."""
