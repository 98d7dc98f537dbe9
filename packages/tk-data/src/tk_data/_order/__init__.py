"""Which sample comes when, and on which rank. Everything here is a pure function."""
