"""Waiting for other ranks: Ctrl-C works, and a long wait says who is late."""
