"""Every other URL, through fsspec and its configuration."""

import re
from collections.abc import Iterator
from typing import Any

from tk_data._base.extras import require
from tk_data._storage.retries import retry
from tk_data._storage.store import DataError, File, changed, is_hidden

_REQUEST_BYTES = 2**24
# What the file systems call a file's checksum or time, the most telling first.
_VERSIONS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "Last-Modified", "last_modified")


class Urls:
    def stat(self, urls: list[str]) -> list[File | None]:
        return [_stat(url) for url in urls]

    def glob(self, pattern: str) -> list[File]:
        system, path = _open(pattern)
        found = system.glob(path, detail=True)
        fixed = re.split(r"[*?[]", path)[0].rfind("/")  # As in a shell, no wildcard matches a dot.
        return _files(system, {n: i for n, i in found.items() if "/." not in n[fixed:]})

    def walk(self, folder: str) -> list[File]:
        system, path = _open(folder)
        found = system.find(path, detail=True)
        return _files(system, {n: i for n, i in found.items() if not is_hidden(n[len(path) :])})

    def chunks(self, file: File, start: int, stop: int) -> Iterator[bytes]:
        system, path = _open(file.url)
        while start < stop:
            end = min(stop, start + _REQUEST_BYTES)
            data = system.cat_file(path, start, end)
            if len(data) == file.size:  # Simple HTTP servers ignore the range.
                data = data[start:stop]
            elif len(data) != end - start:
                if _stat(file.url) != file:
                    raise changed(file)
                raise ConnectionError(f"the reply has {len(data)} bytes instead of {end - start}")
            start += len(data)
            yield data

    def is_transient(self, error: Exception) -> bool:
        # Each file system has errors of its own, so name those that cannot pass.
        if isinstance(status := getattr(error, "status", None), int):
            return status >= 500 or status in (408, 429)
        lasting = FileNotFoundError, PermissionError, ImportError, ValueError, NotImplementedError
        return not isinstance(error, lasting)


def _open(url: str) -> tuple[Any, str]:
    fsspec = require("fsspec", "fsspec", f"Reading {url}")
    system, path = fsspec.core.url_to_fs(url)
    return system, path


def _files(system: Any, listing: dict[str, Any]) -> list[File]:
    urls = {system.unstrip_protocol(n): i for n, i in listing.items() if i["type"] == "file"}
    files = (_stat(url) if i["size"] is None else _file(url, i) for url, i in urls.items())
    return [file for file in files if file]


def _stat(url: str) -> File | None:
    def request() -> Any:
        system, path = _open(url)
        try:
            return system.info(path)
        except FileNotFoundError as error:
            # fsspec's HTTP client reports every failure in this way.
            cause = error.__cause__
            if url.startswith("http") and cause and getattr(cause, "status", None) != 404:
                raise cause from None
            return None

    info = retry(Urls(), url, request)
    # An HTTP server gives a page of links for a folder.
    if info is None or info["type"] != "file" or info.get("mimetype") == "text/html":
        return None
    if info["size"] is None:
        raise DataError(f"The server does not tell the size of {url}; download the file first.")
    return _file(url, info)


def _file(url: str, info: dict[str, Any]) -> File:
    version = next((info[name] for name in _VERSIONS if info.get(name)), "")
    return File(url, info["size"], str(version))
