"""Whole files: users' paths, bytes and JSON."""

import json
import os
import re
from pathlib import Path
from typing import Any

from tk_log._common.files import replace_file, retry
from tk_log._common.groups import rank_and_size

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):/")  # One slash, as Path collapses the two.


def local_path(path: str | os.PathLike[str]) -> Path:
    """Return a path that the user gave, unless it is a URL."""
    if url := _URL.match(os.fsdecode(path)):
        # The rest is not shown, since it may hold a password.
        raise ValueError(f"{url[1]}://... is a URL; tk-log needs a local or mounted file system.")
    return Path(path)


def read_file(path: Path) -> bytes:
    """Return a file's contents, or no bytes if there is no such file."""
    try:
        return retry(path, path.read_bytes)
    except FileNotFoundError:
        return b""


def write_json(path: Path, value: object) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    # A file name that is not UTF-8 holds lone surrogates, which become JSON's own escapes.
    replace_file(path, f"{text}\n".encode(errors="backslashreplace"), rank_and_size()[0])


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        value = json.loads(retry(path, path.read_bytes))
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}. Correct it there.") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value
