"""Requests to S3 and to stores that speak its protocol, and which of their errors may pass."""

import contextlib
import functools
import http.client
import math
import os
import urllib.parse
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from . import s3_credentials as credentials
from .s3_credentials import module
from .s3_retries import Backoff, StoreError, TransientError

T = TypeVar("T")

_REJECTIONS = {
    "InvalidAccessKeyId": "the store does not know the access key",
    "SignatureDoesNotMatch": "the secret key does not belong to the access key",
    **dict.fromkeys(["ExpiredToken", "TokenRefreshRequired"], "the credentials have expired"),
    **dict.fromkeys(["InvalidToken", "InvalidTokenId"], "the session token is invalid or expired"),
}
_NO_CREDENTIALS = (
    "boto3 finds no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
    "or give the machine a role"
)
_PERMISSIONS = {
    "read": "s3:GetObject and s3:ListBucket",
    "list": "s3:ListBucket",
    "write": "s3:PutObject",
    "delete": "s3:DeleteObject",
    "clean up": "s3:ListBucketMultipartUploads and s3:AbortMultipartUpload",
}
_TRANSIENT = {
    *("SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded"),
    *("RequestTimeout", "IncompleteBody", "InternalError", "IDPCommunicationError"),
    *("BadDigest", "XAmzContentSHA256Mismatch", "XAmzContentChecksumMismatch"),  # A flipped byte.
}

_answered: set[str] = set()  # The settings that are known to lead to a store.


class Item(NamedTuple):
    size: int
    etag: str


class Listing(NamedTuple):
    files: dict[str, Item]
    folders: list[str]


class Client:
    """It holds no connection, so it can be pickled, or used after a fork."""

    silence = 60.0  # Seconds after which a request that gets no byte has failed.
    tries = math.inf

    def seconds(self) -> float:
        """Return for how long to go on trying a request that has just failed."""
        return math.inf

    def send(self, action: str, url: str, request: Callable[[Any], T]) -> T:
        """Call `attempt`, and call it again after a TransientError."""
        backoff = Backoff()
        while True:
            try:
                return self.attempt(action, url, request)
            except TransientError as error:
                backoff.failed(f"{action} {url}", error, self.tries, self.seconds())

    def attempt(self, action: str, url: str, request: Callable[[Any], T]) -> T:
        """Call `request` with a boto3 client, and again with new credentials if they are rejected.

        The errors never quote the store's own message, which can hold a key.
        """
        module("boto3")
        settings, used, cannot = credentials.settings(), None, f"Cannot {action} {url}"
        for _ in range(2):
            try:
                used = credentials.current(settings, used)
            except Exception as error:
                raise _look_up_failure(error, cannot) from None
            rejection = _NO_CREDENTIALS
            if not used.keys and action not in ("read", "list"):
                continue  # A bucket that strangers can write to must not get a checkpoint.
            with credentials.process_lock():
                s3 = _client(os.getpid(), settings, used.keys, self.silence)
            try:
                result = request(s3)
                _answered.add(settings)
                return result
            except Exception as error:
                status, code = _answer(error)
                if used.keys and code in _REJECTIONS:
                    rejection = f"{_REJECTIONS[code]} ({code}); renew the credentials"
                elif used.keys or status not in (401, 403):
                    raise _failure(error, action, cannot, s3) from None
        assert used is not None
        if used.may_change:
            raise TransientError(rejection)
        raise PermissionError(f"{cannot}: {rejection}.")

    def get(self, url: str, limit: int) -> tuple[bytes, Item] | None:
        """Return an object's first `limit` bytes, and describe it. None if it is surely missing."""

        def request(s3: Any) -> tuple[bytes, Item]:
            reply = s3.get_object(**address(url), Range=f"bytes=0-{limit - 1}")
            with contextlib.closing(reply["Body"]) as body:
                data = body.read(limit if reply["ContentLength"] > limit else None)
                return data, Item(whole_size(reply), reply["ETag"])

        try:
            return self.send("read", url, request)
        except StoreError as error:
            if error.code not in ("NoSuchKey", "InvalidRange"):  # An empty object has no range.
                raise
            return None if error.code == "NoSuchKey" else (b"", Item(0, ""))

    def describe(self, url: str) -> Item | None:
        """A HEAD would not do: its errors do not say what is missing, or that a token expired."""
        found = self.get(url, 1) if address(url)["Key"] else None
        return None if found is None else found[1]

    def put(self, url: str, data: bytes, **conditions: str) -> str | None:
        """Write an object and return its ETag, or None if a condition does not hold."""

        def request(s3: Any) -> str:
            return str(s3.put_object(**address(url), Body=data, **conditions)["ETag"])

        try:
            return self.send("write", url, request)
        except StoreError as error:
            if not conditions or error.code not in ("PreconditionFailed", "NoSuchKey"):
                raise
            return None

    def delete(self, url: str) -> None:
        # One key at a time: a bulk delete needs a checksum, and stores disagree on which.
        try:
            self.send("delete", url, lambda s3: s3.delete_object(**address(url)))
        except StoreError as error:
            if error.code != "NoSuchKey":  # Unlike S3, Google Cloud Storage reports a missing key.
                raise

    def listing(self, folder: str, *, deep: bool = False, start: str = "") -> Listing:
        """Return the names in a folder that begin with `start`. With `deep`, all files below it."""
        bucket, key = address(folder).values()
        prefix, listing = key and f"{key}/", Listing({}, [])
        query = {"Bucket": bucket, "Prefix": prefix + start} | ({} if deep else {"Delimiter": "/"})

        def request(s3: Any) -> tuple[Listing, str | None]:
            try:
                page = s3.list_objects_v2(**query)
                files = {
                    item["Key"].removeprefix(prefix): Item(item["Size"], item["ETag"])
                    for item in page.get("Contents", ())
                }
                folders = [
                    item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ())
                ]
                more = page["NextContinuationToken"] if page["IsTruncated"] else None
            except (KeyError, ValueError):
                raise TransientError("a listing is garbled") from None
            files.pop("", None)  # Consoles make an empty object to show a folder.
            return Listing(files, folders), more

        while True:
            page, more = self.send("list", folder, request)
            listing.files.update(page.files)
            listing.folders.extend(page.folders)
            if more is None:
                listing.folders.sort()  # S3 Express lists in no fixed order.
                return listing
            query["ContinuationToken"] = more


