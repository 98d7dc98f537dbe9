"""A save: share the work among the ranks, take a snapshot, and write it."""
