"""Reading checkpoints, with every byte checked."""
