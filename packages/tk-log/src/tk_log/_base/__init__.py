"""Files, ranks, values and waits, which the rest of the package builds on."""
