"""A real MinIO on loopback with dummy keys, and a proxy in front of it that misbehaves on demand.

A conftest imports the fixtures: `from object_store import bucket, minio, proxy`.
"""

import contextlib
import http.client
import http.server
import itertools
import os
import shutil
import socket
import ssl
import struct
import subprocess
import tempfile
import threading
import time
import urllib.parse
from dataclasses import dataclass
from pathlib import Path

import pytest

KEY, SECRET = "dummy-key", "dummy-secret"
_OFFLINE = {
    "TK_TESTS_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull),
}
_buckets = itertools.count()

# Outside the fixtures, too, no request may leave: boto3 refuses an endpoint that is no URL.
if "TK_TESTS_OFFLINE" not in os.environ:  # A test's child process keeps what it was given.
    for _name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[_name]
    os.environ |= _OFFLINE | {"AWS_ENDPOINT_URL": "none"}


def environment(endpoint):
    """Return `os.environ` for that server, with no way to a real credential or metadata address."""
    foreign = ("AWS_", "MINIO_", "S3_", "FSSPEC_", "BOTO_")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(foreign) and not name.lower().endswith("_proxy")
    }
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    return (
        kept | _OFFLINE | keys | {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}
    )


def client(endpoint=None):
    """Return an ordinary S3 client, by default for the server that the environment names."""
    import boto3

    endpoint = endpoint or os.environ["AWS_ENDPOINT_URL"]
    assert urllib.parse.urlsplit(endpoint).hostname == "127.0.0.1"
    return boto3.session.Session().client("s3", endpoint_url=endpoint)


@contextlib.contextmanager
def running_minio():
    """Start a MinIO in a temporary folder, and yield its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    endpoint = f"http://127.0.0.1:{port}"
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off"}
    settings |= {"MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        log = Path(folder, "log")
        command = ["minio", "server", "--quiet", f"--address=127.0.0.1:{port}"]
        command += [f"--certs-dir={folder}/certs", f"{folder}/data"]
        with log.open("w") as output:
            server = subprocess.Popen(
                command, env=environment(endpoint) | settings, stdout=output, stderr=output
            )
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(port):
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield endpoint
        finally:
            server.kill()
            server.wait(60)


def _is_ready(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


@dataclass
class Request:
    method: str
    path: str  # "/bucket/key", decoded.
    query: dict[str, list[str]]
    headers: http.client.HTTPMessage
    sent: int  # Bytes of its body.
    received: int = 0  # Bytes of the reply's body.


class Server(http.server.ThreadingHTTPServer):
    """Serves on loopback while it is entered; over TLS if it is given a `certificate`."""

    request_queue_size = 128

    def __init__(self, handler, certificate=None):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.fault = lambda request: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, certificate.with_suffix(".key"))
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that was killed is no news."""


