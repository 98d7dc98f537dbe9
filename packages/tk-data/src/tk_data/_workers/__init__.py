"""Worker processes, and the shared memory in which they return batches."""
