"""Atomic, checksummed PyTorch checkpoints, written in the background."""
