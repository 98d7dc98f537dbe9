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
_buckets = itertools.count()


def environment(endpoint):
    """Return `os.environ` for that server, with no way to a real credential or metadata address."""
    foreign = ("AWS_", "MINIO_", "S3_", "FSSPEC_", "BOTO_")
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(foreign) and not name.lower().endswith("_proxy")
    }
    return kept | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }


def client():
    """Return an ordinary S3 client for the server that the environment names."""
    import boto3

    assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    return boto3.session.Session().client("s3")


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


class Proxy(http.server.ThreadingHTTPServer):
    """Passes requests on to the server, and records them in `requests`.

    `fault(request)` is called first, in the request's own thread, so it may also sleep, or stop or
    kill the client. It returns None, a status to answer with (or a status and S3's name for the
    error), or one of:

    - "reset": drop the connection, and do not pass the request on
    - "lose reply": pass it on, and then drop the connection
    - "cut": send half of the reply's body
    - "flip reply", "flip request": change one byte of that body
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = urllib.parse.urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.fault = lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that was killed is no news."""

    request_queue_size = 128


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return self._reset()
        url = urllib.parse.urlsplit(self.path)
        query = urllib.parse.parse_qs(url.query, keep_blank_values=True)
        request = Request(self.command, urllib.parse.unquote(url.path), query, self.headers, size)
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if fault == "reset":
            return self._reset()
        if isinstance(fault, int | tuple):
            status, code = fault if isinstance(fault, tuple) else (fault, "InjectedFault")
            text = f"<Error><Code>{code}</Code><Message>From the proxy.</Message></Error>".encode()
            return self._reply(status, [("Content-Length", len(text))], text)
        status, headers, data = self._forward(_flipped(body) if fault == "flip request" else body)
        request.received = len(data)
        if fault == "lose reply":
            return self._reset()
        if fault == "cut":
            data, self.close_connection = data[: len(data) // 2], True
        return self._reply(status, headers, _flipped(data) if fault == "flip reply" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _forward(self, body):
        # The Host header stays the proxy's, since the signature covers it.
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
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

    def _reply(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *details):
        pass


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
