"""Which checkpoints a prefix holds, and where their files are."""

import re
from dataclasses import replace
from typing import NamedTuple

from tk_ckpt._base.url import Url
from tk_ckpt._format.head import HEAD, MAX_BYTES, SAVE, BucketHead, by_step, parse_head
from tk_ckpt._storage.names import step_of
from tk_ckpt._storage.s3.requests import Requests

SUPERSEDED = re.compile(r"superseded-([1-9][0-9]{0,8})")
_READS = 6  # Of a head that fails its checksum, as a reply can be changed on its way.


class Version(NamedTuple):
    head: BucketHead
    etag: str | None  # None if there is no head.json yet.


def read_head(requests: Requests, root: Url) -> Version | None:
    for _ in range(_READS):
        if (found := requests.get(root / HEAD, MAX_BYTES)) is None:
            return None
        if (head := parse_head(found[0], root / HEAD)) is not None:
            return Version(head, found[1].etag)
    raise _lost(root, "is corrupt, or is not tk-ckpt's")


def read_run(requests: Requests, root: Url) -> Version:
    """Return the head. If it lists nothing, a local run's uploaded folders take its place."""
    version = read_head(requests, root)
    if version is not None and version.head.checkpoints:
        return version
    # A listing has no checksum, and "no checkpoint" must be certain.
    names = requests.listing(root).folders
    while (again := requests.listing(root).folders) != names:
        names = again
    if version is None and any(map(SAVE.fullmatch, names)):
        if read_head(requests, root) is None:  # Or a job has just made its first save.
            raise _lost(root, "has been deleted")
        return read_run(requests, root)
    head, etag = version or (BucketHead(), None)
    taken = {*head.kept(), *head.dropped}
    uploaded = [name for name in names if step_of(name) is not None and name not in taken]
    return Version(replace(head, checkpoints=uploaded), etag)


def listed_folders(requests: Requests, url: Url) -> dict[int, Url]:
    """Return what a head lists for `ROOT`, or for `ROOT/superseded-N`, which is only a name."""
    aside = SUPERSEDED.fullmatch(url.name)
    root, number = (url.parent, int(aside[1])) if aside else (url, 0)
    head, _ = read_head(requests, root) or (BucketHead(), None)
    folders = dict(enumerate([head.checkpoints, *head.superseded])).get(number, [])
    return {step: root / folder for step, folder in by_step(folders).items()}


def files_of(requests: Requests, url: Url) -> Url | None:
    """Return the prefix that has a checkpoint's files now. None if a head has dropped it.

    `ROOT/step-N` names whichever save of that step the head lists.
    """
    step, parent = step_of(url.name), url.parent
    if step is None:
        return url
    if SAVE.fullmatch(parent.name):
        try:
            version = read_head(requests, parent.parent)
        except OSError:  # A save's own URL is how a run is rescued from a corrupt head.
            return url
        return None if version and f"{parent.name}/{url.name}" in version.head.dropped else url
    folders = listed_folders(requests, parent)
    return folders.get(step) if folders else url


def _lost(root: Url, how: str) -> OSError:
    return OSError(
        f"{root / HEAD} {how}. Put back an earlier version of it, or give the Checkpointer a new "
        f"prefix and fork the newest {root}/save-*/step-* into it."
    )
