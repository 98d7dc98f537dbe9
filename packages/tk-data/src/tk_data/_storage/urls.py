"""Every other URL, through fsspec and its configuration."""

import functools
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from tk_data._common.extras import require
from tk_data._common.s3_credentials import isolate_random, process_lock
from tk_data._storage.retries import retry
from tk_data._storage.store import DataError, File, changed, is_hidden

_REQUEST_BYTES = 2**24
# What the file systems call a file's checksum or time, the most telling first.
_VERSIONS = "ETag etag md5Hash blob_id generation mtime Last-Modified last_modified updated created"

# A forked worker must not free its parent's: closing their sockets would take them off the event
# loop of the parent too, whose next request would then hang.
_asynchronous: set[Any] = set()


class _Place(NamedTuple):
    system: Any
    path: str
    rename: tuple[str, str] = ("", "")  # From how paths begin to how their URLs do.


class Urls:
    def stat(self, urls: list[str]) -> list[File | None]:
        return [_stat(url) for url in urls]

    def glob(self, pattern: str) -> list[File]:
        system, path, _ = place = _open(pattern)
        fixed = re.split(r"[*?[]", path)[0].rfind("/")
        if pattern.startswith("hf://") and "/" in path[fixed + 1 :]:
            system.find(path[:fixed])  # Or an older client makes an API request for each folder.
        found = system.glob(path, detail=True)  # As in a shell, no wildcard may match a dot.
        return _files(place, {n: i for n, i in found.items() if "/." not in n[fixed:]})

    def walk(self, folder: str) -> list[File]:
        system, path, _ = place = _open(folder)
        found = system.find(path, detail=True)
        return _files(place, {n: i for n, i in found.items() if not is_hidden(n[len(path) :])})

    def chunks(self, file: File, start: int, stop: int) -> Iterator[bytes]:
        (system, path, _), options = _open(file.url), {}
        if file.url.startswith("hf://"):
            with process_lock():  # Threads that start together then share one listing.
                if _file(file.url, system.info(path)) != file:  # A spawned worker may see a push.
                    raise changed(file)
            options = {"cache_type": "none"}  # Or it reads 5 MiB ahead.
        while start < stop:
            end = min(stop, start + _REQUEST_BYTES)
            data = system.cat_file(path, start, end, **options)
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
        reply = getattr(error, "response", None)
        if isinstance(status := getattr(error, "status", getattr(reply, "status_code", None)), int):
            return status >= 500 or status in (408, 429)
        lasting = FileNotFoundError, PermissionError, ImportError, ValueError, NotImplementedError
        return not isinstance(error, lasting)


def _open(url: str) -> _Place:
    if url.startswith("hf://"):
        return _open_on_hub(url.removeprefix("hf://").rstrip("/"))
    fsspec = require("fsspec", "fsspec", f"Reading {url}")
    asyn: Any = sys.modules.get("fsspec.asyn")
    if asyn and asyn.iothread[0] and not asyn.iothread[0].is_alive():
        # After a fork, fsspec before 2025.3.2, which `datasets` may pin, waits for a lost thread.
        asyn.loop[0] = asyn.iothread[0] = asyn._lock = None
    system, path = fsspec.core.url_to_fs(url)
    if system.async_impl and system not in _asynchronous:
        _asynchronous.add(system)
        isolate_random("aiobotocore", "aiohttp", "botocore", "gcsfs")
    return _Place(system, path)


def _open_on_hub(path: str) -> _Place:
    """Stay with the commit that this process saw first, so that a push changes no job's data."""
    hub = require("huggingface_hub", "fsspec", f"Reading hf://{path}")
    with process_lock():
        system = _hub_system(hub, hub.constants.ENDPOINT)
        if not hasattr(found := system.resolve_path(path), "revision"):  # A bucket has no commits.
            return _Place(system, path)
        commit = _commit(hub, system, found.repo_id, found.repo_type, found.revision)
    root = path.removesuffix(found.path_in_repo).rstrip("/")
    pinned = f"{root.partition('@')[0]}@{commit}" if commit else root
    return _Place(system, path.replace(root, pinned, 1), (pinned, root))


@functools.cache
def _hub_system(hub: Any, endpoint: str) -> Any:
    """Threads and forked workers share it and its listings, since the hub limits API requests."""
    return hub.HfFileSystem(endpoint=endpoint, skip_instance_cache=True)


@functools.cache
def _commit(hub: Any, system: Any, name: str, kind: str, revision: str) -> Any:
    api = hub.HfApi(system.endpoint, system.token)
    return api.repo_info(name, repo_type=kind, revision=revision, expand=["sha"]).sha


def _files(place: _Place, listing: dict[str, Any]) -> list[File]:
    urls = {
        place.system.unstrip_protocol(name.replace(*place.rename, 1)): info
        for name, info in listing.items()
        if info["type"] == "file" and not name.endswith("/")
    }
    files = (_stat(url) if i["size"] is None else _file(url, i) for url, i in urls.items())
    return [file for file in files if file]


def _stat(url: str) -> File | None:
    def request() -> Any:
        try:
            system, path, _ = _open(url)
            if not url.startswith("hf://"):
                system.invalidate_cache(path)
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
    version = next((info[name] for name in _VERSIONS.split() if info.get(name)), "")
    return File(url, info["size"], str(version))
