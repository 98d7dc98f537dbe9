"""Hearing of the optimizers in this process and their steps, also of those tk did not build."""

import functools
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tk_optim import _torch

known_optimizers: WeakSet[Optimizer] = WeakSet()  # All that were made or stepped since `listen`.
listeners: WeakSet[Any] = WeakSet()  # Each has a method `before_step`.
_newer: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # Parameters made since, by id.


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@functools.cache
def listen() -> bool:
    """Start listening, once. Return whether an optimizer had been made before that."""
    register_optimizer_step_pre_hook(_before_step)
    _torch.on_new_optimizer(known_optimizers.add)
    if is_late := _torch.has_had_instance(Optimizer):
        register_module_parameter_registration_hook(lambda _, __, p: _newer.update({id(p): p}))
    return is_late


def knows_optimizers_of(parameter: Tensor) -> bool:
    """Tell whether any optimizer that holds this parameter is sure to be a known one."""
    return not listen() or id(parameter) in _newer


@_torch.never_compiled
def _before_step(optimizer: Optimizer, *_: object) -> None:
    known_optimizers.add(optimizer)
    for listener in list(listeners):
        listener.before_step(optimizer)
