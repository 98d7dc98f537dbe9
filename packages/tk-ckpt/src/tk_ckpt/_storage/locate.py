"""From what a user names to a store or its checkpoints. A new back end is chosen here."""

import os
import re
from pathlib import Path

from tk_ckpt._base.url import Address, Url
from tk_ckpt._format.manifest import MANIFEST
from tk_ckpt._storage.names import step_of
from tk_ckpt._storage.posix.downloaded import downloaded_folders
from tk_ckpt._storage.posix.files import is_folder, list_folder, status
from tk_ckpt._storage.posix.folder import PosixFolder
from tk_ckpt._storage.posix.store import PosixStore
from tk_ckpt._storage.protocol import Folder, Location, Store
from tk_ckpt._storage.s3 import locate as s3
from tk_ckpt._storage.s3.index import usual_name
from tk_ckpt._storage.s3.store import S3Store

# One slash is enough, since `Path` turns "s3://bucket" into "s3:/bucket". fsspec chains with "::".
_URL = re.compile(r"\s*((?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+):/+")


def locate(location: Location) -> Address:
    """Return a URL, or an absolute path, since the working folder may change during a write."""
    url = _URL.match(text := os.fspath(location))
    if url is None:
        return Path(text).expanduser().absolute()
    if url[1].lower() == "s3":
        return Url.parse(text[url.end() :])
    # The rest of a URL can hold a password.
    raise ValueError(
        f"'{url[1]}://...' is a URL of a kind that tk-ckpt does not support. Give an s3:// URL, "
        "or the path of a local or mounted folder that outlives the job."
    )


def local_path(location: Location) -> Path:
    if isinstance(path := locate(location), Url):
        raise ValueError(f"{path} is a URL. Give a local path here, and upload the result.")
    return path


def open_store(location: Location) -> Store:
    """Return the store at a place that need not exist yet."""
    path = locate(location)
    return S3Store(path) if isinstance(path, Url) else PosixStore(path)


def open_folder(location: Location) -> Folder:
    """Return the one checkpoint at a place, without looking."""
    path = locate(location)
    return s3.open_folder(path) if isinstance(path, Url) else PosixFolder(path, None)


def is_checkpoint(location: Location) -> bool:
    """Tell whether `location` is a checkpoint, sound or not, or a folder of them."""
    if isinstance(path := locate(location), Url):
        return s3.is_checkpoint(path)
    return is_folder(path) and (
        step_of(path.name) is not None or bool(PosixStore(path).checkpoints())
    )


def is_file(location: Location) -> bool:
    if isinstance(path := locate(location), Url):
        return s3.is_file(path)
    return status(path) is not None and not is_folder(path)


def exists(location: Location) -> bool:
    path = locate(location)
    return s3.exists(path) if isinstance(path, Url) else status(path) is not None


def resolve(location: Location) -> Address:
    """Return the one name of a place that has several, as links give it."""
    path = locate(location)
    return usual_name(path) if isinstance(path, Url) else Path(os.path.realpath(path))


def find_checkpoints(location: Location) -> list[Folder]:
    """Return the checkpoints, oldest first, of a checkpoint, a folder of them or a run's folder."""
    if isinstance(path := locate(location), Url):
        return s3.find_checkpoints(path)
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
    match [store for store in stores if store.steps() or downloaded_folders(store.path)]:
        case []:
            raise FileNotFoundError(
                f"{path} holds no checkpoint: no step-* folder and no {MANIFEST}."
            )
        case [store]:
            return store.checkpoints()
        case several:
            listed = ", ".join(store.path.name for store in several[:10])
            raise ValueError(f"{path} holds several folders of checkpoints ({listed}). Name one.")
