"""From live objects to plain data and tensors, and back."""
