"""The files that a script writes as its results, apart from its checkpoints."""

import contextlib
import fnmatch
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

TABLES = (".jsonl", ".tsv", ".csv")
WEIGHTS = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors")
_SUFFIXES = (*TABLES, *WEIGHTS, ".json", ".npy")

_SKIPPED_FOLDERS = [".*", "step-[0-9]*", "superseded-[0-9]*", "tensorboard", "wandb"]
# What tk-log writes about the attempts, which is meant to differ after a restart.
_BOOKKEEPING = [
    ".*",
    "run.json",
    "config.json",
    "environment.json",
    "metrics.*.*",
    "*.superseded.*",
]
_MOST_WATCHED = 200  # Each is looked at in every step.


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def output_files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not _matches(name, _SKIPPED_FOLDERS))
        for name in sorted(names):
            if name.endswith(_SUFFIXES) and not _matches(name, _BOOKKEEPING):
                yield Path(folder, name)


def stamps(root: Path) -> dict[str, list[int]]:
    """Return the size and the modification time of each output."""
    found = {}
    for path in itertools.islice(output_files(root), _MOST_WATCHED):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            found[str(path.relative_to(root))] = [status.st_size, status.st_mtime_ns]
    return found
