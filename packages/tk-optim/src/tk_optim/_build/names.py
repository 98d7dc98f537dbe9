"""Finding the optimizer that a name stands for, among torch's and then timm's."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch.optim import Optimizer

from tk_optim._config import suggest
from tk_optim._warn import warn_on_rank_0


@dataclass
class Recipe:
    """How to build one optimizer."""

    name: str  # In the library's own spelling.
    kind: type[Optimizer]
    presets: dict[str, Any] = field(default_factory=dict)
    wrapper: Callable[[Optimizer], Optimizer] | None = None

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The options that the optimizer takes, with their defaults."""
        _, *options = inspect.signature(self.kind).parameters.values()
        return {
            option.name: option.default
            for option in options
            if option.kind not in (option.VAR_POSITIONAL, option.VAR_KEYWORD)
        }

    @property
    def takes_only_matrices(self) -> bool:
        return self.kind is getattr(torch.optim, "Muon", None)


def find_recipe(name: object, *, for_group: bool = False) -> Recipe:
    name = str(name).strip()
    for spelling, kind in _torch_optimizers().items():
        if spelling.lower() == name.lower():
            return Recipe(spelling, kind)
    if name.lower() != "muon":
        return _timm_recipe(name)

    # timm's Muon has other defaults and updates, so it must not stand in for torch's unnoticed.
    missing = f"torch.optim.Muon needs torch 2.9 or later, and this is torch {torch.__version__}."
    if for_group or "muon" not in _timm().list_optimizers():
        raise ValueError(f"{missing} Upgrade torch to use it.")
    warn_on_rank_0("%s Using timm's Muon, which has other defaults and updates.", missing)
    return _timm_recipe(name)


def _torch_optimizers() -> dict[str, type[Optimizer]]:
    return {
        name: kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
    }


def _timm() -> Any:
    return importlib.import_module("timm.optim")  # Not at the top: it takes seconds.


def _timm_recipe(name: str) -> Recipe:
    timm = _timm()
    key = name.lower().removeprefix("lookahead_")
    names = timm.list_optimizers()
    if key not in names:
        raise ValueError(
            f"Unknown optimizer {name!r}.{suggest(key, [*names, *_torch_optimizers()])} "
            "The names are those in torch.optim and in timm.optim.list_optimizers()."
        )
    # These are the presets of timm's factory, which we avoid because it drops unknown options.
    info = timm.get_optimizer_info(key)
    presets = {"weight_decay": 0.0, **({"momentum": 0.9} if info.has_momentum else {})}
    kind = timm.get_optimizer_class(key, bind_defaults=False)
    if kind.__name__ == "Kron":
        # Otherwise it draws from torch's global generator, which is not in its state and differs
        # by rank, so that DDP's replicas drift apart.
        presets["deterministic"] = True
    wrapper = timm.Lookahead if key != name.lower() else None
    return Recipe(name.lower(), kind, presets | (info.defaults or {}), wrapper)
