"""Bringing a scheduler to the saved position on this script's curve."""

import warnings
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tk_ckpt import _torch
from tk_ckpt._base.tree import label, listing
from tk_ckpt._restore import fixes
from tk_ckpt._restore.targets import Target
from tk_ckpt._state.kinds import optimizers
from tk_ckpt._state.kinds.options import position

_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_PLATEAU_TRIGGERS = ("patience", "threshold", "threshold_mode", "cooldown")


def for_scheduler(target: Target, saved: Any, note: dict[str, Any]) -> Target:
    """Return the target that brings a scheduler to the source's position on this script's curve."""
    obj, name = target.obj, label(target.place)
    if isinstance(obj, ReduceLROnPlateau):
        return _Plateau(target, saved, note)
    if isinstance(obj, LRScheduler):
        own_keys = keys_in(target.current)
        # tk's scheduler saves only its position, and sets the rates when it loads that.
        if "step" in own_keys & keys_in(saved) and own_keys.isdisjoint(("base_lrs", "last_epoch")):
            return target
        return _Replay(target, saved)
    keys = keys_in(saved)
    is_timms = "base_values" in keys & keys_in(target.current)
    has_rates = len(optimizers.family(obj)) > 1 or not keys.isdisjoint(("base_lrs", "_last_lr"))
    is_optimizer = isinstance(obj, Optimizer) or "param_groups" in keys
    if is_timms:
        target.can_fail = False  # So it is not loaded.
        target.warnings.append(
            f"'{name}' keeps this script's schedule, but timm's schedulers save no position. Call "
            "its step(epoch) or step_update(step) after fork(), or the first update has the rate "
            "of step 0."
        )
    elif hasattr(obj, "step") and has_rates and not is_optimizer:
        target.warnings.append(
            f"'{name}' is a scheduler of an unknown kind, so its state is the source's, with "
            "any rates in it. Set its rates after fork(), or make it an LRScheduler."
        )
    return target


def join(targets: list[Target]) -> None:
    """Let schedulers that share an optimizer take their steps in turn, as they did in training."""
    forked = sorted((t for t in targets if isinstance(t, _Replay | _Plateau)), key=_name)
    parts = {id(part) for target in forked for part in _parts(target.obj)}
    by_optimizer: dict[int, dict[int, Any]] = {}
    for target in forked:
        if isinstance(target, _Replay):
            target.together = []
        if id(target.obj) not in parts:  # A part is stepped by its SequentialLR.
            by_optimizer.setdefault(id(target.obj.optimizer), {}).setdefault(id(target.obj), target)
    for group in by_optimizer.values():
        first, *others = sharing = list(group.values())
        if replays := [target for target in sharing if isinstance(target, _Replay)]:
            replays[0].together = replays
        if others:
            first.warnings.append(
                f"{listing(repr(_name(t)) for t in sharing)} drive one optimizer, and the fork "
                "cannot know in which order they stepped, so its rate may be off. Join them in a "
                "ChainedScheduler or SequentialLR, or set the rate after fork()."
            )


class _Replay(Target):
    """A scheduler that is stepped from its start.

    Most of torch's compute each rate from the last one, so no shortcut gives the same bits.
    """

    def __init__(self, target: Target, saved: Any) -> None:
        super().__init__(target.place, target.obj)
        self.together = [self]
        there, here = position(saved), position(self.current)
        if there is None or here is None or there < here:
            why = "gives no count of steps" if there is None else f"is at step {there}"
            raise ValueError(
                f"Cannot fork the scheduler '{_name(self)}': the saved one {why}. Pass a new "
                f"scheduler, which has not stepped. {fixes.without(self.place[0])}"
            )
        self.steps = int(there) - int(here)
        if there % 1 or saved.get("T_cur", 0) % 1:
            self.warnings.append(
                f"'{_name(self)}' was saved in mid-epoch, but the fork steps it by whole epochs. "
                "Call its step(epoch) with the fractional epoch after fork()."
            )

    def load(self, saved: Any) -> None:
        most = max((target.steps for target in self.together), default=0)
        with warnings.catch_warnings():
            # torch warns of a scheduler that steps before its optimizer has.
            warnings.filterwarnings("ignore", "Detected call of|Seems like|The epoch parameter")
            for turn in range(most):
                for target in self.together:
                    if (turn + 1) * target.steps // most > turn * target.steps // most:
                        target.obj.step()


class _Plateau(Target):
    """ReduceLROnPlateau, whose past metrics are gone. The saved reductions are made again."""

    def __init__(self, target: Target, saved: Any, note: dict[str, Any]) -> None:
        super().__init__(target.place, target.obj)
        name, mode, self._count = _name(self), self.obj.mode, 0
        if not keys_in(saved).issuperset(_PLATEAU_PROGRESS) or saved["mode"] != mode:
            self.can_fail = False  # So it is not loaded.
            self.warnings.append(
                f"'{name}' starts afresh, at this script's rate: the source's scheduler was no "
                f"ReduceLROnPlateau with mode={mode!r}."
            )
        elif (count := _reductions(note.get("first_rates"), saved)) is None:
            self._tell("they are unknown", saved)
        else:
            self._count = count

    def load(self, saved: Any) -> None:
        scheduler, groups = self.obj, self.obj.optimizer.param_groups
        rates = [float(group["lr"]) for group in groups]
        for _ in range(self._count):
            rates = _reduced(rates, self.current)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
        progress = {key: saved[key] for key in _PLATEAU_PROGRESS}
        scheduler.load_state_dict(self.current | progress | {"_last_lr": rates})
        changed = [key for key in _PLATEAU_TRIGGERS if saved[key] != self.current[key]]
        at_floor = any(map(float.__le__, _rates(saved), map(float, saved["min_lrs"])))
        if at_floor and self._count and _rates(saved) != rates:
            changed.append("floor for the rate")
        if changed:
            self._tell(f"the source had another {listing(changed)}", saved)

    def _tell(self, why: str, saved: Any) -> None:
        self.warnings.append(
            f"'{_name(self)}' cannot repeat the reductions that it would have made by now, as "
            f"{why}. The source had the rates {_rates(saved)}. Choose this run's with lr."
        )


def _reduced(rates: list[float], options: dict[str, Any]) -> list[float]:
    """Return the rates after one reduction by a ReduceLROnPlateau with this state dict."""
    pairs = zip(rates, options["min_lrs"], strict=True)
    pairs_after = ((rate, max(rate * options["factor"], least)) for rate, least in pairs)
    return [new if rate - new > options["eps"] else rate for rate, new in pairs_after]


def _reductions(first_rates: list[float] | None, saved: Any) -> int | None:
    """Count the reductions that lead from the source's first rates to its last, if any do."""
    if first_rates is None or len(first_rates) != len(saved["min_lrs"]):
        return None
    rates = first_rates
    for count in range(saved["last_epoch"] + 1):
        if rates == _rates(saved):
            return count
        rates = _reduced(rates, saved)
    return None


def _rates(saved: Any) -> list[float]:
    return [float(rate) for rate in saved["_last_lr"]]


def _parts(scheduler: Any) -> list[Any]:
    return [one for part in _torch.inner_schedulers(scheduler) for one in (part, *_parts(part))]


def keys_in(state: Any, depth: int = 2) -> set[Any]:
    """Return the keys of a dict and of the dicts in it."""
    if not isinstance(state, dict) or not depth:
        return set()
    return set(state).union(*(keys_in(item, depth - 1) for item in state.values()))


def _name(target: Target) -> str:
    return label(target.place)
