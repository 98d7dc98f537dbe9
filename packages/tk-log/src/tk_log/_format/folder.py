"""The names in a run folder, its format version and its lock. See docs/run-folder.md."""

import errno
import fcntl
import logging
from pathlib import Path
from typing import Any, BinaryIO

from tk_log._base.files import read_json

logger = logging.getLogger("tk.log")

FORMAT = 1

IDENTITY = "run.json"
CONFIG = "config.json"
ENVIRONMENT = "environment.json"
LOG = "train.log"
METRICS = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"
CUTS = "metrics.cuts.jsonl"
DAMAGED = "metrics.damaged.txt"
LOCK = ".run.lock"


def read_identity(directory: Path) -> dict[str, Any]:
    """Return what run.json holds, unless a later release wrote the folder."""
    identity = read_json(directory / IDENTITY)
    if (found := identity.get("format", FORMAT)) != FORMAT:
        raise ValueError(
            f"{directory} is a run folder of format {found!r}, and this release reads format "
            f"{FORMAT}; use the release that wrote it, or a later one."
        )
    return identity


def lock(directory: Path) -> BinaryIO:
    """Claim the folder until the returned file is closed or the process ends."""
    file = (directory / LOCK).open("ab", buffering=0)
    try:
        # Not flock: forked loader workers would inherit that, and outlive a killed parent.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            raise RuntimeError(
                f"Another live job is writing to {directory}. Stop it, or use another folder. "
                "To look at a running job, use read_metrics or `tk-log show`."
            ) from None
        logger.warning("Cannot lock %s (%s): start no second job in it.", directory, error)
    return file
