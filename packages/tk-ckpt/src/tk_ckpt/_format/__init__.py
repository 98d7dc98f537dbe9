"""The checkpoint format: the manifest, its values and its checksums."""
