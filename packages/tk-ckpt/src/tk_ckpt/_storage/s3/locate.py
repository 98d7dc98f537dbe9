"""What a URL names: a checkpoint, a run, a folder that has one, a single object, or nothing."""

from tk_ckpt._base.url import Url
from tk_ckpt._format.manifest import MANIFEST
from tk_ckpt._storage.names import step_of
from tk_ckpt._storage.protocol import Folder
from tk_ckpt._storage.s3.folder import S3Folder
from tk_ckpt._storage.s3.index import superseded_folders
from tk_ckpt._storage.s3.requests import Requests
from tk_ckpt._storage.s3.store import S3Store


def open_folder(url: Url) -> Folder:
    return S3Folder(Requests(), url, None)


def is_file(url: Url) -> bool:
    return bool(url.key) and Requests().stat(url) is not None


def exists(url: Url) -> bool:
    if any(Requests().list(url)) or is_file(url):
        return True
    if step_of(url.name) is not None:
        return open_folder(url).exists()
    return not url.key or bool(superseded_folders(Requests(), url))


def is_checkpoint(url: Url) -> bool:
    return bool(S3Store(url).checkpoints()) or (step_of(url.name) is not None and exists(url))


def find_checkpoints(url: Url) -> list[Folder]:
    if found := S3Store(url).checkpoints():
        return found
    files, names = Requests().list(url)
    if MANIFEST in files or (step_of(url.name) is not None and exists(url)):  # It has lost files.
        return [open_folder(url)]
    if not exists(url):
        raise FileNotFoundError(f"{url} does not exist. Give a checkpoint's URL or its run's.")
    names = ["checkpoints"] if "checkpoints" in names else names
    names = [name for name in names if not name.startswith((".", "superseded-", "save-"))]
    runs: dict[str, list[Folder]] = {}
    for name in names:
        if (found := S3Store(url / name).checkpoints()) and found[0].listed_step is not None:
            runs[name] = found
        if len(runs) > 1:
            listed = ", ".join(runs)
            raise ValueError(f"{url} holds several folders of checkpoints ({listed}). Name one.")
    if not runs:
        raise FileNotFoundError(f"{url} holds no checkpoint.")
    return runs.popitem()[1]
