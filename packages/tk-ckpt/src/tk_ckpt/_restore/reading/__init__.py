"""Getting the saved tensors that this rank needs, onto their devices."""
