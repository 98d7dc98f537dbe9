"""Loading pretrained weights, which other programs may have written, into a model."""
