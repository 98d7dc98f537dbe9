"""The learning-rate scheduler."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tk_optim._build import curves
from tk_optim._build.timm_state import unwrap_optimizer
from tk_optim._config import count
from tk_optim._warn import warn_on_rank_0


def build_lr_scheduler(
    optimizer: Optimizer, config: Any, steps_per_epoch: int | None = None
) -> LRScheduler:
    """Return a learning-rate scheduler for any optimizer. Call its `step()` after each update.

    The first update's learning rate is set at once. `config` is a mapping or namespace:

    | `policy` | Its keys |
    |---|---|
    | `MultiStepLR` (default) | `milestones`, `gamma` (0.1) |
    | `CosineAnnealingWarm`, `Cosine`, `Linear` | `epochs`, `lr_min` (0) |
    | `WarmupStableDecay` | `epochs`, `decay_epochs`, `lr_min` (0) |
    | `Constant` | |

    Each takes `warmup_epochs` (0) and `warmup_lr` (0). Epochs may be fractions and need
    `steps_per_epoch`; `steps`, `warmup_steps`, `decay_steps` and `milestone_steps` do not.

    The state holds the position and no setting, so a run resumed with another config follows the
    new curve. If the run's length is in epochs and `steps_per_epoch` has changed, it keeps its
    place in epochs. The state may be loaded before or after the optimizer's.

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
    return _Scheduler(optimizer, config, curves.read_steps_per_epoch(steps_per_epoch))


class _Scheduler(LRScheduler):
    def __init__(self, optimizer: Optimizer, config: Any, steps_per_epoch: int | None) -> None:
        self._entries = entries = curves.read_entries(config)
        self._steps_per_epoch = self._first_steps_per_epoch = steps_per_epoch
        self._curve = curves.make_curve(entries, steps_per_epoch)
        _base_rates(optimizer)
        super().__init__(optimizer)
        inner = unwrap_optimizer(optimizer)
        inner.register_load_state_dict_post_hook(_weak_hook(self._follow_loaded_optimizer))
        inner.register_step_pre_hook(_weak_hook(self._follow_added_groups))

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        self._set_rates(self.optimizer)

    def get_last_lr(self) -> list[Any]:
        self._follow_added_groups(self.optimizer)
        return super().get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"step": self.last_epoch}
        if self._steps_per_epoch is not None:
            state["steps_per_epoch"] = self._steps_per_epoch
        if self._first_steps_per_epoch != self._steps_per_epoch:
            state["first_steps_per_epoch"] = self._first_steps_per_epoch
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "step" not in state_dict:
            raise ValueError(
                f"This is another kind of scheduler's state, with the keys {list(state_dict)}. "
                "To resume, build the scheduler that saved it. To switch schedulers, load "
                "{'step': n}, where n is the number of updates made, or use Checkpointer.fork."
            )
        step, now = count(state_dict["step"], "step"), self._steps_per_epoch
        saved = curves.read_steps_per_epoch(state_dict.get("steps_per_epoch", now))
        first = curves.read_steps_per_epoch(state_dict.get("first_steps_per_epoch", saved))
        if now and saved and curves.counts_epochs(self._entries):
            step = step * now // saved  # Rounded down, so as not to run past the curve's end.
        adjusted = now and first and curves.with_original_warmup(self._entries, first, now)
        self._curve = curves.make_curve(adjusted or self._entries, now)
        self.last_epoch, self._first_steps_per_epoch = step, first if adjusted else now
        self._set_rates(self.optimizer)

    def _follow_added_groups(self, optimizer: Optimizer) -> None:
        """Schedule a group from `add_param_group` from its first update on, as a resume would."""
        if len(optimizer.param_groups) != len(self.base_lrs):
            self._set_rates(optimizer)

    def _follow_loaded_optimizer(self, optimizer: Optimizer) -> None:
        loaded = _base_rates(optimizer)
        if loaded[: len(self.base_lrs)] != self.base_lrs[: len(loaded)]:
            warn_on_rank_0(
                "The optimizer's saved state replaces the base learning rates %s with %s. To "
                "train with others, set each group's 'initial_lr' after loading.",
                self.base_lrs,
                loaded,
            )
        # The saved learning rate is stale if the curve has changed since.
        self._set_rates(optimizer)

    def _set_rates(self, optimizer: Optimizer) -> None:
        peaks = _base_rates(optimizer)
        highest = max(peaks)
        self.base_lrs, self._last_lr = list(peaks), []
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            scale = group.get("layer_scale", 1.0)  # Already part of the peak.
            first, last = self._curve.first * scale, self._curve.last * scale
            if peak < highest:  # `warmup_lr` and `lr_min` must not lift a slow group.
                first, last = min(first, peak), min(last, peak)
            # timm's own layer decay leaves `lr_scale` for the scheduler to apply.
            rate = self._curve.value(self.last_epoch, first, peak, last) * group.get("lr_scale", 1)
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)  # A compiled or captured step holds this very tensor.
            else:
                group["lr"] = rate
            self._last_lr.append(rate)


def _weak_hook(method: Callable[[Optimizer], None]) -> Callable[..., None]:
    """Return a hook that stops acting once the user has discarded the scheduler."""
    reference = weakref.WeakMethod(method)

    def hook(optimizer: Optimizer, *_: object) -> None:
        if alive := reference():
            alive(optimizer)

    return hook


def _base_rates(optimizer: Optimizer) -> list[float]:
    """Return each group's base learning rate. As in torch, it is kept as `initial_lr`."""
    for group in optimizer.param_groups:
        if group.get("lr") is None:
            raise ValueError(f"{type(optimizer).__name__} has no 'lr' to schedule; set one.")
        if "initial_lr" not in group:
            group["initial_lr"] = float(group["lr"])
    return [float(group["initial_lr"]) for group in optimizer.param_groups]
