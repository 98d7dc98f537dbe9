"""What a fork does differently: it takes the source's progress, and keeps this script's options."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tk_ckpt import _torch
from tk_ckpt._base.tree import DICTS, SEQUENCES, children, label, listing, replaced
from tk_ckpt._state import fixes, optimizers
from tk_ckpt._state.targets import Target

# Set by torch's optimizers and schedulers, or by convention, whatever a constructor takes.
_OPTIONS = frozenset(
    {
        *("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "amsgrad"),
        *("maximize", "foreach", "fused", "capturable", "differentiable", "initial_lr", "max_lr"),
        *("min_lr", "base_momentum", "max_momentum", "swa_lr", "lr_scale", "layer_scale"),
        *("optimizer", "param_names", "decoupled_weight_decay"),
    }
)
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_PLATEAU_TRIGGERS = ("mode", "patience", "threshold", "threshold_mode", "cooldown")


def with_own_options(target: Target, saved: Any) -> Any:
    """Put the script's options into each optimizer's state dict that `saved` holds."""
    family = [one for one in optimizers.family(target.obj).values() if isinstance(one, Optimizer)]
    arguments = {name for one in family for name in optimizers.argument_names(one)}
    defaults = {name for one in family for name in getattr(one, "defaults", ())}

    def is_progress(key: Any, live: dict[str, Any]) -> bool:
        """Some optimizers count in their groups: Lookahead its steps, Prodigy its `d` and `k`."""
        if key == "params":
            return True
        # Lookahead's argument `k` is its option `lookahead_k`.
        if key in _OPTIONS or key in arguments or str(key).rpartition("_")[2] in arguments:
            return False
        return key not in live or key in defaults or str(key).endswith(("step", "steps"))

    def merged(saved: Any, live: Any) -> Any:
        if optimizers.is_standard(saved) and optimizers.is_standard(live):
            if len(saved["param_groups"]) != len(live["param_groups"]):
                return saved  # Its own loading reports that.
            pairs = zip(saved["param_groups"], live["param_groups"], strict=True)
            groups = [
                new | {k: v for k, v in old.items() if is_progress(k, new)} for old, new in pairs
            ]
            return replaced(saved, {"param_groups": groups})
        if type(saved) not in DICTS | SEQUENCES:
            return saved
        known = dict(children(live) or ())
        shared = ((key, item) for key, item in children(saved) or () if key in known)
        return replaced(saved, {key: merged(item, known[key]) for key, item in shared})

    if isinstance(target.obj, Optimizer) and "param_groups" not in _keys_in(saved):
        target.warnings.append(
            f"'{label(target.place)}' has a state dict of its own kind, so the fork takes all "
            "of it from the source. Set any option that should differ after fork()."
        )
    return merged(saved, target.current) if family else saved


def for_scheduler(target: Target, saved: Any, note: dict[str, Any]) -> Target:
    """Return the target that brings a scheduler to the source's position on this script's curve."""
    obj, name = target.obj, label(target.place)
    if isinstance(obj, ReduceLROnPlateau):
        return _Plateau(target, note)
    if isinstance(obj, LRScheduler):
        own_keys = _keys_in(target.current)
        # tk's scheduler saves only its position, and sets the rates when it loads that.
        if "step" in own_keys & _keys_in(saved) and own_keys.isdisjoint(("base_lrs", "last_epoch")):
            return target
        return _Replay(target, saved)
    keys = _keys_in(saved)
    if "base_values" in keys & _keys_in(target.current):
        target.warnings.append(
            f"'{name}' keeps this script's schedule, but timm's schedulers save no position. Call "
            "its step(epoch) or step_update(step) after fork(), or the first update has the rate "
            "of step 0."
        )
        target.can_fail = False  # So it is not loaded.
    elif _is_like_a_scheduler(obj, keys):
        target.warnings.append(
            f"'{name}' is a scheduler of an unknown kind, so its state is the source's, with "
            "any rates in it. Set its rates after fork(), or make it an LRScheduler."
        )
    return target


def _is_like_a_scheduler(obj: Any, saved_keys: set[Any]) -> bool:
    if not hasattr(obj, "step") or isinstance(obj, Optimizer) or "param_groups" in saved_keys:
        return False
    return len(optimizers.family(obj)) > 1 or not saved_keys.isdisjoint(("base_lrs", "_last_lr"))


def join_schedulers(targets: list[Target]) -> None:
    """Let schedulers that share an optimizer take their steps in turn, as they did in training."""
    forked = sorted((t for t in targets if isinstance(t, _Replay | _Plateau)), key=_name)
    parts = {id(part) for target in forked for part in _parts(target.obj)}
    by_optimizer: dict[int, dict[int, Any]] = {}
    for target in forked:
        if isinstance(target, _Replay):
            target.together = []
        if id(target.obj) not in parts:  # Or its SequentialLR steps it.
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
        there, here = _position(saved), _position(self.current)
        if there is None or here is None or there < here:
            why = "gives no count of steps" if there is None else f"is at step {there}"
            why = "cannot be compared with this scheduler's" if here is None else why
            raise ValueError(
                f"Cannot fork the scheduler '{_name(self)}': the saved one {why}. Pass a new "
                f"scheduler, which has not stepped. {fixes.without(self.place[0])} It then starts "
                "at its own step 0."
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

    def _reload(self, before: Any) -> None:
        self.obj.load_state_dict(before)


class _Plateau(Target):
    """ReduceLROnPlateau, whose past metrics are gone. The source's reductions are made again."""

    def __init__(self, target: Target, note: dict[str, Any]) -> None:
        super().__init__(target.place, target.obj)
        self._first_rates = note.get("first_rates")

    def load(self, saved: Any) -> None:
        scheduler, groups, name = self.obj, self.obj.optimizer.param_groups, _name(self)
        if not _keys_in(saved).issuperset(_PLATEAU_PROGRESS) or saved["mode"] != scheduler.mode:
            self.warnings.append(
                f"'{name}' starts afresh, at this script's rate: the source's scheduler was no "
                f"ReduceLROnPlateau with mode={scheduler.mode!r}."
            )
            return
        scheduler.load_state_dict(self.current | {key: saved[key] for key in _PLATEAU_PROGRESS})
        count = _reductions(self._first_rates, saved)
        for _ in range(count or 0):
            for group, least in zip(groups, scheduler.min_lrs, strict=True):
                _set_rate(
                    group, _reducer(scheduler.factor, least, scheduler.eps)(float(group["lr"]))
                )
        _torch.set_last_rates(scheduler, [float(group["lr"]) for group in groups])
        changed = [key for key in _PLATEAU_TRIGGERS if saved[key] != self.current[key]]
        at_floor = any(map(float.__le__, _rates(saved), map(float, saved["min_lrs"])))
        if at_floor and count and _rates(saved) != scheduler.get_last_lr():
            changed.append("floor for the rate")
        if count is None or changed:
            why = f"the source had another {listing(changed)}" if changed else "they are unknown"
            self.warnings.append(
                f"'{name}' cannot repeat the reductions that it would have made by now, as {why}. "
                f"The fork goes on at the rates {scheduler.get_last_lr()}, and the source had "
                f"{_rates(saved)}. To choose others, change the optimizer's lr."
            )

    def _reload(self, before: Any) -> None:
        self.obj.load_state_dict(before)


