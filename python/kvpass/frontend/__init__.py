"""Turns a checkpoint into cache-less torch IR whose weights are named parameters."""
