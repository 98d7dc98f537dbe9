"""Loading foreign weights into a model."""

from tk_ckpt._weights.load import load_weights
from tk_ckpt._weights.report import LoadReport

__all__ = ["LoadReport", "load_weights"]
