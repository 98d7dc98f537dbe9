"""Objects in S3 and in stores that speak its protocol, through boto3 and its configuration."""

import contextlib
import fnmatch
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tk_data._base.extras import require
from tk_data._storage.retries import retry
from tk_data._storage.store import CHUNK, DataError, File, changed, is_hidden

T = TypeVar("T")

_TIMEOUT_SECONDS = 20.0
# For more names than this, one listing is cheaper than a request for each.
_MOST_HEADS = 4
_LOCKS: dict[int, threading.Lock] = {}


class S3:
    def stat(self, urls: list[str]) -> list[File | None]:
        prefix = os.path.commonprefix(urls)  # noqa: RUF071 - S3 lists by any prefix.
        if len(urls) > _MOST_HEADS and _split(prefix)[1]:
            with contextlib.suppress(PermissionError):  # Some buckets allow reading only.
                listed = {file.url: file for file in _list(prefix)}
                return [listed.get(url) for url in urls]
        return [_head(url) for url in urls]

    def glob(self, pattern: str) -> list[File]:
        prefix = re.split(r"[*?[]", pattern)[0]
        parts = pattern.split("/")
        return [file for file in _list(prefix) if _matches(file.url.split("/"), parts)]

    def walk(self, folder: str) -> list[File]:
        prefix = folder.rstrip("/") + "/"
        return [file for file in _list(prefix) if not is_hidden(file.url[len(prefix) :])]

    def chunks(self, file: File, start: int, stop: int) -> Iterator[bytes]:
        bucket, key = _split(file.url)
        # For a whole object, boto3 also checks the checksum that it was uploaded with.
        span = {} if stop - start == file.size else {"Range": f"bytes={start}-{stop - 1}"}
        with _translated(file):
            reply = _client().get_object(Bucket=bucket, Key=key, IfMatch=file.version, **span)
        with contextlib.closing(reply["Body"]) as body:
            if (length := reply.get("ContentLength", stop - start)) != stop - start:
                raise ConnectionError(f"the reply has {length} bytes instead of {stop - start}")
            try:
                while chunk := body.read(CHUNK):
                    yield chunk
            except _import("botocore.exceptions").FlexibleChecksumError as error:
                # Not transient: going on from here would keep the bytes that were wrong.
                raise DataError(f"{file.url} arrived corrupt: {error}") from error

    def is_transient(self, error: Exception) -> bool:
        errors, urllib3 = _import("botocore.exceptions"), _import("urllib3.exceptions")
        if isinstance(error, errors.ClientError):
            status, code = _status(error), error.response.get("Error", {}).get("Code")
            return status >= 500 or status in (408, 429) or code == "RequestTimeout"
        kinds = errors.ConnectionError, errors.HTTPClientError, errors.IncompleteReadError
        unparsed = _import("botocore.parsers").ResponseParserError
        return isinstance(
            error, (*kinds, unparsed, urllib3.HTTPError, ConnectionError, TimeoutError)
        )


def get(url: str) -> bytes:
    """Return a small object whole."""
    bucket, key = _split(url)
    return bytes(_request(url, lambda: _client().get_object(Bucket=bucket, Key=key)["Body"].read()))


def put(url: str, data: bytes) -> None:
    bucket, key = _split(url)
    _request(url, lambda: _client().put_object(Bucket=bucket, Key=key, Body=data))


def delete(url: str) -> None:
    _look_up(url, "delete_object", Key=_split(url)[1])


def _import(module: str) -> Any:
    return require(module, "s3", "Reading from s3://")


def _client() -> Any:
    settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    # A lock for each process, since a fork may copy one that is held.
    with _LOCKS.setdefault(pid := os.getpid(), threading.Lock()):
        return _make_client(pid, tuple(settings))


@functools.lru_cache(4)
def _make_client(pid: int, settings: object) -> Any:
    """The arguments are the cache's key: a forked process must not use its parent's sockets."""
    session = _import("botocore.session").get_session()
    session.register_component("data_loader", _descriptions())
    config = _import("botocore.config").Config(
        connect_timeout=_TIMEOUT_SECONDS,
        read_timeout=_TIMEOUT_SECONDS,
        max_pool_connections=32,
        # boto3's retries leave out a broken body, and draw from Python's global generator.
        retries={"total_max_attempts": 1, "mode": "standard"},
    )
    return _import("boto3").session.Session(botocore_session=session).client("s3", config=config)


@functools.cache
def _descriptions() -> Any:
    """Parsing S3's API takes most of the time to make a client, so workers inherit the result."""
    return _import("botocore.loaders").create_loader()


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))


@contextlib.contextmanager
def _translated(file: File) -> Iterator[None]:
    """Raise the built-in error for a refusal that no retry will change."""
    errors = _import("botocore.exceptions")
    try:
        yield
    except errors.NoCredentialsError as error:
        raise PermissionError(f"Cannot access {file.url}: boto3 finds no credentials.") from error
    except errors.ClientError as error:
        if (status := _status(error)) in (412, 416):
            raise changed(file) from error
        if kind := {403: PermissionError, 404: FileNotFoundError}.get(status):
            raise kind(f"Cannot access {file.url}: {error}") from error
        raise


def _request(url: str, call: Callable[[], T]) -> T:
    return retry(S3(), url, _translated(File(url, 0, ""))(call))


def _look_up(url: str, method: str, **arguments: str) -> Any:
    return _request(url, lambda: getattr(_client(), method)(Bucket=_split(url)[0], **arguments))


def _head(url: str) -> File | None:
    if (key := _split(url)[1]) and not key.endswith("/"):
        with contextlib.suppress(FileNotFoundError):
            reply = _look_up(url, "head_object", Key=key)
            return File(url, reply["ContentLength"], reply["ETag"])
    return None


def _list(prefix: str) -> list[File]:
    bucket, key = _split(prefix)
    files, arguments = [], {"Prefix": key}
    while True:
        page = _look_up(prefix, "list_objects_v2", **arguments)
        files += [
            File(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry["ETag"])
            for entry in page.get("Contents", ())
            if not entry["Key"].endswith("/")
        ]
        if not page["IsTruncated"]:
            return files
        arguments["ContinuationToken"] = page["NextContinuationToken"]


def _matches(names: list[str], patterns: list[str]) -> bool:
    """Match the parts of a key as `glob.glob` would those of a path."""
    if not (names and patterns):
        return not names and patterns in ([], ["**"])
    hidden = names[0].startswith(".")
    if patterns[0] == "**":
        return _matches(names, patterns[1:]) or (not hidden and _matches(names[1:], patterns))
    if hidden and not patterns[0].startswith("."):
        return False
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])
