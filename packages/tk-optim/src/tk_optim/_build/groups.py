"""Sorting parameters into an optimizer's groups."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from tk_optim._config import check_keys, is_list, option, read_config, suggest
from tk_optim._modules import is_norm, named_parameters, walk

logger = logging.getLogger("tk.optim")


@dataclass
class Rule:
    globs: list[str]
    options: dict[str, Any]


def read_rules(groups: Any, defaults: Mapping[str, Any]) -> list[Rule]:
    if not is_list(groups):
        raise ValueError(
            f"groups must be a list, such as [{{'match': 'head.*', 'lr': 0.1}}], not {groups!r}."
        )
    rules = []
    for index, group in enumerate(groups):
        entries = read_config(group, f"groups[{index}]")
        check_keys(entries, {"match", *defaults}, f"groups[{index}]")
        match = entries.pop("match", ())
        globs = [str(glob) for glob in (match if is_list(match) else [match])]
        if not globs:
            raise ValueError(f"groups[{index}] needs 'match', a glob such as 'head.*'.")
        options = {key: option(value, key, defaults[key]) for key, value in entries.items()}
        rules.append(Rule(globs, options))
    return rules


def parameter_groups(
    model: nn.Module, rules: list[Rule], no_decay: bool, scales: Mapping[Tensor, float]
) -> list[dict[str, Any]]:
    """Group the trainable parameters, in the order of `named_parameters()`."""
    named = named_parameters(model)
    rule_of = _match(named, rules)
    exempt = _exempt(model) if no_decay else set()
    for index, rule in enumerate(rules):
        members = {p for p, first in rule_of.items() if first == index and p.requires_grad}
        if not members:
            logger.warning(
                "groups[%d] has no effect: all that %s matches is frozen or in an earlier group.",
                index,
                rule.globs,
            )
        if rule.options.get("weight_decay") and members <= exempt:
            exempt -= members  # This weight decay can only be meant for them.

    members_of = defaultdict(list)
    for parameter in dict.fromkeys(named.values()):
        if parameter.requires_grad:
            key = rule_of.get(parameter), parameter in exempt, scales.get(parameter)
            members_of[key].append(parameter)
    if not members_of:
        raise ValueError("The model has no parameter that requires a gradient; unfreeze some.")

    groups = []
    for (first, is_exempt, scale), parameters in members_of.items():
        group = {"params": parameters, **({} if first is None else rules[first].options)}
        if is_exempt:
            group["weight_decay"] = 0.0
        if scale is not None:
            # Not timm's `lr_scale`, which timm's schedulers would apply a second time.
            group["layer_scale"] = scale
        groups.append(group)
    return groups


def _match(named: Mapping[str, Tensor], rules: list[Rule]) -> dict[Tensor, int]:
    """Return the index of the first rule that matches any of a parameter's names."""
    rule_of: dict[Tensor, int] = {}
    for index, rule in enumerate(rules):
        for glob in rule.globs:
            matched = [parameter for name, parameter in named.items() if fnmatchcase(name, glob)]
            if not matched:
                parents = {f"{name.rpartition('.')[0]}.*" for name in named if "." in name}
                tops = {f"{name.partition('.')[0]}.*" for name in named if "." in name}
                raise ValueError(
                    f"The glob {glob!r} of groups[{index}] matches no parameter."
                    f"{suggest(glob, [*sorted(parents | tops), *named])} It must match a whole "
                    f"name, such as {next(reversed(list(named)), 'head.weight')!r}."
                )
            for parameter in matched:
                rule_of.setdefault(parameter, index)
    return rule_of


def _exempt(model: nn.Module) -> set[Tensor]:
    """Return biases, norms, other vectors, and what a module's `no_weight_decay()` lists."""
    exempt: set[Tensor] = set()
    for prefix, module in walk(model):
        for name, parameter in module.named_parameters(recurse=False):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(
                    f"no_decay needs the shape of {prefix}{name}, which is lazy; "
                    "run a batch through the model first."
                )
            if parameter.ndim <= 1 or name == "bias" or is_norm(module):
                exempt.add(parameter)
        if callable(listed := getattr(module, "no_weight_decay", None)):
            globs = listed()
            for name, parameter in named_parameters(module).items():
                if any(fnmatchcase(name, glob) for glob in globs):
                    exempt.add(parameter)
    return exempt
