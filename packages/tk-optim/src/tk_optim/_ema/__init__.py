"""The exponential moving average of a model."""

# An EMA that release 0.1.0 pickled whole names this module.
from tk_optim._ema.average import EMA

__all__ = ["EMA"]
