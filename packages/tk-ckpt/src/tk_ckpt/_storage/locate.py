"""From what a user names to a store or its checkpoints. A new back end is chosen here."""

import os
import re
from pathlib import Path

from tk_ckpt._format.manifest import MANIFEST
from tk_ckpt._storage.posix.files import is_folder, list_folder, status
from tk_ckpt._storage.posix.folder import PosixFolder
from tk_ckpt._storage.posix.store import PosixStore, step_of
from tk_ckpt._storage.protocol import Folder, Location, Store

# One slash is enough, since `Path` turns "s3://bucket" into "s3:/bucket".
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+")


def local_path(location: Location) -> Path:
    """Return an absolute path, since the working folder may change during a write."""
    if url := _URL.match(text := os.fspath(location)):
        # The rest of a URL can hold a password.
        raise ValueError(
            f"'{url[1]}://...' is a URL, and tk-ckpt reads and writes only local or mounted "
            "folders. Give the path of one that outlives the job."
        )
    return Path(text).expanduser().absolute()


def open_store(location: Location) -> Store:
    """Return the store at a place that need not exist yet."""
    return PosixStore(local_path(location))


def open_folder(location: Location) -> Folder:
    """Return the one checkpoint at a place, without looking."""
    return PosixFolder(local_path(location), None)


def is_checkpoint(location: Location) -> bool:
    """Tell whether `location` is a checkpoint, sound or not, or a folder of them."""
    path = local_path(location)
    return is_folder(path) and (
        step_of(path.name) is not None or bool(PosixStore(path).checkpoints())
    )


def is_file(location: Location) -> bool:
    path = local_path(location)
    return status(path) is not None and not is_folder(path)


def exists(location: Location) -> bool:
    return status(local_path(location)) is not None


def resolve(location: Location) -> Path:
    """Return the one name of a place that links give several names."""
    return Path(os.path.realpath(local_path(location)))


def find_checkpoints(location: Location) -> list[Folder]:
    """Return the checkpoints, oldest first, of a checkpoint, a folder of them or a run's folder."""
    path = local_path(location)
    if not is_folder(path):
        problem = "is not a folder" if exists(path) else "does not exist"
        raise FileNotFoundError(f"{path} {problem}. Give a checkpoint's folder or its parent.")
    if found := PosixStore(path).checkpoints():
        return found
    if step_of(path.name) is not None or exists(path / MANIFEST):  # It has lost its data files.
        return [open_folder(path)]
    names = [name for name in list_folder(path) if not name.startswith((".", "superseded-"))]
    stores = [PosixStore(path / name) for name in sorted(names) if os.access(path / name, os.R_OK)]
    stores = [store for store in stores if is_folder(store.path)]
    stores = [store for store in stores if store.path.name == "checkpoints"] or stores
    match [store for store in stores if store.steps()]:
        case []:
            raise FileNotFoundError(
                f"{path} holds no checkpoint: no step-* folder and no {MANIFEST}."
            )
        case [store]:
            return store.checkpoints()
        case several:
            listed = ", ".join(store.path.name for store in several[:10])
            raise ValueError(f"{path} holds several folders of checkpoints ({listed}). Name one.")
