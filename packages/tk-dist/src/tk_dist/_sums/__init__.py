"""Sums over ranks in a fixed order, so that a restart gives the same bits."""
