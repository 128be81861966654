"""Checks and times a loaded artifact, with only IREE's runtime and NumPy."""
