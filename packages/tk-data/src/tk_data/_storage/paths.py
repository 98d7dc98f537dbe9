"""Expands the `paths` argument of a dataset into files."""

import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tk_data._storage.reading import retried, store_of
from tk_data._storage.store import File

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Choose = Callable[[str, list[File]], list[File]]

_MOST_NAMES = 10**6
_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{}]*,[^{}]*)\}")


def expand(paths: Paths, choose: Choose) -> list[File]:
    """Return the files of a glob, a brace range or a folder, sorted, or those of a list of these.

    `choose(folder, files)` picks the data among all the files under a folder.
    """
    if isinstance(paths, Mapping):  # As the `data_files` of Hugging Face. Its keys are no paths.
        raise TypeError(f"paths is a mapping with the keys {list(paths)}; give one of its values.")
    if isinstance(paths, set | frozenset):
        paths = sorted(paths, key=str)
    items = [paths] if isinstance(paths, str) or not isinstance(paths, Iterable) else list(paths)
    if not (items := [item for item in items if not (isinstance(item, str) and item.isspace())]):
        raise ValueError("paths is empty; give at least one file, folder or glob.")
    groups = [_names(item) for item in items]
    # Looked up together, since a store may answer for all of them in one request.
    exact: dict[str, File | None] = {}
    names = sorted({n for group in groups for n in group if not (_is_glob(n) and "://" in n)})
    for _, same_store in itertools.groupby(names, lambda name: type(store_of(name))):
        urls = list(same_store)
        found = retried(urls[0], functools.partial(store_of(urls[0]).stat, urls))
        exact.update(zip(urls, found, strict=True))
    files: list[File] = []
    for group in groups:
        files += sorted({f for name in group for f in _files(name, exact.get(name), choose)})
    return files


def _names(item: object) -> list[str]:
    if not isinstance(item, str | os.PathLike):
        raise TypeError(f"paths must be a path, a URL or a list of these, but holds {item!r}.")
    # The lines of a list of shards keep their ends, and a BOM if Windows has saved it.
    if not (text := os.fspath(item).strip("\ufeff \t\r\n").removeprefix("file://")):
        raise ValueError("paths holds an empty string; give a file, a folder or a glob.")
    if "://" not in text:
        if lost := re.match(r"(s3|gs|hf|https?):/", text):
            raise ValueError(f"{text} lacks a slash after {lost[0]}; pass a str, not a Path.")
        text = os.path.expanduser(text)  # noqa: PTH111 - a Path would drop a last slash.
        if os.path.lexists(text):
            return [text]
    parts = _BRACES.split(text)
    choices = [_choices(part, text) if n % 2 else [part] for n, part in enumerate(parts)]
    _check_count(math.prod(map(len, choices)), text)
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _choices(inside: str, text: str) -> list[str]:
    if "," in inside:
        return inside.split(",")
    ends = inside.split("..")
    first, last = sorted(map(int, ends))
    _check_count(last - first + 1, text)
    padded = any(len(end) > 1 and end.startswith("0") for end in ends)
    return [str(n).zfill(max(map(len, ends)) * padded) for n in range(first, last + 1)]


def _check_count(count: int, text: str) -> None:
    if count > _MOST_NAMES:
        raise ValueError(f"{text} stands for {count:,} names; the limit is {_MOST_NAMES:,}.")


def _is_glob(name: str) -> bool:
    if name.startswith(("http://", "https://")):
        return "*" in name.partition("?")[0]
    return bool(re.search(r"[*?[]", name))


def _files(name: str, exact: File | None, choose: Choose) -> list[File]:
    if exact:
        return [exact]
    store, is_local = store_of(name), "://" not in name
    where = f" (the working folder is {Path.cwd()})" if is_local and name[0] != "/" else ""
    shown = name if name.isprintable() and " " not in name else repr(name)  # Stray spaces show.
    if _is_glob(name) and not (is_local and Path(name).is_dir()):
        if not (files := retried(name, lambda: store.glob(name))):
            raise FileNotFoundError(f"No file matches {shown}{where}.")
        return files
    if not (files := retried(name, lambda: store.walk(name))):
        raise FileNotFoundError(f"{shown} is neither a file nor a folder with files{where}.")
    return choose(name, files)
