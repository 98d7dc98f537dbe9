"""Building an optimizer from a config."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tk_optim import _steps
from tk_optim._build.combined import CombinedOptimizer
from tk_optim._build.groups import parameter_groups, read_rules
from tk_optim._build.kernels import guard_layouts, kernel_options
from tk_optim._build.layer_decay import layer_scales
from tk_optim._build.muon import build_muon
from tk_optim._build.names import Recipe, find_recipe
from tk_optim._build.tails import guard_tails
from tk_optim._build.timm_state import expose_state, unwrap_optimizer
from tk_optim._build.untrained import UntrainedGuard
from tk_optim._common.wrappers import reshard
from tk_optim._config import flag, number, read_config

_OWN_KEYS = ("name", "no_decay", "layer_decay", "groups")
# A group's own optimizer inherits only these. `eps` or `momentum` mean something else to each.
_INHERITED_KEYS = ("lr", "weight_decay")


def build_optimizer(model: nn.Module, config: Any) -> Optimizer:
    """Return an optimizer over the model's trainable parameters.

    `config` is a mapping or namespace, and is not changed. Numbers and booleans may be text,
    and `None` means "not given". An unknown key or name raises `ValueError`.

    | Key | Meaning |
    |---|---|
    | `name` | A class of `torch.optim`, else a name of timm's, in any case. Default: AdamW. |
    | `lr`, `weight_decay`, `betas`, ... | The optimizer's own options, with its own defaults. |
    | `no_decay` | No weight decay on biases and norms. Default: false. |
    | `layer_decay` | Each layer's learning rate is this factor times the next layer's. |
    | `groups` | A list of `{"match": glob, "lr": ..., ...}`. The first match wins. |

    A group with a `name` gets that optimizer, and inherits only `lr` and `weight_decay`. The result
    is still one optimizer. `{"match": "blocks.*", "name": "Muon"}` takes the matrices that it
    matches, and leaves the other parameters to later groups or the main optimizer. A glob that
    matches no matrix, such as `*.experts.*`, gives Muon each matrix of its stacked 3-D parameters.

    Frozen parameters are left out. If one gets gradients later and no optimizer holds it, `step`
    raises `RuntimeError`.

    Globs match names without the prefixes of DDP, `torch.compile` or activation checkpointing.
    Adam and AdamW are fused where the parameters allow it, unless `fused` or `foreach` is given.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        >>> config = {"name": "sgd", "lr": "1e-2", "groups": [{"match": "1.*", "lr": 0.5}]}
        >>> [group["lr"] for group in build_optimizer(model, config).param_groups]
        [0.01, 0.5]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Pass the model itself, not a {type(model).__name__}.")
    reshard(model.modules())
    _steps.listen()
    entries = read_config(config, "The optimizer's config")
    main = find_recipe(entries.get("name", "AdamW"))
    options = main.read(entries, _OWN_KEYS, "the config")
    rules = read_rules(entries.get("groups", ()), main)
    no_decay = flag(entries.get("no_decay", False), "no_decay")
    layer_decay = number(entries.get("layer_decay", 1), "layer_decay")
    if not 0 < layer_decay <= 1:
        raise ValueError(f"layer_decay must be above 0 and at most 1 (off), not {layer_decay}.")
    scales = layer_scales(model, layer_decay) if layer_decay < 1 else {}
    groups = parameter_groups(model, rules, no_decay, scales)

    parts = {}
    for recipe in main, *(rule.recipe for rule in rules):
        own = [group for owner, group in groups if owner.name == recipe.name]
        if own and recipe.name not in parts:
            keys = options if recipe.name == main.name else recipe.defaults.keys() & _INHERITED_KEYS
            parts[recipe.name] = _build(recipe, own, {k: options[k] for k in options if k in keys})
    optimizer = next(iter(parts.values()))
    if len(parts) > 1:
        if any(isinstance(part, torch.optim.LBFGS) for part in parts.values()):
            raise ValueError("LBFGS searches along all parameters at once, so use it alone.")
        for recipe, group in groups:
            group["optimizer"] = recipe.name
        optimizer = CombinedOptimizer([group for _, group in groups], parts)
    guard_layouts(unwrap_optimizer(optimizer), map(unwrap_optimizer, parts.values()))
    unwrap_optimizer(optimizer).register_step_pre_hook(UntrainedGuard(model).check)
    return optimizer


def _build(recipe: Recipe, groups: list[dict[str, Any]], given: dict[str, Any]) -> Optimizer:
    options = recipe.presets | given
    chosen = options | {key: value for group in groups for key, value in group.items()}
    parameters = [parameter for group in groups for parameter in group["params"]]
    options |= kernel_options(recipe, chosen, parameters)
    optimizer = (build_muon if recipe.is_muon else recipe.kind)(groups, **options)
    guard_tails(optimizer)
    for group in optimizer.param_groups:
        if "layer_scale" in group:
            if group["lr"] is None:
                raise ValueError(f"{recipe.name} has no 'lr' for layer_decay to scale; set one.")
            group["lr"] *= group["layer_scale"]
    optimizer = recipe.wrapper(optimizer) if recipe.wrapper else optimizer
    expose_state(optimizer)
    return optimizer