def _reducer(factor: float, least: float, eps: float) -> Callable[[float], float]:
    return lambda rate: new if rate - (new := max(rate * factor, least)) > eps else rate


def _reductions(first_rates: list[float] | None, saved: Any) -> int | None:
    """Count the reductions that lead from the source's first rates to its last, if any do."""
    if first_rates is None or len(first_rates) != len(saved["min_lrs"]):
        return None
    reducers = [_reducer(saved["factor"], least, saved["eps"]) for least in saved["min_lrs"]]
    rates = first_rates
    for count in range(saved["last_epoch"] + 1):
        if rates == _rates(saved):
            return count
        rates = [reduce(rate) for reduce, rate in zip(reducers, rates, strict=True)]
    return None


def _rates(saved: Any) -> list[float]:
    return [float(rate) for rate in _torch.last_rates(saved)]


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _position(state: Any) -> float | None:
    """Return how often a scheduler has stepped, given its state dict."""
    if not isinstance(state, dict):
        return None
    for key in ("last_epoch", "step"):
        if isinstance(state.get(key), int | float):
            return state[key]  # type: ignore[no-any-return]
    return next(map(_position, _torch.inner_schedulers(state)), None)


def _parts(scheduler: Any) -> list[Any]:
    return [one for part in _torch.inner_schedulers(scheduler) for one in (part, *_parts(part))]


def _keys_in(state: Any, depth: int = 2) -> set[Any]:
    """Return the keys of a dict and of the dicts in it."""
    if not isinstance(state, dict) or not depth:
        return set()
    return set(state).union(*(_keys_in(item, depth - 1) for item in state.values()))


def _name(target: Target) -> str:
    return label(target.place)
