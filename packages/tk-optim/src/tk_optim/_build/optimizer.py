"""Building torch's and timm's optimizers from a config."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tk_optim._config import check_keys, flag, number, option, read_config, suggest
from tk_optim._build.kernels import guard_layouts, kernel_options
from tk_optim._build.groups import parameter_groups, read_rules
from tk_optim._build.layer_decay import layer_scales
from tk_optim._modules import check_module, reshard

_OWN_KEYS = ("name", "no_decay", "layer_decay", "groups")


def build_optimizer(model: nn.Module, config: Any) -> Optimizer:
    """Return an optimizer over the model's trainable parameters.

    `config` is a mapping or namespace, and is not changed. Numbers and booleans may be text,
    and `None` means "not given". An unknown key or name raises `ValueError`.

    | Key | Meaning |
    |---|---|
    | `name` | A class of `torch.optim`, else a name of timm's, in any case. Default: AdamW. |
    | `lr`, `weight_decay`, `betas`, ... | The optimizer's own options, with its own defaults. |
    | `no_decay` | No weight decay on biases and norms. Default: false. |
    | `layer_decay` | Each layer's rate is this factor times the next layer's. |
    | `groups` | A list of `{"match": glob, "lr": ..., ...}`. The first match wins. |

    Globs match names without the prefixes of DDP, `torch.compile` or activation checkpointing.
    Adam and AdamW are fused where the parameters allow it, unless `fused` or `foreach` is given.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        >>> config = {"name": "sgd", "lr": "1e-2", "groups": [{"match": "1.*", "lr": 0.5}]}
        >>> [group["lr"] for group in build_optimizer(model, config).param_groups]
        [0.01, 0.5]
    """
    check_module(model)
    reshard(model.modules())
    entries = read_config(config, "The optimizer's config")
    name = str(entries.get("name", "AdamW")).strip()
    recipe = _torch_recipe(name) or _timm_recipe(name)
    defaults = _defaults(recipe.kind)
    check_keys(entries, {*_OWN_KEYS, *defaults}, f"the config of {name}")
    options = recipe.presets | {
        key: option(value, key, defaults[key])
        for key, value in entries.items()
        if key not in _OWN_KEYS
    }

    rules = read_rules(entries.get("groups", ()), defaults)
    no_decay = flag(entries.get("no_decay", False), "no_decay") and "weight_decay" in defaults
    layer_decay = number(entries.get("layer_decay", 1), "layer_decay")
    if not 0 < layer_decay <= 1:
        raise ValueError(f"layer_decay must be above 0 and at most 1 (off), not {layer_decay}.")
    scales = layer_scales(model, layer_decay) if layer_decay < 1 else {}
    groups = parameter_groups(model, rules, no_decay, scales)

    chosen = options | {key: value for rule in rules for key, value in rule.options.items()}
    parameters = [parameter for group in groups for parameter in group["params"]]
    options |= kernel_options(recipe.kind, defaults, chosen, parameters)
    optimizer = recipe.kind(groups, **options)
    if scales:
        for group in optimizer.param_groups:
            if group["lr"] is None:
                raise ValueError(f"{name} has no rate for layer_decay to scale; set 'lr'.")
            group["lr"] *= group["layer_scale"]
    if any(group.get("fused") for group in optimizer.param_groups):
        guard_layouts(optimizer)
    return recipe.wrapper(optimizer) if recipe.wrapper else optimizer


@dataclass
class _Recipe:
    kind: type[Optimizer]
    presets: dict[str, Any] = field(default_factory=dict)
    wrapper: Callable[[Optimizer], Optimizer] | None = None


def _torch_optimizers() -> dict[str, type[Optimizer]]:
    return {
        name: kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
    }


def _torch_recipe(name: str) -> _Recipe | None:
    kinds = {key.lower(): kind for key, kind in _torch_optimizers().items()}
    return _Recipe(kinds[name.lower()]) if name.lower() in kinds else None


def _timm_recipe(name: str) -> _Recipe:
    timm_optim = importlib.import_module("timm.optim")  # Not at the top: it takes seconds.

    key = name.lower().removeprefix("lookahead_")
    names = timm_optim.list_optimizers()
    if key not in names:
        raise ValueError(
            f"Unknown optimizer {name!r}.{suggest(key, [*names, *_torch_optimizers()])} "
            "The names are those in torch.optim and in timm.optim.list_optimizers()."
        )
    # The presets are those of timm's factory. It is not called, since it drops options in silence.
    info = timm_optim.get_optimizer_info(key)
    presets = {"weight_decay": 0.0, **({"momentum": 0.9} if info.has_momentum else {})}
    kind = timm_optim.get_optimizer_class(key, bind_defaults=False)
    wrapper = timm_optim.Lookahead if key != name.lower() else None
    return _Recipe(kind, presets | (info.defaults or {}), wrapper)


def _defaults(kind: type[Optimizer]) -> dict[str, Any]:
    """Return the options that an optimizer takes, with their defaults."""
    _, *options = inspect.signature(kind).parameters.values()
    return {
        option.name: option.default
        for option in options
        if option.kind not in (option.VAR_POSITIONAL, option.VAR_KEYWORD)
    }
