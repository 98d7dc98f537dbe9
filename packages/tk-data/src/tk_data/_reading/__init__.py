"""Reading samples with seeded random generators, and collating them."""
