"""Gradient accumulation that gives the same bits on any number of ranks."""
