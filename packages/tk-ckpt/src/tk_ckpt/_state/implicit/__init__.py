"""What is saved without being listed: attributes, unused gradients and the global generators."""
