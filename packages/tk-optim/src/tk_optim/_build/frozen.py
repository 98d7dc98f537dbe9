"""Noticing parameters that were frozen when the optimizer was built, and are unfrozen later."""

import gc
import weakref

import torch
from torch import nn
from torch.optim import Optimizer

from tk_optim._warn import warn_on_rank_0


def watch_frozen(optimizer: Optimizer, model: nn.Module) -> None:
    """Warn at the first step at which such a parameter has a gradient but no optimizer."""
    frozen = {name: weakref.ref(p) for name, p in model.named_parameters() if not p.requires_grad}

    def check(*_: object) -> None:
        if torch.compiler.is_compiling():
            return
        thawed = {
            name: id(parameter)
            for name, reference in frozen.items()
            if (parameter := reference()) is not None
            and parameter.requires_grad
            and parameter.grad is not None
        }
        if not thawed:
            return
        for name in thawed:
            del frozen[name]
        owned = _optimized()
        if idle := [name for name, key in thawed.items() if key not in owned]:
            frozen.clear()
            warn_on_rank_0(
                "%r%s was frozen when build_optimizer was called, so no optimizer has it and it "
                "does not learn, though it now has gradients. Build the optimizer before you "
                "freeze anything, and then set requires_grad from the step or the epoch.",
                idle[0],
                f" (and {len(idle) - 1} more)" if len(idle) > 1 else "",
            )

    if frozen:
        optimizer.register_step_pre_hook(check)


def _optimized() -> set[int]:
    """Return the ids of every optimizer's parameters: the script may have built a second one."""
    # By type, since `isinstance` would wake up lazy modules and proxies.
    optimizers = (one for one in gc.get_objects() if issubclass(type(one), Optimizer))
    groups = (group for one in optimizers for group in getattr(one, "param_groups", ()))
    return {id(parameter) for group in groups for parameter in group["params"]}
