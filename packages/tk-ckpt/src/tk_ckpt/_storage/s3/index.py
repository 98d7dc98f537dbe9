"""Which checkpoints a prefix holds, and where their files are."""

import itertools
import re
import time
from dataclasses import replace
from typing import NamedTuple

from tk_ckpt._base.url import Url
from tk_ckpt._format.head import HEAD, MAX_BYTES, SAVE, BucketHead, by_step, parse_head
from tk_ckpt._storage.names import step_of
from tk_ckpt._storage.s3.requests import Requests, pauses

_READS = 6  # Of a head that fails its checksum, as a reply can be changed on its way.


class Version(NamedTuple):
    head: BucketHead
    etag: str | None  # None if there is no head.json yet.


def read_head(requests: Requests, root: Url) -> Version | None:
    for pause in itertools.islice(pauses(), _READS):
        if (found := requests.get(root / HEAD, MAX_BYTES)) is None:
            return None
        if (head := parse_head(found[0], root / HEAD)) is not None:
            return Version(head, found[1].etag)
        time.sleep(pause)
    raise OSError(
        f"{root / HEAD} is corrupt, or is not tk-ckpt's. Put back an earlier version of it, or "
        f"give the Checkpointer a new prefix and fork the newest {root}/save-*/step-* into it."
    )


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
        if (version := read_head(requests, root)) is None:
            raise OSError(
                f"{root} has save-* folders, but its {HEAD} has been deleted. Put it back, or "
                f"give the Checkpointer a new prefix and fork the newest {root}/save-*/step-* "
                "into it. To start afresh, delete the whole prefix."
            )
        return read_run(requests, root)
    head, etag = version or (BucketHead(), None)
    taken = {*head.kept(), *head.dropped}
    uploaded = [name for name in names if step_of(name) is not None and name not in taken]
    return Version(replace(head, checkpoints=uploaded), etag)


def superseded_folders(requests: Requests, url: Url) -> dict[int, Url]:
    """Return the checkpoints that `ROOT/superseded-N` stands for. They are not moved there."""
    found = re.fullmatch(r"superseded-([1-9][0-9]{0,8})", url.name)
    if found is None or (version := read_head(requests, url.parent)) is None:
        return {}
    folders = dict(enumerate(version.head.superseded, 1)).get(int(found[1]), [])
    return {step: url.parent / folder for step, folder in by_step(folders).items()}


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
    if aside := superseded_folders(requests, parent):
        return aside.get(step)
    version = read_head(requests, parent)
    if version is None or not version.head.checkpoints:
        return url
    folder = by_step(version.head.checkpoints).get(step)
    return None if folder is None else parent / folder
