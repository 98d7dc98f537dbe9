"""What a run folder holds, and how it is read. See docs/run-folder.md."""
