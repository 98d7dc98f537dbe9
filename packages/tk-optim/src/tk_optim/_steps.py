"""Hearing of the optimizers in this process and their steps, also of those tk did not build."""

import functools
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tk_optim import _torch

known_optimizers: WeakSet[Optimizer] = WeakSet()  # All that were made or stepped since `listen`.
listeners: WeakSet[Any] = WeakSet()  # Each has a method `before_step`.


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@functools.cache
def listen() -> None:
    """Start listening, once."""
    register_optimizer_step_pre_hook(_before_step)
    _torch.on_new_optimizer(known_optimizers.add)


@_torch.never_compiled
def _before_step(optimizer: Optimizer, *_: object) -> None:
    known_optimizers.add(optimizer)
    for listener in list(listeners):
        listener.before_step(optimizer)
