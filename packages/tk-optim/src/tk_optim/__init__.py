"""PyTorch optimizers, schedules, clipping and weight averages from a config."""
