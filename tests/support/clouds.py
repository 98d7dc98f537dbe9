"""Stand-ins on loopback for the services of a cloud, and traits of stores for a `Proxy`."""

import base64
import datetime
import html
import json
import re
import time

import pytest

from object_store import SECRET, Handler, Server, client


class Roles(Server):
    """Issues temporary credentials, as STS and the services of an instance or container do.

    It is also the `fault` of a proxy, which then takes only credentials that are still valid.
    """

    def __init__(self):
        super().__init__(_RoleHandler)
        self.lifetime = 3600
        self.issued = []  # When each access key, ROLE0 and so on, stops working.

    def revoke(self):
        self.issued[:] = [0] * len(self.issued)

    def __call__(self, request):
        if not (key := re.search(r"=ROLE(\d+)/", request.headers.get("Authorization", ""))):
            return 403, "AccessDenied"
        return None if time.time() < self.issued[int(key[1])] else (400, "ExpiredToken")


class _RoleHandler(Handler):
    error_document = "<ErrorResponse>{}</ErrorResponse>"

    def serve(self, request, body, fault):
        if request.method != "POST" and not request.path.endswith("/trainer"):
            return self.reply(200, b"trainer")  # The role's name, which also does for a token.
        self.server.issued.append(end := time.time() + self.server.lifetime)
        expiry = datetime.datetime.fromtimestamp(end, datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        fields = {"AccessKeyId": f"ROLE{len(self.server.issued) - 1}", "SecretAccessKey": SECRET}
        fields |= {"Expiration": expiry, "Token": "hush", "SessionToken": "hush"}
        if request.method == "GET":
            return self.reply(200, json.dumps(fields).encode())
        action = re.search(rb"Action=(\w+)", body)[1].decode()
        result = _element(f"{action}Result", Credentials=_elements(fields))
        return self.reply(200, f"<Response>{result}</Response>".encode())


def _elements(fields):
    return "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


def _element(name, **fields):
    return f"<{name}>{_elements(fields)}</{name}>"


def forget_keys(monkeypatch):
    """The look-up of an instance's role stays switched off, as `bucket` has left it."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture(params=["instance", "web identity"])
def roles(request, tls_proxy, monkeypatch, tmp_path):
    """The only source of credentials for `tls_proxy`. Its `direct` client goes around both."""
    with Roles() as server:
        server.direct = client(f"http://{tls_proxy.upstream}")
        forget_keys(monkeypatch)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.endpoint)
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", server.endpoint)
        role, file = "arn:aws:iam::123456789012:role/trainer", tmp_path / "role"
        file.write_text(
            f"[default]\nrole_arn={role}\nsource_profile=me\n"
            f"[profile me]\naws_access_key_id=me\naws_secret_access_key={SECRET}\n"
        )
        settings = {
            "instance": {"AWS_EC2_METADATA_DISABLED": "false"},
            "web identity": {"AWS_WEB_IDENTITY_TOKEN_FILE": str(file), "AWS_ROLE_ARN": role},
            "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{server.endpoint}/trainer"},
            "profile": {"AWS_CONFIG_FILE": str(file)},
        }
        for name, value in settings[request.param].items():
            monkeypatch.setenv(name, value)
        tls_proxy.signs = True
        tls_proxy.fault = server
        yield server


def make_public(bucket, *actions):
    resources = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
    actions = [f"s3:{name}" for name in ("GetObject", "ListBucket", *actions)]
    rule = {"Effect": "Allow", "Principal": "*", "Action": actions, "Resource": resources}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    client().put_bucket_policy(Bucket=bucket, Policy=policy)


def imitate_ceph(proxy):
    """It takes only a bare ETag in If-Match, and sends the whole object's checksum with a range."""
    checksum = [("x-amz-checksum-crc32", base64.b64encode(b"else").decode())]
    proxy.reply_headers = lambda request: checksum if "Range" in request.headers else []
    proxy.fault = lambda request: 412 if '"' in request.headers.get("If-Match", "") else None


def imitate_google(proxy):
    """It refuses boto3's default upload, and ignores an ETag as the condition of a write."""

    def fault(request):
        del request.headers["If-Match"], request.headers["If-None-Match"]
        names = " ".join(request.headers).lower()
        if request.method == "PUT" and re.search("x-amz-(trailer|checksum|sdk-checksum)", names):
            return 403, "SignatureDoesNotMatch"
        return None

    proxy.signs, proxy.fault = True, fault


def imitate_express(proxy, bucket):
    """Return a new directory bucket. It needs a session, and lists only whole folders."""
    name = f"{bucket}--use1-az4--x-s3"

    def fault(request):
        if "session" in request.query:
            fields = {"AccessKeyId": "SESSION", "SecretAccessKey": SECRET, "SessionToken": "hush"}
            fields["Expiration"] = "2999-01-01T00:00:00Z"
            return _element("CreateSessionResult", Credentials=_elements(fields)).encode()
        if not request.headers.get("x-amz-s3session-token"):
            return 403, "AccessDenied"
        if (prefix := request.query.get("prefix", [""])[0]) and not prefix.endswith("/"):
            return 400, "InvalidRequest"
        if "uploads" in request.query and request.method == "GET":  # MinIO cannot, by a prefix.
            keys = {r.path.split("/", 2)[2] for r in proxy.requests if r.method == "POST"}
            replies = [direct.list_multipart_uploads(Bucket=name, Prefix=key) for key in keys]
            found = "".join(
                _element("Upload", Key=html.escape(item["Key"]), UploadId=item["UploadId"])
                for reply in replies
                for item in reply.get("Uploads", ())
                if item["Key"].startswith(prefix)
            )
            return f"<ListMultipartUploadsResult>{found}</ListMultipartUploadsResult>".encode()
        return None

    proxy.direct = direct = client(f"http://{proxy.upstream}")
    # MinIO has no sessions, which boto3 would ask for on seeing that name.
    direct.meta.events.register_first("choose-signer.s3", _sign_plainly)
    direct.create_bucket(Bucket=name)
    proxy.signs, proxy.fault = True, fault
    return name


def _sign_plainly(context, **_):
    context["signing"]["signing_name"] = "s3"
    return "s3v4"


class Site(Server):
    """Serves ranges of a folder's files, as a web server and as a dataset on Hugging Face's hub.

    The subfolders 0 and 1 hold the commits 00...0 and 11...1.
    """

    def __init__(self, folder, certificate):
        super().__init__(_SiteHandler, certificate)
        self.folder, self.commit = folder, "0" * 40


class _SiteHandler(Handler):
    def serve(self, request, body, fault):
        commit = re.search("[01]{40}|$", request.path)[0] or self.server.commit
        root = self.server.folder / commit[0]
        name = re.sub("^.*?/([01]{40}|main)", "", request.path).strip("/")
        if "/tree/" in request.path:
            deep = request.query.get("recursive", [""])[0].lower() == "true"
            listed = [
                {"type": "file" if path.is_file() else "directory", "oid": commit}
                | {"path": str(path.relative_to(root)), "size": path.stat().st_size}
                for path in (root / name).glob("**/*" if deep else "*")
            ]
            return self.reply(200, json.dumps(listed).encode())
        if request.path.startswith("/api/"):
            return self.reply(200, json.dumps({"id": "a/b", "sha": commit}).encode())
        if not (root / name).is_file():
            return self.reply(404, b"")
        if "/resolve/" in request.path:
            return self.reply(302, b"", [("Location", f"{self.server.endpoint}/{commit}/{name}")])
        data, status = (root / name).read_bytes(), 200
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data, status = data[int(wanted[1]) : int(wanted[2]) + 1], 206
        request.received = len(data) * (request.method == "GET")
        return self.reply(status, data)
