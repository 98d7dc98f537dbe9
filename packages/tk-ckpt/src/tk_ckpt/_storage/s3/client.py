"""The boto3 client, and which of its errors may pass."""

import errno
import http.client
import os
import urllib.parse
from dataclasses import dataclass
from typing import Any

THREADS = 16  # Requests at a time. One connection to S3 carries about 100 MB/s.
_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 60

_CREDENTIALS = {
    "InvalidAccessKeyId": "the store does not know the access key",
    "SignatureDoesNotMatch": "the secret key does not belong to the access key",
    **dict.fromkeys(["ExpiredToken", "TokenRefreshRequired"], "the credentials have expired"),
    **dict.fromkeys(["InvalidToken", "InvalidTokenId"], "the session token is invalid or expired"),
}
_PASSING_CODES = {
    *("RequestTimeout", "IncompleteBody", "SlowDown", "InternalError"),
    *("BadDigest", "XAmzContentSHA256Mismatch", "XAmzContentChecksumMismatch"),  # A flipped byte.
}


class GarbledError(Exception):
    """A reply that was cut short or changed on its way."""


class StoreError(OSError):
    """An answer that the same request would get again. `code` is S3's name for it."""

    def __init__(self, text: str, code: str = "") -> None:
        super().__init__(text)
        self.code = code


@dataclass
class Client:
    s3: Any
    has_connected: bool = False  # Until then, a failure is more likely a wrong endpoint.

    @property
    def host(self) -> str:
        """The endpoint's host and port, without any password."""
        return str(urllib.parse.urlsplit(self.s3.meta.endpoint_url).netloc.rpartition("@")[2])


_clients: dict[object, Client] = {}


def client() -> Client:
    """Return the client for boto3's present configuration. A forked child gets its own."""
    key = os.getpid(), *sorted((n, os.environ.get(n)) for n in os.environ if n.startswith("AWS_"))
    if key not in _clients:
        _clients[key] = Client(_make())
    return _clients[key]


def _make() -> Any:
    try:
        import boto3
        import botocore.config
        import botocore.exceptions
        import botocore.session
    except ImportError as error:
        advice = "Run `pip install boto3`, or depend on the extra tk-ckpt[s3]."
        raise ImportError(f"An s3:// URL needs boto3. {advice}") from error
    session = botocore.session.get_session()
    # botocore's retries draw from Python's global generator, which is part of a run's state.
    # As the session's default, this also holds for the clients that fetch credentials.
    session.set_default_client_config(
        botocore.config.Config(
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_SILENCE_SECONDS,
            tcp_keepalive=True,
            max_pool_connections=4 * THREADS,
            # Several stores refuse the default checksums. The signature covers each body instead.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": True},
        )
    )
    try:
        return boto3.session.Session(botocore_session=session).client("s3")
    except botocore.exceptions.BotoCoreError as error:
        raise OSError(f"boto3's configuration is faulty: {error}") from None
    except ValueError:  # Its message repeats the endpoint, with any password.
        raise OSError("boto3's endpoint is not a valid URL. Check AWS_ENDPOINT_URL.") from None


def passing_cause(error: Exception) -> str | None:
    """Name an error that another try may not meet. Return None for any other."""
    import botocore.exceptions as boto
    import botocore.parsers
    import urllib3.exceptions

    if isinstance(error, boto.ClientError):
        status, code = _answer(error)
        # A 404 that does not say what is missing comes from a gateway, and not from the store.
        unexplained = status == 404 and not code.startswith("NoSuch")
        passing = status in (408, 409, 429) or (status >= 500 and status != 501) or unexplained
        return f"{status} {code}" if passing or code in _PASSING_CODES else None
    if isinstance(error, GarbledError):
        return str(error)
    network = (
        *(boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError),
        *(boto.CredentialRetrievalError, botocore.parsers.ResponseParserError),
        *(urllib3.exceptions.HTTPError, http.client.HTTPException, ConnectionError, TimeoutError),
    )
    return type(error).__name__ if isinstance(error, network) else None


def lasting_error(error: Exception, action: str, url: str) -> Exception:
    """Reword a boto3 error. The store's own message is left out, as it can quote a key."""
    import botocore.exceptions as boto

    cannot = f"Cannot {action} {url}"
    if isinstance(error, boto.NoCredentialsError):
        _clients.clear()  # A client never looks for credentials again.
        return PermissionError(
            f"{cannot}: boto3 finds no credentials. Set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the machine a role."
        )
    if isinstance(error, boto.BotoCoreError):
        return OSError(f"{cannot}: {error}")
    if not isinstance(error, boto.ClientError):
        return error
    status, code = _answer(error)
    if code in _CREDENTIALS:
        _clients.clear()  # The next client reads the credentials' file again.
        return PermissionError(f"{cannot}: {_CREDENTIALS[code]} ({code}). Renew the credentials.")
    if code == "NoSuchBucket":  # Not FileNotFoundError, which can mean "no checkpoint yet".
        return StoreError(
            f"{cannot}: the bucket does not exist at {client().host}. Check its name and "
            "AWS_ENDPOINT_URL, or create it.",
            code,
        )
    if status == 403 and code != "RequestTimeTooSkewed":
        needed = {"read": "GetObject and s3:ListBucket", "list": "ListBucket"}
        needed |= {"write": "PutObject", "delete": "DeleteObject"}
        permission = needed.get(action, "ListBucketMultipartUploads and s3:AbortMultipartUpload")
        text = f"{cannot}: permission is denied ({code}). The credentials need s3:{permission}."
        return PermissionError(errno.EACCES, text)
    code = {412: "PreconditionFailed", 501: "NotImplemented"}.get(status, code)
    return StoreError(f"{cannot}: the store answers {status} {code}.", code)


def _answer(error: Any) -> tuple[int, str]:
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, str(error.response.get("Error", {}).get("Code"))[:80]
