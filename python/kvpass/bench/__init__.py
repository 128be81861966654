"""Checks and times a loaded artifact, with neither torch nor the compiler."""
