"""Expands the `paths` argument of a dataset into files."""

import functools
import glob
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from tk_data._storage.reading import store_of
from tk_data._storage.retries import retry
from tk_data._storage.store import File

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_MOST_NAMES = 10**6


class Listing(NamedTuple):
    """All the files under a folder, or all that match a glob."""

    name: str
    files: list[File]
    is_folder: bool


Choose = Callable[[Listing], list[File]]


def expand(paths: Paths, choose: Choose) -> tuple[list[File], frozenset[str]]:
    """Return the files of a glob, a brace range or a folder, sorted, or those of a list of these.

    `choose` picks the data in a listing. The second result is the `parts` that all paths share.
    """
    if isinstance(paths, Mapping):  # As the `data_files` of Hugging Face. Its keys are no paths.
        raise TypeError(f"paths is a mapping with the keys {list(paths)}; give one of its values.")
    if isinstance(paths, set | frozenset):
        paths = sorted(paths, key=str)
    items = [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else list(paths)
    if not (items := [item for item in items if not (isinstance(item, str) and item.isspace())]):
        raise ValueError("paths is empty; give at least one file, folder or glob.")
    groups: list[set[File]] = [set() for _ in items]
    names = ((group, *n) for group, item in zip(groups, items, strict=True) for n in _names(item))
    # A store may answer for many names in one request, but a wrong range should fail at once.
    size, shared = 64, None
    while batch := list(itertools.islice(names, size)):
        found = look_up(real + rest for _, real, rest in batch if not _has_wildcard(rest))
        for group, real, rest in batch:
            file = found.get(real + rest)
            group.update([file] if file else _list(real, rest, choose))
            shared = parts(real + rest) if shared is None else shared & parts(real + rest)
        size *= 32
    return [file for group in groups for file in sorted(group)], shared or frozenset()


def parts(name: str) -> frozenset[str]:
    """Return the names of the folders on the way to a path, and its own."""
    return frozenset(
        (name if "://" in name or name[0] == "/" else f"{Path.cwd()}/{name}").split("/")
    )


def _names(item: str | os.PathLike[str]) -> Iterator[tuple[str, str]]:
    """Yield each name in two parts: one that exists, and so is no pattern, and the rest."""
    # The lines of a list of shards keep their ends, and a BOM if Windows has saved it.
    if not (text := os.fspath(item).strip("\ufeff \t\r\n").removeprefix("file://")):
        raise ValueError("paths holds an empty string; give a file, a folder or a glob.")
    real = ""
    if "://" not in text:
        if lost := re.match(r"(s3|gs|hf|https?):/", text):
            raise ValueError(f"{text} lacks a slash after {lost[0]}; pass a str, not a Path.")
        real = text = os.path.expanduser(text)  # noqa: PTH111 - a Path would drop a last slash.
        while real and not os.path.lexists(real):
            real = os.path.dirname(real)  # noqa: PTH120
    rest = text[len(real) :]
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", rest)
    if (count := math.prod(abs(int(a) - int(b)) + 1 for a, b in ranges)) > _MOST_NAMES:
        raise ValueError(f"{text} stands for {count:,} names; the limit is {_MOST_NAMES:,}.")
    try:
        return ((real, name) for name in braceexpand(rest, escape=False))
    except ValueError:  # A brace without its partner is a real character.
        return iter([(real, rest)])


def _has_wildcard(text: str) -> bool:
    if text.startswith(("http://", "https://")):
        text = text.partition("?")[0]
    return "*" in text or "?" in text


def look_up(names: Iterable[str]) -> dict[str, File | None]:
    found: dict[str, File | None] = {}
    for _, same_store in itertools.groupby(sorted({*names}), lambda name: type(store_of(name))):
        store = store_of((urls := list(same_store))[0])
        files = retry(store, urls[0], functools.partial(store.stat, urls))
        found.update(zip(urls, files, strict=True))
    return found


def _list(real: str, rest: str, choose: Choose) -> list[File]:
    store = store_of(name := real + rest)
    if not _has_wildcard(rest) and (files := retry(store, name, lambda: store.walk(name))):
        return choose(Listing(name, files, is_folder=True))
    shown = repr(name if "://" in name else str(Path.cwd() / name))  # Stray spaces show.
    if not (_has_wildcard(rest) or "[" in rest):
        raise FileNotFoundError(f"{shown} is neither a file nor a folder with files.")
    # Brackets are real characters as far into the name as files bear that out.
    for real_brackets in reversed(range(rest.count("[") + 1)):
        pattern = glob.escape(real) + rest.replace("[", "[[]", real_brackets)
        for below in "", "/**/*":  # Spark's `out/*` may match only its markers and its folders.
            files = retry(store, name, functools.partial(store.glob, pattern + below))
            if files and (chosen := choose(Listing(name, files, is_folder=False))):
                return chosen
    raise FileNotFoundError(f"No file matches {shown}.")
