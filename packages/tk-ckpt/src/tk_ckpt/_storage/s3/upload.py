"""Uploading a data file straight from the snapshot, in parallel parts."""

import functools
import io
from collections.abc import Callable
from typing import Any

from tk_ckpt._base.threads import run_all
from tk_ckpt._base.url import Url
from tk_ckpt._common.s3 import address
from tk_ckpt._common.s3_retries import StoreError, TransientError
from tk_ckpt._storage.s3.requests import THREADS, Requests

# An empty object with this suffix marks a multipart upload that is under way. Not every store can
# list uploads by prefix, so this is how a later writer finds the ones that a killed job has left.
MARKER = ".uploading"

_MIB = 1 << 20
_SMALLEST_PART, _USUAL_PART, _MAX_PARTS = 16 * _MIB, 64 * _MIB, 10_000
_TRIES = 3
# MinIO does not check the list of parts against its signature, so that may arrive garbled.
_BROKEN_UPLOAD = ("NoSuchUpload", "InvalidPart", "InvalidPartOrder", "MalformedXML")


def part_size(size: int) -> int:
    """Return the size of all parts but the last: small enough to keep every thread busy."""
    wanted = min(max(size // (2 * THREADS), _SMALLEST_PART), _USUAL_PART)
    return -(-max(wanted, -(-size // _MAX_PARTS)) // _MIB) * _MIB


class _Body(io.RawIOBase):
    """Memory as a file, which boto3 takes. `BytesIO` would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def read(self, size: int = -1) -> Any:
        chunk = self._data[self._position :][: size if size >= 0 else None]
        self._position += len(chunk)
        return chunk or b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def seekable(self) -> bool:
        return True


def upload(requests: Requests, url: Url, data: memoryview, meanwhile: Callable[[], None]) -> None:
    """Write an object under a key that nobody else uses, and call `meanwhile` during that."""
    if len(data) <= part_size(len(data)):
        meanwhile()
        requests.send("write", url, lambda s3: s3.put_object(**address(url), Body=_Body(data)))
        return
    marker, begun, upload_id = Url(url + MARKER), 0, ""
    requests.put(marker, b"")

    def begin(s3: Any) -> str:
        nonlocal begun
        begun += 1
        if found := s3.create_multipart_upload(**address(url)).get("UploadId"):
            return str(found)
        raise TransientError("the reply has no upload's id")

    for tries_left in reversed(range(_TRIES)):
        upload_id = upload_id or requests.send("write", url, begin)
        try:
            _upload_parts(requests, url, upload_id, data, meanwhile)
            break
        except StoreError as error:
            if error.code in _BROKEN_UPLOAD and requests.describe(url):  # Only the reply was lost.
                break
            if error.code not in _BROKEN_UPLOAD or not tries_left:
                raise
            upload_id = "" if error.code == "NoSuchUpload" else upload_id
    if begun > 1:
        abort_uploads(requests, url)
    requests.delete(marker)


def _upload_parts(
    requests: Requests, url: Url, upload_id: str, data: memoryview, meanwhile: Callable[[], None]
) -> None:
    size, which = part_size(len(data)), address(url) | {"UploadId": upload_id}
    parts: list[dict[str, Any]] = [{"PartNumber": n + 1} for n in range(-(-len(data) // size))]

    def send(part: dict[str, Any]) -> None:
        number = part["PartNumber"]
        chunk = data[(number - 1) * size : number * size]
        part["ETag"] = requests.send(
            "write", url, lambda s3: s3.upload_part(**which, PartNumber=number, Body=_Body(chunk))
        )["ETag"]

    jobs: list[Callable[[], None]] = [meanwhile, *(functools.partial(send, part) for part in parts)]
    run_all(lambda job: job(), jobs, THREADS, abandon=True)
    listed = which | {"MultipartUpload": {"Parts": parts}}
    requests.send("write", url, lambda s3: s3.complete_multipart_upload(**listed))


def abort_uploads(requests: Requests, url: Url) -> None:
    """Free the parts of a key's unfinished uploads, which no listing of objects shows."""

    def request(prefix: str, s3: Any) -> None:
        reply = s3.list_multipart_uploads(Bucket=address(url)["Bucket"], Prefix=prefix)
        for item in reply.get("Uploads", ()):
            if item.get("Key") == url.key and "UploadId" in item:
                s3.abort_multipart_upload(**address(url), UploadId=item["UploadId"])

    # MinIO lists uploads only by their whole key, and S3 Express only by their folder.
    for prefix in (url.key, f"{url.parent.key}/"):
        try:
            return requests.send("clean up", url, functools.partial(request, prefix))
        except StoreError as error:
            if not error.code or (error.code != "NoSuchUpload" and prefix != url.key):
                raise
