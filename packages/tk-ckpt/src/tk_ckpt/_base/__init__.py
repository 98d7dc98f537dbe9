"""Helpers for tensors, nested containers and threads, which know nothing of checkpoints."""
