"""Decides which heads and how many cache bytes each device holds, from a config alone."""
