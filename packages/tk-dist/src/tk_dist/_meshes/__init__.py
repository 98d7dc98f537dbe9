"""Models that are split over ranks: who holds what, and whether `group=` fits that."""
