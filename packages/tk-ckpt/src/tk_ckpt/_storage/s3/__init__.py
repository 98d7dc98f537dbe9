"""Checkpoints in an S3 bucket. docs/checkpoint-format.md has the layout and the protocol."""
