"""A folder of checkpoints: its names, and the steps that change it safely."""

import contextlib
import errno
import itertools
import os
import re
import secrets
import shutil
from pathlib import Path

from tk_ckpt._format.manifest import DATA_FILE, MANIFEST, Manifest

_TEMPORARY = re.compile(r"\.(writing|deleting)-[0-9a-f]{16}")


def folder_name(step: int) -> str:
    return f"step-{step:09d}"


def step_of(name: str) -> int | None:
    found = re.fullmatch(r"step-([0-9]{9,19})", name)
    return int(found[1]) if found and folder_name(int(found[1])) == name else None


def list_steps(directory: Path) -> list[int]:
    """Return the steps that have a folder, sound or not, in rising order."""
    try:
        with os.scandir(directory) as items:
            steps = [step_of(item.name) for item in items if item.is_dir()]
    except FileNotFoundError:
        return []
    return sorted(step for step in steps if step is not None)


def find_checkpoints(path: Path) -> list[Path]:
    """Return the checkpoints in a folder, oldest first, or the folder itself if it is one."""
    if not path.is_dir():
        problem = "is not a folder" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}. Give a checkpoint's folder or its parent.")
    # A listing can miss both the checkpoint that a writer adds and the one that it removes.
    if steps := list_steps(path) or list_steps(path):
        return [path / folder_name(step) for step in steps]
    if step_of(path.name) is not None or (path / MANIFEST).exists() or _generations(path):
        return [path]
    raise FileNotFoundError(f"{path} holds no checkpoint: no step-* folder and no {MANIFEST}.")


def data_file_name(rank: int, generation: int) -> str:
    return f"rank-{rank:05d}-{generation}.safetensors"


def _generations(folder: Path) -> set[int]:
    matches = (DATA_FILE.fullmatch(path.name) for path in folder.iterdir())
    return {int(found[1]) for found in matches if found}


def next_generation(folder: Path) -> int:
    """Return a number for file names that a checkpoint does not use yet."""
    return max(_generations(folder), default=-1) + 1 if folder.is_dir() else 0


def temporary_name(purpose: str) -> str:
    # Never used before: no NFS client has it cached, and no rank of a killed job writes to it.
    return f".{purpose}-{secrets.token_hex(8)}"


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no such call.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def _rename(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except FileNotFoundError:
        # NFS reports this when it repeats a request that had succeeded.
        if source.exists() or not target.exists():
            raise


def stage_manifest(staging: Path, raw: bytes) -> None:
    with (staging / MANIFEST).open("xb") as file:
        file.write(raw)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(staging)


def publish(staging: Path, folder: Path, files: list[str]) -> None:
    """Make the flushed checkpoint in `staging` the one in `folder`, in one atomic step."""
    if not folder.exists():
        _rename(staging, folder)
        sync_folder(folder.parent)
        return
    # No rename replaces a full folder. So the new files join the old, and the manifest switches.
    for name in files:
        _rename(staging / name, folder / name)
    sync_folder(folder)
    _rename(staging / MANIFEST, folder / MANIFEST)
    sync_folder(folder)
    staging.rmdir()
    _remove_unlisted(folder, files)


def _remove_unlisted(folder: Path, files: list[str]) -> None:
    for path in list(folder.iterdir()):
        if DATA_FILE.fullmatch(path.name) and path.name not in files:
            path.unlink()


def move_aside(directory: Path, steps: list[int]) -> Path:
    """Move checkpoints into a new subfolder, and return it."""
    names = (directory / f"superseded-{number}" for number in itertools.count(1))
    aside = next(path for path in names if not path.exists() or not any(path.iterdir()))
    aside.mkdir(exist_ok=True)
    # The newest goes last, so that a kill never makes one from the middle the newest.
    for step in sorted(steps):
        _rename(directory / folder_name(step), aside / folder_name(step))
    sync_folder(aside)
    sync_folder(directory)
    return aside


def delete(folder: Path) -> None:
    """Delete a checkpoint. It loses its name first, so that nobody finds half of one."""
    doomed = folder.with_name(temporary_name("deleting"))
    _rename(folder, doomed)
    sync_folder(folder.parent)
    shutil.rmtree(doomed, ignore_errors=True)  # On NFS, a reader's open file holds its folder.


def sweep(directory: Path) -> None:
    """Remove what killed or failed saves left behind. Only the lock's holder may call this."""
    for path in list(directory.iterdir()):
        if _TEMPORARY.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)
    for step in list_steps(directory)[-1:]:  # Only the newest can have been saved again.
        folder = directory / folder_name(step)
        with contextlib.suppress(OSError, ValueError):
            if len(_generations(folder)) > 1:
                files = list(Manifest(folder).files)
                sync_folder(folder)  # The manifest that drops them must be the one on disk.
                _remove_unlisted(folder, files)
