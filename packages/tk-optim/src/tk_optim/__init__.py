"""PyTorch optimizers, schedules, clipping and weight averages from a config."""

from tk_optim._batchnorm import freeze_batchnorm, unfreeze_batchnorm
from tk_optim._build.curves import schedule
from tk_optim._build.optimizer import build_optimizer
from tk_optim._build.scheduler import build_lr_scheduler
from tk_optim._clip.clip import clip_grads
from tk_optim._ema import EMA

__all__ = [
    "EMA",
    "build_lr_scheduler",
    "build_optimizer",
    "clip_grads",
    "freeze_batchnorm",
    "schedule",
    "unfreeze_batchnorm",
]
