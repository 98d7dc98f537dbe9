"""Checkpoints in an S3 bucket. docs/formats.md has the layout and the protocol."""
