"""Finding the optimizer that a name stands for, among torch's and then timm's."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from tk_optim._config import check_keys, option
from tk_optim._warn import warn_on_rank_0


@dataclass
class Recipe:
    """How to build one optimizer."""

    name: str  # In the library's own spelling.
    kind: type[Optimizer]
    presets: dict[str, Any] = field(default_factory=dict)
    wrapper: Callable[[Optimizer], Optimizer] | None = None

    def __post_init__(self) -> None:
        _, *options = inspect.signature(self.kind).parameters.values()
        named = (one for one in options if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
        self.defaults = {one.name: one.default for one in named}
        self.is_muon = self.kind is getattr(torch.optim, "Muon", None)

    def read(self, entries: dict[str, Any], others: Collection[str], what: str) -> dict[str, Any]:
        """Return the optimizer's options among a config's entries, which may have `others` too."""
        check_keys(entries, {*others, *self.defaults}, f"{what} of {self.name}")
        return {k: option(v, k, self.defaults[k]) for k, v in entries.items() if k not in others}


def find_recipe(given: object, *, for_group: bool = False) -> Recipe:
    name = str(given).strip().lower()
    for spelling, kind in vars(torch.optim).items():
        if spelling.lower() == name and isinstance(kind, type) and kind is not Optimizer:
            return Recipe(spelling, kind)

    import timm.optim  # Not at the top: it takes seconds.

    key = name.removeprefix("lookahead_")
    is_timms = key in timm.optim.list_optimizers()
    if name == "muon":  # timm's must not stand in for torch's unnoticed.
        missing = f"torch.optim.Muon needs torch 2.9, and this is torch {torch.__version__}."
        if for_group or not is_timms:
            raise ValueError(missing)
        warn_on_rank_0("%s Using timm's Muon, which has other defaults and updates.", missing)
    if not is_timms:
        raise ValueError(
            f"Unknown optimizer {given!r}. "
            "The names are those in torch.optim and in timm.optim.list_optimizers()."
        )
    # These are the presets of timm's factory, which we avoid because it drops unknown options.
    info = timm.optim.get_optimizer_info(key)
    presets = {"weight_decay": 0.0, **({"momentum": 0.9} if info.has_momentum else {})}
    kind = timm.optim.get_optimizer_class(key, bind_defaults=False)
    if kind.__name__ == "Kron":
        # Otherwise it draws from torch's global generator, which is not in its state and differs
        # by rank, so that DDP's replicas drift apart.
        presets["deterministic"] = True
    wrapper = timm.optim.Lookahead if key != name else None
    return Recipe(name, kind, presets | (info.defaults or {}), wrapper)
