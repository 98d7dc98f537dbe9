"""Reads and writes that bear a kill, a full disk, a power cut and a flaky network file system."""

import contextlib
import errno
import json
import logging
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from tk_log._base.ranks import rank_and_size

logger = logging.getLogger("tk.log")

T = TypeVar("T")

PASSING_ERRORS = (errno.ESTALE, errno.EIO)
_RETRY_DELAYS = [0.1 * 2**attempt for attempt in range(8)]  # 25 s in all.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):/")  # One slash, as Path collapses the two.


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return a path that the user gave, unless it is a URL."""
    if url := _URL.match(os.fsdecode(path)):
        # The rest is not shown, since it may hold a password.
        raise ValueError(
            f"{url[1]}://... is a URL, and tk-log reads and writes only local files. Give a path "
            "on a local or mounted file system."
        )
    return Path(path)


def retrying(path: Path, action: Callable[[], T]) -> T:
    """Run an action that may be repeated, again after a passing error. Errors name the path."""
    delays = list(_RETRY_DELAYS)
    while True:
        try:
            return action()
        except OSError as error:
            if error.errno not in PASSING_ERRORS or not delays:
                if error.errno and error.filename is None:
                    error.filename = str(path)
                raise
            if len(delays) == len(_RETRY_DELAYS):
                logger.warning(
                    "%s: %s. Trying again for up to %.0f s.", path, error.strerror, sum(delays)
                )
        time.sleep(delays.pop(0))


def status(path: Path) -> os.stat_result | None:
    """Return `path.stat()`, or None if there is no such file."""
    try:
        return retrying(path, path.stat)
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_file(path: Path) -> bytes:
    """Return a file's contents, or no bytes if there is no such file."""
    try:
        return retrying(path, path.read_bytes)
    except FileNotFoundError:
        return b""


def fsync(descriptor: int) -> None:
    """Flush to disk, on a file system that can."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def sync_folder(path: Path) -> None:
    """Flush the names in a folder to disk."""

    def sync() -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fsync(descriptor)
        finally:
            os.close(descriptor)

    with contextlib.suppress(PermissionError):  # A parent may allow writing and not listing.
        retrying(path, sync)


def refuse_dangling_link(path: Path) -> None:
    for link in (path, *path.parents):
        if status(link):
            return
        if os.path.islink(link):  # noqa: PTH114 (unlike Path's, it bears a passing error)
            # Making the target would start the run afresh where a disk is merely not mounted.
            raise FileNotFoundError(
                f"{link} is a dangling symbolic link: {link.readlink()} does not exist. "
                "Mount or make that, or remove the link."
            )


def make_folder(path: Path) -> None:
    """Create a folder and its parents durably. Other processes may be doing the same."""
    refuse_dangling_link(path)
    missing = [folder for folder in (path, *path.parents) if not status(folder)]
    try:
        retrying(path, lambda: path.mkdir(parents=True, exist_ok=True))
    except FileExistsError as error:
        error.strerror = "A file is in the way of the folder"
        raise
    for folder in missing:
        sync_folder(folder.parent)


def write_file(path: Path, data: bytes) -> None:
    """Replace a file atomically."""
    partial = path.with_name(f".{path.name}.{rank_and_size()[0]}.partial")

    def write() -> None:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            fsync(file.fileno())
        partial.replace(path)

    try:
        retrying(path, write)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    sync_folder(path.parent)


def write_json(path: Path, value: object) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    # A file name that is not UTF-8 holds lone surrogates, which become JSON's own escapes.
    write_file(path, f"{text}\n".encode(errors="backslashreplace"))


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        value = json.loads(retrying(path, path.read_bytes))
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Correct it there.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value
