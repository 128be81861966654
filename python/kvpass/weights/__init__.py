"""Evaluates what the IR does to its parameters, and stores the results."""
