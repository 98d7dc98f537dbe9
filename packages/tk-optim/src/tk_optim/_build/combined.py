"""Several optimizers, such as Muon and AdamW, as one."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from tk_optim import _torch
from tk_optim._build.timm_state import unwrap_optimizer


class CombinedOptimizer(Optimizer):
    """Updates each parameter group with the optimizer that its key "optimizer" names.

    `param_groups` and `state` are laid out as in any torch optimizer, and the inner optimizers
    work on these same objects. So schedulers, gradient scalers and checkpoints see one optimizer.

    Args:
        groups: All parameter groups, which already have their optimizers' options.
        parts: The inner optimizers by name. The first takes added groups that name none.
    """

    def __init__(self, groups: list[dict[str, Any]], parts: dict[str, Optimizer]) -> None:
        self._parts: dict[str, Optimizer] = {}
        super().__init__(groups, {})
        self._parts = parts
        first, *others = (part.defaults for part in parts.values())
        self.defaults = {key: first[key] for key in first if all(key in other for other in others)}
        for defaults in () if "betas" in self.defaults else (first, *others):
            # OneCycleLR and CyclicLR cycle the one momentum option that `defaults` has.
            if "momentum" in defaults or "betas" in defaults:
                momentum = defaults.get("momentum", defaults.get("betas", [0])[0])
                self.defaults.setdefault("momentum", momentum)
        self._collect_state()

    @property
    def is_second_order(self) -> bool:
        """Whether `backward` needs `create_graph=True`, as timm's optimizers report it."""
        return any(map(_is_second_order, self._parts.values()))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not self._parts:  # torch's constructor is adding the first groups.
            super().add_param_group(param_group)
            return
        name = str(param_group.get("optimizer", next(iter(self._parts))))
        if not (known := [each for each in self._parts if each.lower() == name.lower()]):
            raise ValueError(f"The new group's optimizer {name!r} is none of {list(self._parts)}.")
        name = param_group["optimizer"] = known[0]
        # Given all groups, the inner optimizer refuses a parameter that any of them has.
        _hand_over(self._parts[name], self.param_groups, self.state)
        unwrap_optimizer(self._parts[name]).add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # One that differentiates the gradients goes first, before any weight has changed.
        for name in sorted(self._parts, key=lambda name: not _is_second_order(self._parts[name])):
            part = self._parts[name]
            _hand_over(part, _named(self.param_groups, name), self.state)
            if "momentum" not in part.defaults:
                for group in part.param_groups:
                    if "max_momentum" in group and "momentum" in group and "betas" in group:
                        # A cyclic scheduler sets "momentum", but this optimizer reads "betas".
                        group["betas"] = (group["momentum"], *group["betas"][1:])
            _torch.step_without_global_hooks(part)
        return loss

    def state_dict(self) -> dict[str, Any]:
        for hook in _torch.hooks(self, "state_dict_pre"):
            hook(self)
        saved: dict[str, Any] = {"state": {}}
        for name, part in self._parts.items():
            # Given all groups, each numbers the parameters as the whole does.
            _hand_over(part, self.param_groups, self.state)
            own = part.state_dict()
            saved["param_groups"] = own["param_groups"]
            saved["state"] |= _share(own, name)["state"]
            if extra := {key: own[key] for key in own if key not in ("state", "param_groups")}:
                saved.setdefault("optimizers", {})[name] = extra  # Such as a generator's state.
        saved["state"] = dict(sorted(saved["state"].items()))
        for hook in _torch.hooks(self, "state_dict_post"):
            saved = hook(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = dict(state_dict)
        for hook in _torch.hooks(self, "load_state_dict_pre"):
            saved = hook(self, saved) or saved
        ours, theirs = _layout(self.param_groups), _layout(saved["param_groups"])
        if ours != theirs:
            raise ValueError(
                f"The saved optimizer's groups, as (optimizer, parameters), are {theirs}, but this "
                f"one's are {ours}. Build it with the same 'groups', and add the same groups."
            )
        loaded = {}
        for name, part in self._parts.items():
            _hand_over(part, _named(self.param_groups, name), defaultdict(dict))
            part.load_state_dict(_share(saved, name) | saved.get("optimizers", {}).get(name, {}))
            loaded[name] = iter(part.param_groups)
        self.param_groups = [next(loaded[name]) for name, _ in ours]
        self._collect_state()
        for hook in _torch.hooks(self, "load_state_dict_post"):
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_parts": self._parts}

    def _collect_state(self) -> None:
        states = (unwrap_optimizer(part).state for part in self._parts.values())
        self.state = defaultdict(dict, (item for state in states for item in state.items()))


def _hand_over(part: Optimizer, groups: list[dict[str, Any]], state: Any) -> None:
    """Give an inner optimizer its groups. Each use does, as callers may have replaced them."""
    for optimizer in part, unwrap_optimizer(part):
        optimizer.param_groups, optimizer.state = groups, state


def _named(groups: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    return [group for group in groups if group["optimizer"] == name]


def _share(saved: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the part of a state dict that belongs to one inner optimizer."""
    groups = _named(saved["param_groups"], name)
    keys = (key for group in groups for key in group["params"] if key in saved["state"])
    return {"state": {key: saved["state"][key] for key in keys}, "param_groups": groups}


def _is_second_order(optimizer: Optimizer) -> bool:
    return getattr(unwrap_optimizer(optimizer), "is_second_order", False)


def _layout(groups: list[dict[str, Any]]) -> list[tuple[Any, int]]:
    return [(group.get("optimizer"), len(group["params"])) for group in groups]