class Handler(http.server.BaseHTTPRequestHandler):
    """Records each request, and passes it to `serve` with its body and its fault."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _receive(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return self.reset()
        url = urllib.parse.urlsplit(self.path)
        query = urllib.parse.parse_qs(url.query, keep_blank_values=True)
        request = Request(self.command, urllib.parse.unquote(url.path), query, self.headers, size)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if fault == "reset":
            return self.reset()
        if "Transfer-Encoding" in self.headers:  # Such a body has not been read.
            fault, self.close_connection = fault or 501, True
        if isinstance(fault, int | tuple):
            status, code = fault if isinstance(fault, tuple) else (fault, "InjectedFault")
            text = f"<Error><Code>{code}</Code><Message>From the proxy.</Message></Error>"
            return self.reply(status, self.error_document.format(text).encode())
        return self.serve(request, body, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _receive
    error_document = "{}"

    def reply(self, status, data, headers=()):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        if "content-length" not in {name.lower() for name, _ in headers}:
            self.send_header("Content-Length", len(data))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *details):
        pass


class Proxy(Server):
    """Passes requests on to the server, and records them in `requests`.

    `fault(request)` is called first, in the request's own thread, so it may also sleep, or stop or
    kill the client. It returns None, a status to answer with (or a status and S3's name for the
    error), or one of:

    - "reset": drop the connection, and do not pass the request on
    - "lose reply": pass it on, and then drop the connection
    - "cut": send half of the reply's body
    - "flip reply", "flip request": change one byte of that body
    - bytes: answer with them

    With `signs`, it signs each request anew. `fault` may then change the headers, and is alone in
    judging the client's credentials. `reply_headers(request)` returns headers to add to a reply.
    """

    def __init__(self, upstream, certificate=None):
        super().__init__(_Handler, certificate)
        self.upstream = urllib.parse.urlsplit(upstream).netloc
        self.signs = False
        self.reply_headers = lambda request: []


class _Handler(Handler):
    def serve(self, request, body, fault):
        if isinstance(fault, bytes):
            return self.reply(200, fault)
        status, headers, data = self._forward(_flipped(body) if fault == "flip request" else body)
        request.received = len(data)
        headers += self.server.reply_headers(request)
        if fault == "lose reply":
            return self.reset()
        if fault == "cut":
            data, self.close_connection = data[: len(data) // 2], True
        return self.reply(status, _flipped(data) if fault == "flip reply" else data, headers)

    def _forward(self, body):
        # The Host header stays the proxy's, since the signature covers it.
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        if self.server.signs:
            headers = _signed(self.command, self.server.endpoint + self.path, body, headers)
        connection = http.client.HTTPConnection(self.server.upstream, timeout=120)
        with contextlib.closing(connection):
            connection.request(self.command, self.path, body, headers)
            reply = connection.getresponse()
            data = reply.read()
        dropped = ("connection", "transfer-encoding")
        headers = [
            (name, value) for name, value in reply.getheaders() if name.lower() not in dropped
        ]
        if reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(data)))
        return reply.status, headers, data


def _signed(method, url, body, headers):
    from botocore import auth, awsrequest, credentials

    kept = {name: value for name, value in headers.items() if not name.lower().endswith("-token")}
    request = awsrequest.AWSRequest(method, url, kept, body)
    auth.S3SigV4Auth(credentials.Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
    return dict(request.headers)


def _flipped(data):
    changed = bytearray(data)
    if changed:
        changed[len(changed) // 2] ^= 1
    return bytes(changed)


@pytest.fixture(scope="session")
def minio():
    """The address of this process's MinIO."""
    if not shutil.which("minio"):
        lacking = "needs `minio` on PATH: conda-forge has it as minio-server"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(lacking)
    with running_minio() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(minio, monkeypatch):
    """The name of a new bucket. The environment leads boto3 to it, in child processes too."""
    wanted = environment(minio)
    for name in set(os.environ) - set(wanted):
        monkeypatch.delenv(name)
    for name, value in wanted.items():
        monkeypatch.setenv(name, value)
    name = f"bucket-{os.getpid()}-{next(_buckets)}"
    client().create_bucket(Bucket=name)
    return name


@pytest.fixture
def proxy(minio, bucket, monkeypatch):
    """A `Proxy`, through which clients that are made from now on reach the bucket."""
    with Proxy(minio) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The file of a self-signed certificate for 127.0.0.1. Its key lies beside it."""
    if not shutil.which("openssl"):
        pytest.skip("needs `openssl` on PATH")
    path = tmp_path_factory.mktemp("tls") / "loopback.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    command += " -subj /CN=loopback -addext subjectAltName=IP:127.0.0.1"
    files = ["-out", path, "-keyout", path.with_suffix(".key")]
    subprocess.run([*command.split(), *files], check=True, capture_output=True, timeout=60)
    return path


@pytest.fixture
def tls_proxy(minio, bucket, certificate, monkeypatch):
    """Like `proxy`, over TLS."""
    with Proxy(minio, certificate) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
        yield server
