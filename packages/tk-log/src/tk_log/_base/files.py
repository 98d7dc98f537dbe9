"""Writes that leave a valid file behind after a kill, a full disk or a power cut."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any


def sync_path(path: Path) -> None:
    """Flush a file's contents, or the names in a folder, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Create a folder and its parents durably. Other processes may be doing the same."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync_path(folder.parent)


def write_json(path: Path, value: object) -> None:
    """Replace a file in one step."""
    partial = path.with_name(f".{path.name}.partial")
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    # A file name that is not UTF-8 holds lone surrogates, which become JSON's own escapes.
    partial.write_text(text + "\n", "utf-8", "backslashreplace")
    sync_path(partial)
    partial.replace(path)
    sync_path(path.parent)


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Mend it or delete it.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} does not hold a JSON object. Mend it or delete it.")
    return value


class AppendFile:
    """A file that grows by whole records.

    It has no buffer, so a kill loses nothing and a forked worker has nothing to write twice.
    """

    def __init__(self, path: Path) -> None:
        is_new = not path.exists()
        self._file = path.open("ab", buffering=0)
        self._path = path
        self._synced = False  # A killed writer may have left data in the page cache.
        if is_new:
            sync_path(path.parent)

    def __enter__(self) -> "AppendFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def write(self, data: bytes) -> None:
        """Append all of `data`, or none of it."""
        self._synced = False
        written = 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._path.stat().st_size - written)
            raise OSError(error.errno, error.strerror, str(self._path)) from None

    def truncate(self, size: int) -> None:
        self._file.truncate(size)
        self._synced = False
        self.sync()

    def sync(self) -> None:
        if not self._synced:
            os.fsync(self._file.fileno())
            self._synced = True

    def close(self) -> None:
        with self._file:
            self.sync()


def set_aside(path: Path, data: bytes) -> int:
    """Append `data` durably, and return the offset at which it starts.

    The caller removes it from its old place afterwards. If a kill came between the two, some or
    all of it is here already, and is not written twice.
    """
    with AppendFile(path) as file, path.open("rb") as reader:
        size = reader.seek(0, os.SEEK_END)
        reader.seek(max(0, size - len(data) - 1))
        end = reader.read() if size > len(data) else b"\n" + reader.read()
        first_line = data[: data.find(b"\n") + 1]
        for newline in (end.find(b"\n" + first_line), end.rfind(b"\n")):
            done = end[newline + 1 :]
            if newline >= 0 and data.startswith(done):
                file.write(data[len(done) :])
                return size - len(done)
        file.write(b"\n" + data)
        return size + 1
