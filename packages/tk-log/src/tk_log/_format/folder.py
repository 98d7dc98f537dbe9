"""The names in a run folder, and its format version."""

from pathlib import Path
from typing import Any

from tk_log._base.files import read_json

FORMAT = 3

IDENTITY = "run.json"
CONFIG = "config.json"
ENVIRONMENT = "environment.json"
LOG = "train.log"
METRICS = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"
CUTS = "metrics.cuts.jsonl"
DAMAGED = "metrics.damaged.txt"
IMAGES = "images"
SUPERSEDED_IMAGES = "images.superseded"
LOCK = ".run.lock"


def read_identity(directory: Path) -> dict[str, Any]:
    """Return what run.json holds, unless a later release wrote the folder."""
    identity = read_json(directory / IDENTITY)
    if (found := identity.get("format", FORMAT)) not in range(1, FORMAT + 1):
        raise ValueError(
            f"{directory} is a run folder of format {found!r}, and this release reads formats 1 "
            f"to {FORMAT}; use the release that wrote it, or a later one."
        )
    return identity
