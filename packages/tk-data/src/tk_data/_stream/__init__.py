"""The source for a `Stream`: its lanes, and what lets them resume."""
