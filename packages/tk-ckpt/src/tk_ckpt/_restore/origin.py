"""Refusing a `fork` whose folder belongs to its source, or to another run."""

import contextlib
from typing import Any

from tk_ckpt._base.url import Address
from tk_ckpt._storage import exists, find_checkpoints, is_checkpoint, is_file, resolve


def check_folder(directory: Address, source: Address) -> None:
    """Refuse a fork that would write to its own source."""
    own, given = resolve(directory), resolve(source)
    try:
        folders = find_checkpoints(source)
    except (OSError, ValueError):  # A file, or a source that has been deleted since the fork.
        folders = []
    homes = {given, *(resolve(folder.path).parent for folder in folders[-1:])}
    if given.name.startswith("step-"):  # It may have been pruned.
        homes.add(given.parent)
    inside = (own.is_relative_to(home / folder.path.name) for home in homes for folder in folders)
    if own in homes or any(inside):
        raise ValueError(
            f"Cannot fork {source} into {directory}, which is the source's own folder. Give the "
            "Checkpointer a new folder. To go back within one run, use `tk-ckpt rollback`."
        )


def check_origin(directory: Address, source: Address, origin: dict[str, Any] | None) -> None:
    """Refuse to resume a run that did not come from `source`, which is then not read."""
    if origin is not None and (not _is_another(source, origin) or _has_copy(source, origin)):
        return
    how = "was not forked" if origin is None else f"was forked from {origin['path']}"
    raise ValueError(
        f"Cannot fork {source} into {directory}: that folder holds a run which {how}. To start "
        "from this source, give the Checkpointer a new folder. To go on with that run, call "
        "restore()."
    )


def _is_another(source: Address, origin: dict[str, Any]) -> bool:
    """A changed path alone proves nothing, as the same source may have been moved."""
    with contextlib.suppress(OSError, ValueError):
        if str(source) == origin["source"] or not exists(source):
            return False
        if not is_file(source) and is_checkpoint(source):
            folder = find_checkpoints(source)[-1]
            if folder.listed_step is None and folder.manifest().step != origin["step"]:
                return True
        known = resolve(origin["source"]), resolve(origin["path"])
        related = any(path.is_relative_to(resolve(source)) for path in known)
        return exists(origin["source"]) and not related
    return False


def _has_copy(source: Address, origin: dict[str, Any]) -> bool:
    with contextlib.suppress(OSError, ValueError):
        same = (f for f in find_checkpoints(source) if f.listed_step in (None, origin["step"]))
        raw = find_checkpoints(origin["path"])[-1].read_manifest()
        return any(folder.read_manifest() == raw for folder in same)
    return False
