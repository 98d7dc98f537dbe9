"""The schedules' policies, as functions of the step."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tk_optim._config import as_list, check_keys, count, non_negative, number, read_config

_COMMON_KEYS = ("policy", "epochs", "steps", "warmup_epochs", "warmup_steps", "warmup_lr")
_POLICY_KEYS = {
    "MultiStepLR": ("milestones", "milestone_steps", "gamma"),
    "CosineAnnealingWarm": ("lr_min",),
    "Cosine": ("lr_min",),
    "Linear": ("lr_min",),
    "WarmupStableDecay": ("lr_min", "decay_epochs", "decay_steps"),
    "Constant": (),
}


@dataclass(frozen=True)
class Curve:
    """A linear warmup from `first` to a peak, then drops at milestones or one decay to `last`."""

    first: float
    last: float
    warmup: int
    milestones: tuple[tuple[int, float], ...] = ()  # Steps and factors.
    decay: range | None = None
    cosine: bool = False

    def value(self, step: int, first: float, peak: float, last: float) -> float:
        if step < 0:
            raise ValueError(f"Steps count from 0, so there is no step {step}.")
        # The order of operations is timm's and torch's, so that the bits are theirs too.
        if step < self.warmup:
            return first + step * ((peak - first) / self.warmup)
        if self.decay is None or step < self.decay.start:
            factors = (factor for milestone, factor in self.milestones if milestone <= step)
            return math.prod(factors, start=peak)
        if step >= self.decay.stop:
            return last
        done, length = step - self.decay.start, len(self.decay)
        if self.cosine:
            return last + 0.5 * (peak - last) * (1 + math.cos(math.pi * done / length))
        return peak + (last - peak) * done / length


def read_entries(config: Any) -> dict[str, Any]:
    """Return a schedule's config as a dict of known keys, which always has the policy."""
    entries = read_config(config, "The schedule's config")
    name = str(entries.get("policy", "MultiStepLR")).strip()
    if not (policy := {known.lower(): known for known in _POLICY_KEYS}.get(name.lower())):
        raise ValueError(f"Unknown policy {name!r}. The policies are {list(_POLICY_KEYS)}.")
    check_keys(entries, _COMMON_KEYS + _POLICY_KEYS[policy], f"the config of {policy}")
    for key in entries.keys() & {"milestones", "milestone_steps"}:
        entries[key] = as_list(entries[key])  # A copy, since a resume reads it again.
    return entries | {"policy": policy}


def read_steps_per_epoch(value: Any) -> int | None:
    if (steps := None if value is None else count(value, "steps_per_epoch")) == 0:
        raise ValueError("steps_per_epoch is 0. Is the dataset smaller than one batch?")
    return steps


def counts_epochs(entries: dict[str, Any]) -> bool:
    """Return whether the policy's main length is given in epochs, rather than in steps."""
    main = {"MultiStepLR": "milestones", "Constant": "warmup_epochs"}
    return main.get(entries["policy"], "epochs") in entries


def with_original_warmup(entries: dict[str, Any], first: int, now: int) -> dict[str, Any] | None:
    """Keep the warmup's end in place, after `steps_per_epoch` went from `first` to `now`.

    The learning rate would otherwise jump, perhaps back into the warmup. Return None if the warmup
    has the unit of the main length, and so moves with it.
    """
    keys = entries.keys() & {"warmup_epochs", "warmup_steps"}
    if keys == {"warmup_steps"} and counts_epochs(entries):
        steps = count(entries["warmup_steps"], "warmup_steps") * now // first
    elif keys == {"warmup_epochs"} and not counts_epochs(entries):
        steps = round(non_negative(entries["warmup_epochs"], "warmup_epochs") * first)
    else:
        return None
    return {key: entries[key] for key in entries if key not in keys} | {"warmup_steps": steps}


def make_curve(entries: dict[str, Any], steps_per_epoch: int | None) -> Curve:
    policy = entries["policy"]

    def read_steps(key: str, steps_key: str) -> list[int]:
        """Read a length that may be given in epochs, in steps or, if they agree, in both."""
        split = as_list if key == "milestones" else lambda value: [value]
        given = []
        if key in entries:
            epochs = sorted(non_negative(item, key) for item in split(entries[key]))
            if any(epochs) and steps_per_epoch is None:
                raise ValueError(f"{key} counts epochs: pass steps_per_epoch, or use {steps_key}.")
            given.append([round(length * (steps_per_epoch or 0)) for length in epochs])
        if steps_key in entries:
            given.append(sorted(count(item, steps_key) for item in split(entries[steps_key])))
        if not given and key != "warmup_epochs":
            raise ValueError(f"The policy {policy} needs {key!r}, or else {steps_key!r}.")
        if given and given[0] != given[-1]:
            raise ValueError(
                f"{key}={entries[key]!r} and {steps_key}={entries[steps_key]!r} disagree at "
                f"steps_per_epoch={steps_per_epoch}; give only one of them."
            )
        return given[0] if given else [0]

    first = non_negative(entries.get("warmup_lr", 0), "warmup_lr")
    last = non_negative(entries.get("lr_min", 0), "lr_min")
    [warmup] = read_steps("warmup_epochs", "warmup_steps")
    if policy == "Constant":
        return Curve(first, last, warmup)
    if policy == "MultiStepLR":
        gamma = non_negative(entries.get("gamma", 0.1), "gamma")
        drops = Counter(read_steps("milestones", "milestone_steps"))
        return Curve(first, last, warmup, tuple((step, gamma**n) for step, n in drops.items()))

    [length] = read_steps("epochs", "steps")
    start = warmup
    if policy == "WarmupStableDecay":
        start = length - read_steps("decay_epochs", "decay_steps")[0]
    if not (length and warmup <= start <= length):
        raise ValueError(
            f"A warmup of {warmup} steps and a decay of {max(length - start, 0)} do not fit in a "
            f"run of {length}, which needs at least one step. Raise 'epochs' or 'steps'."
        )
    start = 0 if policy == "CosineAnnealingWarm" else start
    return Curve(first, last, warmup, decay=range(start, length), cosine="Cosine" in policy)


def schedule(
    config: Any, start: float, steps_per_epoch: int | None = None
) -> Callable[[int], float]:
    """Return a policy of `build_lr_scheduler` as a function of the step, counted from 0.

    It suits weight decay, momentum or an EMA's decay, and has no state to save. `start` takes
    the place of the learning rate. `lr_min` is the final value, and may lie above `start`.
    If the batch size may change, call it with the scheduler's `last_epoch`, not your own step.

    Examples:
        >>> momentum = schedule({"policy": "Linear", "steps": 4, "lr_min": 1.0}, start=0.5)
        >>> [momentum(step) for step in range(6)]
        [0.5, 0.625, 0.75, 0.875, 1.0, 1.0]
    """
    curve = make_curve(read_entries(config), read_steps_per_epoch(steps_per_epoch))
    # Not a closure, so that it can be pickled for another process.
    return partial(curve.value, first=curve.first, peak=number(start, "start"), last=curve.last)
