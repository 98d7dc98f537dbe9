"""What a run folder holds, and how it is read. See "Run folders" in docs/formats.md."""
