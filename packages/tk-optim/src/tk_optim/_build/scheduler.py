"""Setting an optimizer's rates from a curve."""

import logging
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tk_optim._config import count
from tk_optim._build.curves import Curve, read_curve

logger = logging.getLogger("tk.optim")


def build_lr_scheduler(
    optimizer: Optimizer, config: Any, steps_per_epoch: int | None = None
) -> LRScheduler:
    """Return a scheduler for any optimizer. Call its `step()` once after each update.

    The first update's rate is set at once. `config` is a mapping or namespace:

    | `policy` | Its keys |
    |---|---|
    | `MultiStepLR` (default) | `milestones`, `gamma` (0.1) |
    | `CosineAnnealingWarm`, `Cosine`, `Linear` | `epochs`, `lr_min` (0) |
    | `WarmupStableDecay` | `epochs`, `decay_epochs`, `lr_min` (0) |
    | `Constant` | |

    Each takes `warmup_epochs` (0) and `warmup_lr` (0). Epochs may be fractions and need
    `steps_per_epoch`; `steps`, `warmup_steps`, `decay_steps` and `milestone_steps` do not.

    The state is the step alone, so a run resumed with more epochs follows the longer curve.
    Loading it sets the rate, whether the optimizer's state is loaded before or after.

    Examples:
        >>> optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
        >>> scheduler = build_lr_scheduler(optimizer, {"milestones": [1], "gamma": 0.5}, 2)
        >>> for step in range(3):
        ...     print(scheduler.get_last_lr())
        ...     optimizer.step()
        ...     scheduler.step()
        [1.0]
        [1.0]
        [0.5]
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected an optimizer, not {type(optimizer).__name__}.")
    return _Scheduler(optimizer, read_curve(config, steps_per_epoch))


class _Scheduler(LRScheduler):
    def __init__(self, optimizer: Optimizer, curve: Curve) -> None:
        self._curve = curve
        _peaks(optimizer)
        super().__init__(optimizer)
        # Weak, or a scheduler that the user has replaced would go on setting rates.
        follow = weakref.WeakMethod(self._follow_loaded_optimizer)
        # timm's Lookahead has no hooks, and hands its state to the optimizer inside.
        inner = getattr(optimizer, "_base_optimizer", optimizer)
        inner.register_load_state_dict_post_hook(
            lambda loaded: method(loaded) if (method := follow()) else None
        )

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        self._set_rates(self.optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "step" not in state_dict:
            raise ValueError(
                f"This is another kind of scheduler's state, with the keys {list(state_dict)}. "
                "Load {'step': n} instead, where n is the number of updates made."
            )
        self.last_epoch = count(state_dict["step"], "step")
        self._set_rates(self.optimizer)

    def _follow_loaded_optimizer(self, optimizer: Optimizer) -> None:
        if (peaks := _peaks(optimizer)) != self.base_lrs:
            logger.warning(
                "The optimizer's saved state replaces the base learning rates %s with %s. To "
                "change them in a resumed run, set each group's 'initial_lr' after loading.",
                self.base_lrs,
                peaks,
            )
        # The saved rate is stale if the curve has changed since.
        self._set_rates(optimizer)

    def _set_rates(self, optimizer: Optimizer) -> None:
        peaks = _peaks(optimizer)
        highest = max(peaks)
        rates = []
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            scale = group.get("layer_scale", 1.0)  # Already part of the peak.
            first, last = self._curve.first * scale, self._curve.last * scale
            if peak < highest:  # What is meant for the main rate must not speed up a slow group.
                first, last = min(first, peak), min(last, peak)
            # timm's own layer decay leaves `lr_scale` for the scheduler to apply.
            rate = self._curve.value(self.last_epoch, first, peak, last) * group.get("lr_scale", 1)
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)  # A compiled or captured step holds this very tensor.
            else:
                group["lr"] = rate
            rates.append(rate)
        self.base_lrs, self._last_lr = list(peaks), list(rates)


def _peaks(optimizer: Optimizer) -> list[float]:
    """Return each group's base rate, which is saved with the optimizer as torch's schedulers do."""
    for group in optimizer.param_groups:
        if "initial_lr" not in group:
            if group.get("lr") is None:
                raise ValueError(f"{type(optimizer).__name__} has no rate to schedule; set 'lr'.")
            group["initial_lr"] = float(group["lr"])
    return [float(group["initial_lr"]) for group in optimizer.param_groups]
