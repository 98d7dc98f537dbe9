"""Sorting parameters into an optimizer's groups."""

import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._build.names import Recipe, find_recipe
from tk_optim._common.wrappers import slots, walk
from tk_optim._config import check_keys, is_list, option, read_config, suggest
from tk_optim._modules import is_norm, named_parameters
from tk_optim._warn import warn_on_rank_0


class Rule(NamedTuple):
    """One entry of the config's `groups`."""

    globs: list[str]
    recipe: Recipe
    options: dict[str, Any]


def read_rules(groups: Any, main: Recipe) -> list[Rule]:
    if not is_list(groups):
        raise ValueError(
            f"groups must be a list, such as [{{'match': 'head.*', 'lr': 0.1}}], not {groups!r}."
        )
    rules = []
    for index, group in enumerate(groups):
        entries = read_config(group, f"groups[{index}]")
        match = entries.pop("match", ())
        globs = [str(glob) for glob in (match if is_list(match) else [match])]
        if not globs:
            check_keys(entries, {"match", "name", *main.defaults}, f"groups[{index}]")
            raise ValueError(
                f"groups[{index}] needs 'match', a glob such as 'head.*'; 'name' is its optimizer."
            )
        recipe = find_recipe(entries.pop("name"), for_group=True) if "name" in entries else main
        check_keys(entries, {"match", "name", *recipe.defaults}, f"groups[{index}] ({recipe.name})")
        options = {key: option(value, key, recipe.defaults[key]) for key, value in entries.items()}
        rules.append(Rule(globs, recipe, options))
    return rules


def parameter_groups(
    model: nn.Module,
    main: Recipe,
    rules: list[Rule],
    no_decay: bool,
    scales: Mapping[Tensor, float],
) -> list[tuple[Recipe, dict[str, Any]]]:
    """Group the trainable parameters in the order of `named_parameters()`, each with its optimizer.

    Saved optimizers refer to parameters by position, so this order must not change.
    """
    named = named_parameters(model)
    has_muon = any(recipe.takes_only_matrices for recipe in (main, *(r.recipe for r in rules)))
    for name, parameter in named.items() if no_decay or has_muon else ():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(
                f"Muon or no_decay needs the shape of {name}, which is lazy; run a batch first."
            )
    rule_of = _match(model, named, rules)
    exempt = _exempt(model) if no_decay else set()
    for index, rule in enumerate(rules):
        members = {p for p, first in rule_of.items() if first == index and p.requires_grad}
        if not members:
            warn_on_rank_0(
                "groups[%d] has no effect: all that %s matches is frozen or in an earlier group.",
                index,
                rule.globs,
            )
        if rule.options.get("weight_decay") and members <= exempt:
            exempt -= members  # The group has no other parameters, so its decay is for these.

    members_of = defaultdict(list)
    for parameter, name in {parameter: name for name, parameter in named.items()}.items():
        if parameter.requires_grad:
            first = rule_of.get(parameter)
            recipe = main if first is None else rules[first].recipe
            if first is None and main.takes_only_matrices and parameter.ndim != 2:
                raise ValueError(
                    f"Muon takes only 2-D parameters, but {name} has shape {[*parameter.shape]}. "
                    "Make AdamW the main optimizer and give Muon a group: "
                    "{'name': 'AdamW', 'groups': [{'match': 'blocks.*', 'name': 'Muon'}]}."
                )
            is_exempt = parameter in exempt and "weight_decay" in recipe.defaults
            members_of[first, is_exempt, scales.get(parameter)].append(parameter)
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
        groups.append((main if first is None else rules[first].recipe, group))
    return groups


def _match(model: nn.Module, named: Mapping[str, Tensor], rules: list[Rule]) -> dict[Tensor, int]:
    """Return, for each parameter, the index of the first rule that takes it by any of its names."""
    rule_of: dict[Tensor, int] = {}
    passed_over: list[str] = []  # Stacks of matrices that a glob for Muon matches.
    for index, rule in enumerate(rules):
        owners = slots(model) if rule.recipe.takes_only_matrices else {}
        for glob in rule.globs:
            matched = [name for name in named if fnmatchcase(name, glob)]
            if not matched:
                raise ValueError(
                    f"The glob {glob!r} of groups[{index}] matches no parameter."
                    f"{suggest(glob, named)} It must match a whole name, and * also matches dots."
                )
            if rule.recipe.takes_only_matrices:
                # A 3-D parameter may as well be a position embedding, so the glob must ask for it.
                stacks = [name for name in matched if _is_stack(named[name], owners[name].owner)]
                passed_over += stacks
                matched = [name for name in matched if named[name].ndim == 2] or stacks
                if not matched:
                    raise ValueError(
                        f"The glob {glob!r} of groups[{index}] matches no 2-D parameter and no "
                        "stack of matrices. For convolutions, use timm's 'nmuon'."
                    )
            for name in matched:
                rule_of.setdefault(named[name], index)
    if left := [n for n in passed_over if named[n] not in rule_of and named[n].requires_grad]:
        globs = sorted({re.sub(r"\b\d+\b", "*", name) for name in left})
        warn_on_rank_0(
            "The 3-D parameters %s match a Muon group, but get the main optimizer. If they are "
            "stacked experts, add these globs to its 'match', for a new run: each expert then gets "
            "Muon. To keep the main optimizer without this notice, give them a group of their own.",
            globs,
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
            globs = listed()
            for name, parameter in named_parameters(module).items():
                if any(fnmatchcase(name, glob) for glob in globs):
                    exempt.add(parameter)
    return exempt
