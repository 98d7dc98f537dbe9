"""`load_weights`."""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from tk_ckpt._base.text import some
from tk_ckpt._base.url import Url
from tk_ckpt._common import logger
from tk_ckpt._common.groups import distributed
from tk_ckpt._read.checkpoint import Checkpoint
from tk_ckpt._read.reader import Reader, saved_value, with_newest
from tk_ckpt._storage import is_checkpoint, locate
from tk_ckpt._weights import names, pretrained
from tk_ckpt._weights.adapting import Adapt, apply_adapt, parse_adapt
from tk_ckpt._weights.copying import shape_of
from tk_ckpt._weights.download import local_copy
from tk_ckpt._weights.find_entry import find_weights
from tk_ckpt._weights.formats.mapped import MappedFiles
from tk_ckpt._weights.formats.paths import read_path, weight_file
from tk_ckpt._weights.from_checkpoint import holds_checkpoints, open_weights
from tk_ckpt._weights.model import ModelIndex
from tk_ckpt._weights.peft_adapter import check_scaling, find_adapter
from tk_ckpt._weights.plan import Plan
from tk_ckpt._weights.report import LoadReport, suggest_rename
from tk_ckpt._weights.undo import Undo
from tk_ckpt._weights.uninitialized import describe_uninitialized


class _Options(NamedTuple):
    drop: list[names.Parts]
    rename: dict[names.Parts, names.Parts]
    strict: bool
    ignore: list[names.Parts]
    adapt: dict[names.Parts, Adapt]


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
        prefix looks mistyped, or if the model is left with uninitialized or meta tensors.

    Raises:
        FileNotFoundError: The path or one of its shards is missing.
        ValueError: The source is damaged or ambiguous, two keys collide, or `strict` finds a
            gap; or, outside `ignore`, most of the source is unused and most of the model unfilled.

    Examples:
        >>> from torch import nn
        >>> published = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1000)).state_dict()
        >>> load_weights(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 10)), published)
        Loaded 2 of the model's 4 entries from the mapping.
          2 mismatched:
            1.weight: (1000, 8) in the source, (10, 8) in the model
            1.bias: (1000,) in the source, (10,) in the model
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(key, str | None):
        raise TypeError(f"`key` must be the name of one entry, not {key!r}.")
    options = _Options(
        names.parse_prefixes(drop, "drop"),
        names.parse_renames(rename),
        strict,
        names.parse_prefixes(ignore, "ignore"),
        parse_adapt(adapt),
    )
    target = ModelIndex(model)

    def load(contents: Any, label: str, mapped: MappedFiles, origin: Any = None) -> LoadReport:
        weights, found = find_weights(contents, key, target.names, label)
        if isinstance(origin, Reader):
            weights = open_weights(origin, weights, mapped)
        label = f"{found!r:.80} of {label}" if found else label
        return _apply(target, weights, label, mapped, options, origin)

    def load_checkpoint(reader: Reader) -> LoadReport:
        entries = {name: saved_value(reader.manifest, name) for name in reader.manifest.entries}
        return load(entries, str(reader.manifest.folder), MappedFiles(), reader)

    if isinstance(source, Checkpoint):
        return source._read(load_checkpoint)
    if isinstance(source, Mapping):
        return load(source, "the mapping", MappedFiles())
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"`source` must be a path or a mapping, not a {type(source).__name__}.")
    place = url if isinstance(url := locate(source), Url) else Path(source).expanduser()
    if is_checkpoint(place):
        return with_newest(place, load_checkpoint)
    is_run = holds_checkpoints(place)
    with contextlib.ExitStack() as stack:
        try:
            path = stack.enter_context(local_copy(place))
            if is_run:
                file = weight_file(path).name
                _log(logging.WARNING, f"{place} holds both {file} and checkpoints. Loading {file}.")
        except (FileNotFoundError, ValueError):
            if not is_run:
                raise
        else:
            return load(read_path(path, mapped := MappedFiles()), str(place), mapped, path)
    return with_newest(place, load_checkpoint)


def _log(level: int, text: object) -> None:
    is_first_rank = not (dist := distributed()) or dist.get_rank() == 0
    logger.log(level if is_first_rank else logging.DEBUG, "%s", text)


