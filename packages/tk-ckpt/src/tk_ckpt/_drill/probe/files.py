"""The files that a script writes below {dir}, apart from its checkpoints."""

import contextlib
import fnmatch
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

# Logs, and tk-log's records of the attempts. A restart is meant to change them.
_LOGS = ["*.log", "*.txt", "*.out", "*.tfevents.*", "tensorboard", "wandb", "*.superseded*"]
_LOGS += ["run.json", "config.json", "environment.json", "metrics.cuts.jsonl"]
_LEFT_OUT = [".*", "step-" + "[0-9]" * 9 + "*", "superseded-[0-9]*", "fingerprints.json"]
_MOST_WATCHED = 200  # Each is looked at in every step.


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def is_log(path: Path) -> bool:
    return _matches(path.name, _LOGS)


def files(root: Path) -> Iterator[Path]:
    """Yield all files but hidden ones and checkpoints. A folder of logs is yielded whole."""
    for folder, folders, names in os.walk(root):
        names += [name for name in folders if _matches(name, _LOGS)]
        folders[:] = sorted(name for name in folders if not _matches(name, _LEFT_OUT + _LOGS))
        yield from (Path(folder, name) for name in sorted(names) if not _matches(name, _LEFT_OUT))


def stamps(root: Path) -> dict[str, list[int]]:
    """Return the size and the modification time of each file that is no log."""
    found = {}
    for path in itertools.islice(itertools.filterfalse(is_log, files(root)), _MOST_WATCHED):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            found[str(path.relative_to(root))] = [status.st_size, status.st_mtime_ns]
    return found
