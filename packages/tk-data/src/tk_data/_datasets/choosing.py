"""Mistakes in choosing a dataset's files, which would otherwise show only in a model's quality."""

import os
import re
from collections.abc import Hashable, Iterable

from tk_data._storage.store import File

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])")


def refuse_splits(folder: str, files: list[File]) -> None:
    """Raise if the files under a folder are training data and held-out data, by their names."""
    shared = os.path.commonprefix([file.url for file in files]).rfind("/") + 1  # noqa: RUF071
    names = {file.url: file.url[shared:].lower() for file in files}
    held_out = {url for url, name in names.items() if _HELD_OUT.search(name)}
    training = {url for url, name in names.items() if "train" in name} - held_out
    if training and held_out:
        raise ValueError(
            f"{folder} holds several splits, such as {min(training)} and {min(held_out)}. "
            "Choose with a glob."
        )


def describe_copies(contents: Iterable[tuple[str, Hashable]]) -> list[str]:
    """Return a warning if two URLs have equal contents. One that is listed twice is meant so."""
    first: dict[Hashable, str] = {}
    for url, identity in contents:
        if (other := first.setdefault(identity, url)) != url:
            return [
                f"{other} and {url} seem to hold the same samples, which then come twice in each "
                "epoch. If one is a copy or a link, leave it out."
            ]
    return []


def describe_empty(file: File) -> str:
    return (
        f"{file.url} has 0 bytes and is read as having no samples. If it should have some, its "
        "download or its writer failed."
    )
