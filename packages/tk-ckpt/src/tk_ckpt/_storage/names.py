"""The names of a checkpoint's folder and files, which are the same in every store."""

import functools
import re

FINGERPRINTS, MAX_FINGERPRINT_BYTES = "fingerprints.json", 1 << 20


def folder_name(step: int) -> str:
    return f"step-{step:09d}"


@functools.lru_cache(maxsize=1 << 16)  # Each save lists all the checkpoints that are kept.
def step_of(name: str) -> int | None:
    found = re.fullmatch(r"step-([0-9]{9,19})", name)
    return int(found[1]) if found and folder_name(int(found[1])) == name else None
