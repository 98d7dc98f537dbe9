"""Seeds, derived streams and resumable generator state for PyTorch."""