def address(url: str) -> dict[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def whole_size(reply: dict[str, Any]) -> int:
    """Return the size of the object of which a reply holds a range."""
    return int(reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"])


def has_answered() -> bool:
    """Until the store has answered, a failure is more likely a wrong endpoint than an outage."""
    return credentials.settings() in _answered


def transient_cause(error: Exception) -> str | None:
    """Name an error that another try may not meet. Return None for any other."""
    boto, urllib3 = module("botocore.exceptions"), module("urllib3.exceptions")
    status, code = _answer(error)
    busy = status in (408, 409, 429) or (status >= 500 and status != 501)
    if busy or _is_from_gateway(status, code) or code in _TRANSIENT:
        return f"{status} {code}"
    if isinstance(error, TransientError):
        return str(error)
    network = (
        *(boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError),
        *(boto.CredentialRetrievalError, boto.MetadataRetrievalError),
        module("botocore.parsers").ResponseParserError,
        *(urllib3.HTTPError, http.client.HTTPException, ConnectionError, TimeoutError),
    )
    return type(error).__name__ if isinstance(error, network) else None


@functools.lru_cache(4)
def _client(pid: int, settings: str, keys: tuple[str | None, ...], silence: float) -> Any:
    """`pid` and `settings` key the cache: a forked process must not use its parent's sockets."""
    config = module("botocore.config").Config(
        read_timeout=silence,
        tcp_keepalive=True,
        max_pool_connections=64,
        # Several stores mishandle the default checksums. The signature covers each body instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": True},
        **({} if keys else {"signature_version": module("botocore").UNSIGNED}),
    )
    session = credentials.new_session()
    if keys:
        session.set_credentials(*keys)
    try:
        return session.create_client("s3", config=config)
    except module("botocore.exceptions").BotoCoreError as error:
        raise OSError(f"boto3's configuration is faulty: {error}") from None
    except ValueError:  # Its message repeats the endpoint, with any password.
        raise OSError("boto3's endpoint is not a valid URL. Check AWS_ENDPOINT_URL.") from None


def _answer(error: Any) -> tuple[int, str]:
    """Return an error's HTTP status and name, or 0 and "". Note that the store has answered."""
    reply = error.response if isinstance(error, module("botocore.exceptions").ClientError) else {}
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    code = str(reply.get("Error", {}).get("Code", ""))[:80]
    if status and not _is_from_gateway(status, code):
        _answered.add(credentials.settings())
    return status, code


def _is_from_gateway(status: int, code: str) -> bool:
    return status == 404 and not code.startswith("NoSuch")  # The store would say what is missing.


def _look_up_failure(error: Exception, cannot: str) -> OSError:
    # botocore raises RuntimeError when a service hands out credentials that have expired.
    if (cause := transient_cause(error)) or isinstance(error, RuntimeError):
        return TransientError(f"{cause or 'an expired reply'} in the look-up of credentials")
    quotable = isinstance(error, (OSError, module("botocore.exceptions").BotoCoreError))
    reason = error if quotable else _answer(error)[1] or type(error).__name__
    return PermissionError(f"{cannot}: boto3 cannot get credentials ({reason}). Check its setup.")


def _failure(error: Exception, action: str, cannot: str, s3: Any) -> Exception:
    host = urllib.parse.urlsplit(s3.meta.endpoint_url).netloc.rpartition("@")[2]
    status, code = _answer(error)
    if "CERTIFICATE_VERIFY_FAILED" in str(error) and not has_answered():
        advice = "Name the file of its authority in AWS_CA_BUNDLE."
        return StoreError(f"{cannot}: the certificate of {host} is not trusted. {advice}")
    if cause := transient_cause(error):
        return TransientError(f"{cause} at {host}")
    if isinstance(error, module("botocore.exceptions").BotoCoreError):
        return StoreError(f"{cannot}: {error}")
    if not status:
        return error
    if code == "NoSuchBucket":  # Not FileNotFoundError, which can mean "no checkpoint yet".
        advice = "Check its name and AWS_ENDPOINT_URL, or create it."
        return StoreError(f"{cannot}: the bucket does not exist at {host}. {advice}", code)
    if status == 403 and code != "RequestTimeTooSkewed":
        advice = f"The credentials need {_PERMISSIONS[action]}."
        return PermissionError(f"{cannot}: permission is denied ({code}). {advice}")
    code = {412: "PreconditionFailed", 501: "NotImplemented"}.get(status, code)
    return StoreError(f"{cannot}: the store answers {status} {code}.", code)
