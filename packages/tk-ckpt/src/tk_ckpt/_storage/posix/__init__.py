"""Checkpoints in a folder of a local or network file system."""
