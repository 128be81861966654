"""Requests, the scheduler that runs them, and how their tokens are sampled and drafted."""
