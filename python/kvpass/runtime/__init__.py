"""Runs artifacts. Needs neither torch nor the compiler."""
