"""Where checkpoints are kept: from what a user names to a store, or to its checkpoints."""

import itertools
import os
import re
from pathlib import Path

from tk_ckpt._base.url import Address, Url
from tk_ckpt._common.files import is_folder, status
from tk_ckpt._common.lock import LockedError
from tk_ckpt._format.head import SAVE
from tk_ckpt._format.manifest import MANIFEST
from tk_ckpt._storage.names import step_of
from tk_ckpt._storage.posix.files import list_folder
from tk_ckpt._storage.posix.folder import PosixFolder
from tk_ckpt._storage.posix.store import PosixStore
from tk_ckpt._storage.protocol import Draft, File, Folder, Location, Store
from tk_ckpt._storage.s3.folder import S3Folder
from tk_ckpt._storage.s3.index import listed_folders
from tk_ckpt._storage.s3.requests import Requests
from tk_ckpt._storage.s3.store import S3Store

__all__ = ["Draft", "File", "Folder", "Location", "LockedError", "Store"]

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
        "with AWS_ENDPOINT_URL for a store that is not Amazon's, or a folder on a disk or a "
        "network file system that outlives the job."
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
    return S3Folder(Requests(), path, None) if isinstance(path, Url) else PosixFolder(path, None)


def is_checkpoint(location: Location) -> bool:
    """Tell whether `location` is a checkpoint, sound or not, or a folder of them."""
    if isinstance(path := locate(location), Path) and not is_folder(path):
        return False
    return bool(open_store(path).checkpoints()) or (step_of(path.name) is not None and exists(path))


def is_file(location: Location) -> bool:
    if isinstance(path := locate(location), Url):
        return Requests().describe(path) is not None
    return status(path) is not None and not is_folder(path)


def exists(location: Location) -> bool:
    if isinstance(path := locate(location), Path):
        return status(path) is not None
    if any(Requests().listing(path)) or not path.key or is_file(path):
        return True
    if step_of(path.name) is not None:
        return open_folder(path).exists()
    return bool(listed_folders(Requests(), path))


def resolve(location: Location) -> Address:
    """Return the one name of a place that has several, as links and a bucket's saves give it."""
    if isinstance(path := locate(location), Path):
        return Path(os.path.realpath(path))
    return path.parent.parent / path.name if SAVE.fullmatch(path.parent.name) else path


def find_checkpoints(location: Location) -> list[Folder]:
    """Return the checkpoints, oldest first, of a checkpoint, a folder of them or a run's folder."""
    path, advice = locate(location), "Name a checkpoint, or a folder of them."
    if isinstance(path, Path) and is_file(path):
        raise FileNotFoundError(f"{path} is not a folder. {advice}")
    if found := open_store(path).checkpoints():
        return found
    if not exists(path):
        raise FileNotFoundError(f"{path} does not exist. {advice}")
    if step_of(path.name) is not None or is_file(path / MANIFEST):  # It has lost its data files.
        return [open_folder(path)]
    names = _subfolders(path)
    stores = [open_store(path / n) for n in (["checkpoints"] if "checkpoints" in names else names)]
    runs = (s for s in stores if any(each.listed_step is not None for each in s.checkpoints()))
    match list(itertools.islice(runs, 10)):
        case []:
            raise FileNotFoundError(f"{path} holds no checkpoint. {advice}")
        case [store]:
            return store.checkpoints()
        case several:
            listed = ", ".join(store.path.name for store in several)
            raise ValueError(f"{path} holds several folders of checkpoints ({listed}). Name one.")


def _subfolders(path: Address) -> list[str]:
    """Return those that may hold a run's checkpoints."""
    if isinstance(path, Url):
        names = [name for name in Requests().listing(path).folders if not SAVE.fullmatch(name)]
    else:
        names = [n for n in list_folder(path, only_folders=True) if os.access(path / n, os.R_OK)]
    return sorted(name for name in names if not name.startswith((".", "superseded-")))