@torch.no_grad()
def _apply(
    target: ModelIndex,
    weights: Mapping[Any, Any],
    label: str,
    mapped: MappedFiles,
    options: _Options,
    origin: object,
) -> LoadReport:
    values = {str(name): value for name, value in weights.items()}
    translation = names.translate(values, target.names, options.drop, options.rename)
    state = {name: values[old] for name, old in translation.keys.items()}
    if adapter := find_adapter(target, state):
        if isinstance(origin, Path):
            check_scaling(adapter, origin)
        state = {adapter.names.get(name, name): value for name, value in state.items()}
        optional = target.slots.keys() - adapter.names.values()  # The base model's weights.
    else:
        state, optional = pretrained.convert(state, target), pretrained.never_saved(target)
    apply_adapt(state, options.adapt, target)
    with Undo() as undo:
        plan = Plan(target, _versions(weights, translation), mapped, undo)
        plan.prepare(dict(state))
        if plan.errors:
            raise ValueError(f"The model refuses {label}: {' '.join(plan.errors):.1000}")
        plan.missing = [name for name in plan.missing if name not in optional]
        report = _report(plan, state, translation, label)
        if adapter:
            report._notes.append(f"Only the peft adapter {adapter.name!r} counts, not its base.")
        has_gaps = _check_gaps(report, options, target)
    plan.commit()
    notes = describe_uninitialized(target, {*plan.loaded, *map(".".join, options.ignore)})
    report._notes.extend(notes)
    _log(logging.WARNING if has_gaps or notes or translation.mistakes else logging.INFO, report)
    return report


def _check_gaps(report: LoadReport, options: _Options, target: ModelIndex) -> bool:
    """Refuse a load that fits too badly. Otherwise tell whether it has gaps outside `ignore`."""
    missing, unexpected, mismatched = (
        [name for name in gaps if not names.is_under(name, options.ignore, target.names)]
        for gaps in (report.missing, report.unexpected, report.mismatched)
    )
    gaps = [tuple(name.split(".")) for name in missing + unexpected + mismatched]
    report._notes.extend(
        filter(None, (names.partial_match("ignore", p, gaps) for p in options.ignore))
    )
    if not report.loaded:
        raise ValueError(f"Nothing in {report._source} matches the model.{report._details()}")
    # A backbone leaves most of a larger model unfilled, but is used up itself; and the reverse.
    if min(len(missing), len(unexpected)) + len(mismatched) > len(report.loaded):
        problem = f"Only {len(report.loaded)} entries of {report._source} fit the model"
    elif options.strict and gaps:
        problem = f"With strict=True, {report._source} does not fit the model"
    else:
        return bool(gaps)
    details = replace(report, missing=missing, unexpected=unexpected, mismatched=mismatched)
    raise ValueError(
        f"{problem}, which is unchanged. List the prefixes of expected gaps in `ignore`, or leave "
        f"them out with `drop`.{details._details()}"
    )


def _versions(weights: Mapping[Any, Any], translation: names.Translation) -> dict[str, Any]:
    """Return the modules' metadata, such as their versions, under their new names."""
    saved = getattr(weights, "_metadata", None)
    metadata: dict[str, Any] = {}
    if not isinstance(saved, Mapping):
        return metadata
    for new, old in translation.keys.items():
        while new:
            new, old = new.rpartition(".")[0], old.rpartition(".")[0]
            if new in metadata or not isinstance(entry := saved.get(old), dict):
                break
            # Assigning is a flag that load_state_dict leaves behind, not a fact about the weights.
            metadata[new] = {k: v for k, v in entry.items() if k != "assign_to_params_buffers"}
    return metadata


def _report(
    plan: Plan, state: dict[str, Any], translation: names.Translation, label: str
) -> LoadReport:
    before = translation.before
    hint = suggest_rename(
        {
            before.get(name, name): shape_of(state[name])
            for name in plan.unexpected
            if name in state
        },
        {name: shape_of(plan.model.tensor(name)) for name in plan.missing},
        [before[name] for name in plan.loaded if name in before],
    )
    notes = translation.mistakes + ([hint] if hint else [])
    if translation.unused:
        notes.append(f"No key starts with {some(translation.unused)}.")
    if not state:
        notes.append("The source has no keys left.")
    lists = list(plan.loaded), plan.missing, plan.unexpected, list(plan.mismatched)
    return LoadReport(*lists, label, plan.mismatched, notes)
