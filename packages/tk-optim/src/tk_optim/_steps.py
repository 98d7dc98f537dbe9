"""Hearing of every optimizer's steps, also of optimizers that tk did not build."""

import functools
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tk_optim import _torch

# All that `build_optimizer` has built, and all that have stepped since `listen`.
known_optimizers: WeakSet[Optimizer] = WeakSet()
listeners: WeakSet[Any] = WeakSet()  # Each has a method `before_step`.


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@functools.cache
def listen() -> None:
    register_optimizer_step_pre_hook(_before_step)


@_torch.never_compiled
def _before_step(optimizer: Optimizer, *_: object) -> None:
    known_optimizers.add(optimizer)
    for listener in list(listeners):
        listener.before_step(optimizer)
