"""A PyTorch data loader that resumes at the exact batch."""
