"""`load_weights`, and the loads that it refuses."""

import logging
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from tk_ckpt import _torch
from tk_ckpt._base.text import some
from tk_ckpt._common import logger
from tk_ckpt._common.groups import distributed
from tk_ckpt._weights import copying, names, peft_adapter, pretrained
from tk_ckpt._weights.model import ModelIndex
from tk_ckpt._weights.plan import Plan
from tk_ckpt._weights.report import LoadReport, describe_gaps
from tk_ckpt._weights.sources import Weights, with_weights
from tk_ckpt._weights.undo import Undo

Adapt = Callable[[torch.Tensor], torch.Tensor]


def load_weights(
    model: nn.Module,
    source: Mapping[str, Any] | str | os.PathLike[str],
    *,
    key: str | None = None,
    drop: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    strict: bool = False,
    ignore: str | Iterable[str] = (),
    adapt: Mapping[str, Adapt] | None = None,
) -> LoadReport:
    """Copy published or saved weights into `model`, and report what fitted.

    No code from a file runs. Everything is checked before the model is written, so an error
    leaves it unchanged. Files are read piece by piece, not held in memory beside the model.

    The prefixes of DDP, `torch.compile` and activation checkpointing are ignored on both sides.
    A prefix matches whole names: `"fc"` and `"fc."` both match `fc.weight` and not `fc2.weight`.
    A model of transformers takes the names and pieces that `save_pretrained` writes for it.
    Tied weights need only one of their names in the source. Values take the dtype and device
    of the model's tensors, and tensors on the meta device become CPU tensors.

    Call it on every rank that has the model; each takes its own part of a DTensor. Ranks
    communicate only if the source itself holds DTensors that are sharded in another way.

    Args:
        model: The module to fill, wrapped or not.
        source: A mapping; a `torch.save` or safetensors file; an index of shards; a folder with
            one of those; a peft adapter; or a checkpoint. A folder of checkpoints or a run's
            folder stands for its newest. A path may be an `s3://` URL.
        key: The entry that has the weights, such as `"teacher"`; dots lead into nested entries.
            By default the only such entry, or else `"state_dict"` or `"model"`.
        drop: Prefixes of the source's keys to leave out. Applied before `rename`.
        rename: Old prefixes and their replacements. The longest that matches a key applies.
            `{"backbone.": ""}` removes a prefix, and `{"": "backbone."}` adds one.
        strict: Whether a missing, unexpected or mismatched entry is an error.
        ignore: Prefixes of names in the report that are expected gaps.
        adapt: Functions that change tensors on their way in, by name or prefix after `rename`,
            as in `{"pos_embed": resize}`. Each gets a whole CPU tensor and returns the new one.

    Returns:
        The report, which is also logged: as a warning if it has gaps outside `ignore`, if a
        prefix matches no key, or if it names tensors that to_empty has spoilt.

    Raises:
        FileNotFoundError: The path or one of its shards is missing.
        ValueError: The source is damaged or ambiguous, two keys collide, or `strict` finds a
            gap. Also, outside `ignore`: most of the source is unused and most of the model is
            unfilled; a tied weight gets two values; or quantized values would lose their scales.

    Examples:
        >>> from torch import nn
        >>> published = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1000)).state_dict()
        >>> load_weights(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 10)), published)
        Loaded 2 of the model's 4 entries from the mapping.
          2 mismatched: 1.weight, 1.bias
            1.weight: (1000, 8) in the source, (10, 8) in the model
            1.bias: (1000,) in the source, (10,) in the model
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(key, str | None):
        raise TypeError(f"`key` must be the name of one entry, not {key!r}.")
    dropped, ignored = names.parse_prefixes(drop, "drop"), names.parse_prefixes(ignore, "ignore")
    renames, functions = names.parse_mapping(rename, "rename"), names.parse_mapping(adapt, "adapt")
    target = ModelIndex(model)

    def load(weights: Weights) -> LoadReport:
        values = {str(name): value for name, value in weights.values.items()}
        keys, unmatched = names.translate(values, target.names, dropped, renames)
        notes = [f"No key starts with the whole name {prefix!r}." for prefix in unmatched]
        state = {name: values[old] for name, old in keys.items()}
        adapter = peft_adapter.convert(state, target, weights.path)
        state, optional = adapter or pretrained.convert(state, target)
        if functions:
            state |= _adapted(state, functions, target)
        with Undo() as undo:
            plan = Plan(target, _versions(weights.values, keys), weights.mapped, undo)
            found = plan.prepare(state, optional)
            excused = names.under(ignored, chain(*found.values()), target.names)
            gaps = {kind: [name for name in found[kind] if name not in excused] for kind in found}
            if problem := _problem(plan, gaps, strict):
                head = f"Cannot load {weights.label}, and the model is unchanged. {problem}"
                raise ValueError("\n  ".join([head, *describe_gaps(gaps, plan.mismatched), *notes]))
        plan.commit()
        named = {".".join(prefix) for prefix in ignored}
        notes += pretrained.compute_buffers(target, named | plan.loaded.keys())
        notes += target.describe_unset(named | plan.loaded.keys())
        notes += pretrained.describe_untied(target, named)
        lines = describe_gaps(found, plan.mismatched) + notes
        report = LoadReport(list(plan.loaded), **found, _source=weights.label, _details=lines)
        level = logging.WARNING if notes or any(gaps.values()) else logging.INFO
        is_first_rank = not (dist := distributed()) or dist.get_rank() == 0
        logger.log(level if is_first_rank else logging.DEBUG, "%s", report)
        return report

    with torch.no_grad():
        return with_weights(source, key, target.names, load)


def _problem(plan: Plan, gaps: dict[str, list[str]], strict: bool) -> str | None:
    """Return why the load must not go ahead, given its gaps outside `ignore`."""
    fix = "Fit the names with `rename`, list expected gaps in `ignore`, or `drop` keys."
    if plan.errors:
        return f"The model refuses it: {' '.join(plan.errors):.1000}"
    if not plan.loaded:
        return "Nothing in it matches the model. Fit the names with `key` or `rename`."
    if tied := [name for name in gaps["mismatched"] if name in plan.conflicts]:
        return f"It has two values for the tied {some(tied)}. Untie the model's, or `drop` one."
    for name in gaps["unexpected"]:
        if (weight := f"{name.rpartition('.')[0]}.weight".lstrip(".")) in plan.widened:
            return f"{weight} is quantized, and the model has no {name}. Dequantize it first."
    missing, unexpected, mismatched = map(len, gaps.values())
    # A backbone leaves most of a larger model unfilled, but is used up itself; and the reverse.
    if min(missing, unexpected) + mismatched > len(plan.loaded):
        return f"Only {len(plan.loaded)} entries fit the model. {fix}"
    return f"With strict=True, all must fit. {fix}" if strict and any(gaps.values()) else None


def _adapted(
    state: dict[str, Any], functions: dict[names.Parts, Adapt], model: ModelIndex
) -> dict[str, torch.Tensor]:
    """Return the values that `adapt` replaces. All names of a tied weight get one result."""
    ties = {k: copying.tie(model.tensor(k)) if k in model.slots else k for k in state}
    chosen: dict[Hashable, tuple[str, Adapt]] = {}
    for prefix, function in functions.items():
        if not (matches := names.under([prefix], state, model.names)):
            raise ValueError(
                f"`adapt` names {'.'.join(prefix)!r}, which matches no key of the source after "
                f"`drop` and `rename`. The keys are: {some(list(state), 10)}."
            )
        chosen |= {ties[name]: (name, function) for name in state if name in matches}
    results = {}
    for tie, (name, function) in chosen.items():
        if not isinstance(value := copying.whole(state[name]), torch.Tensor):
            raise ValueError(f"`adapt` matches {name!r}, which is not a tensor in the source.")
        results[tie] = function(value.to("cpu", copy=True))  # A copy, as it may write to it.
        if not isinstance(results[tie], torch.Tensor):
            raise TypeError(f"`adapt` for {name!r} returned {results[tie]!r:.80}, not a tensor.")
    return {name: results[tie] for name, tie in ties.items() if tie in results}


def _versions(weights: Mapping[Any, Any], keys: dict[str, str]) -> dict[str, Any]:
    """Return the modules' metadata, such as their versions, under their new names."""
    metadata: dict[str, Any] = {}
    for new, old in keys.items() if isinstance(saved := _torch.metadata(weights), dict) else ():
        while new:
            new, old = new.rpartition(".")[0], old.rpartition(".")[0]
            if new in metadata or not isinstance(entry := saved.get(old), dict):
                break
            # Assigning is a flag that load_state_dict leaves behind, not a fact about the weights.
            metadata[new] = {k: v for k, v in entry.items() if k != "assign_to_params_buffers"}
    return metadata
