"""A restore: find a sound checkpoint, match it with the live state, and load it."""
