"""The Checkpointer, which decides when to save and to stop."""
