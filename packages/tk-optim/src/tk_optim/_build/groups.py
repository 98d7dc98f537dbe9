"""Sorting parameters into an optimizer's groups."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._build.names import Recipe, find_recipe
from tk_optim._common.wrappers import slots, walk
from tk_optim._config import is_list, read_config
from tk_optim._modules import is_norm, named_parameters
from tk_optim._warn import warn_on_rank_0


class Rule(NamedTuple):
    """One entry of the config's `groups`."""

    globs: list[str]
    recipe: Recipe
    options: dict[str, Any]


def read_rules(groups: Any, main: Recipe) -> list[Rule]:
    """Return the config's groups, and last a rule without globs for all other parameters."""
    if not is_list(groups):
        raise ValueError(f"groups must be a list, as in [{{'match': 'head.*'}}], not {groups!r}.")
    rules = []
    for index, group in enumerate(groups):
        entries = read_config(group, f"groups[{index}]")
        match = entries.get("match", ())
        if not (globs := [str(glob) for glob in (match if is_list(match) else [match])]):
            raise ValueError(f"groups[{index}] needs 'match', a glob such as 'head.*': {entries}.")
        recipe = find_recipe(entries["name"], for_group=True) if "name" in entries else main
        options = recipe.read(entries, ("match", "name"), f"groups[{index}]")
        rules.append(Rule(globs, recipe, options))
    return [*rules, Rule([], main, {})]


def parameter_groups(
    model: nn.Module, rules: list[Rule], no_decay: bool, scales: Mapping[Tensor, float]
) -> list[tuple[Recipe, dict[str, Any]]]:
    """Group the trainable parameters in the order of `named_parameters()`, each with its optimizer.

    Saved optimizers refer to parameters by position, so this order must not change.
    """
    named = named_parameters(model)
    lazy = [name for name, parameter in named.items() if nn.parameter.is_lazy(parameter)]
    if lazy and (no_decay or any(rule.recipe.is_muon for rule in rules)):
        raise ValueError(f"Muon or no_decay needs the shape of {lazy[0]}; run a batch first.")
    rule_of = _match(model, named, rules)
    exempt = _exempt(model) if no_decay else set()
    for index, rule in enumerate(rules[:-1]):
        members = {p for p, first in rule_of.items() if first == index and p.requires_grad}
        if not members:
            warn_on_rank_0("groups[%d] has no effect: all it matches is frozen or taken.", index)
        if rule.options.get("weight_decay") and members <= exempt:
            exempt -= members  # The group has no other parameters, so its decay is for these.

    groups: dict[tuple[Any, ...], tuple[Recipe, dict[str, Any]]] = {}
    for parameter, name in {p: name for name, p in named.items() if p.requires_grad}.items():
        index, scale = rule_of.get(parameter, -1), scales.get(parameter)
        globs, recipe, options = rules[index]
        if recipe.is_muon and not globs and parameter.ndim != 2:
            raise ValueError(
                f"Muon takes only 2-D parameters, but {name} has shape {[*parameter.shape]}. Use "
                "AdamW, and give Muon a group: {'groups': [{'match': 'blocks.*', 'name': 'Muon'}]}."
            )
        group: dict[str, Any] = {"params": [], **options}
        if is_exempt := parameter in exempt and "weight_decay" in recipe.defaults:
            group["weight_decay"] = 0.0
        if scale is not None:  # Not timm's `lr_scale`, which its schedulers would apply again.
            group["layer_scale"] = scale
        _, group = groups.setdefault((index, is_exempt, scale), (recipe, group))
        group["params"].append(parameter)
    if not groups:
        raise ValueError("The model has no parameter that requires a gradient; unfreeze some.")
    return list(groups.values())


def _match(model: nn.Module, named: Mapping[str, Tensor], rules: list[Rule]) -> dict[Tensor, int]:
    """Return, for each parameter, the index of the first rule that takes it by any of its names."""
    rule_of: dict[Tensor, int] = {}
    passed_over: list[str] = []  # Stacks of matrices that a glob for Muon matches.
    places = slots(model)
    for index, rule in enumerate(rules):
        for glob in rule.globs:
            matched = [name for name in named if fnmatchcase(name, glob)]
            if rule.recipe.is_muon:
                # A 3-D parameter may as well be a position embedding, so the glob must ask for it.
                stacks = [name for name in matched if _is_stack(named[name], places[name].owner)]
                passed_over += stacks
                matched = [name for name in matched if named[name].ndim == 2] or stacks
            if not matched:
                raise ValueError(
                    f"The glob {glob!r} of groups[{index}] matches no "
                    f"{'2-D ' * rule.recipe.is_muon}parameter. It must match a whole name, such as "
                    f"{next(iter(named), '')!r}, and * also matches dots."
                )
            for name in matched:
                rule_of.setdefault(named[name], index)
    if left := [n for n in passed_over if named[n] not in rule_of and named[n].requires_grad]:
        warn_on_rank_0(
            "The 3-D parameters %s match a Muon group, but get the main optimizer. If they are "
            "stacked experts, add these globs to its 'match', for a new run: each expert then gets "
            "Muon. To keep the main optimizer without this notice, give them a group of their own.",
            sorted({re.sub(r"\b\d+\b", "*", name) for name in left}),
        )
    return rule_of


def _is_stack(parameter: Tensor, owner: nn.Module) -> bool:
    return parameter.ndim == 3 and min(parameter.shape) > 1 and not isinstance(owner, _torch.Conv)


def _exempt(model: nn.Module) -> set[Tensor]:
    """Return biases, norms, other vectors, and what a module's `no_weight_decay()` lists."""
    exempt: set[Tensor] = set()
    for _, module in walk(model):
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim <= 1 or name == "bias" or is_norm(module):
                exempt.add(parameter)
        if callable(listed := getattr(module, "no_weight_decay", None)):
            named = named_parameters(module).items()
            exempt.update(p for glob in listed() for name, p in named if fnmatchcase(name, glob))
    return exempt
