"""Keeps `images/` to the files that the rows of metrics.jsonl refer to."""

import contextlib
import functools
from pathlib import Path

from tk_log._base.files import make_folder, retrying, status, sync_folder, write_file
from tk_log._format.folder import IMAGES, SUPERSEDED_IMAGES
from tk_log._format.media import IMAGE, OWN_NAME, image_name
from tk_log._format.rows import decode_all


def store_image(path: Path, png: bytes) -> None:
    if not status(path):
        make_folder(path.parent)
        write_file(path, png)


def sort_images(directory: Path, lines: list[bytes]) -> None:
    """Move aside the images that none of these rows has, and bring back those that one has."""
    live, aside = directory / IMAGES, directory / SUPERSEDED_IMAGES
    present, replaced = _names(live), _names(aside)
    if not present and not replaced:
        return
    rows = decode_all(line for line in lines if IMAGE.encode() in line)
    wanted = {image_name(value) for _, row in rows for value in (row or {}).values()}
    for names, source, target in [
        (present - wanted, live, aside),
        (replaced & wanted, aside, live),
    ]:
        if names:
            make_folder(target)
            for name in names:
                # NFS may report a failure, and have renamed the file all the same.
                with contextlib.suppress(FileNotFoundError):
                    retrying(source, functools.partial((source / name).replace, target / name))
            sync_folder(target)


def _names(folder: Path) -> set[str]:
    """Return the files that a Run has put in a folder. The script may keep its own there."""
    if not status(folder):
        return set()
    return retrying(
        folder, lambda: {p.name for p in folder.iterdir() if OWN_NAME.fullmatch(p.name)}
    )
