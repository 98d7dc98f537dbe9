"""Checkpoints of 1.5 GB in a MinIO on this machine, beside the peers.

Parts: durable, restore, memory, rows; slow_durable and slow_restore add 100 ms to each request.
"""

import contextlib
import io
import logging
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
import urllib.parse
import warnings
from functools import partial
from pathlib import Path

import fsspec
import psutil
import pyarrow.fs
import torch
import torch.distributed.checkpoint as dcp
from bench_ckpt import Subject
from fsspec.implementations.arrow import ArrowFSWrapper
from harness import describe_machine, duration, measure, report

from object_store import KEY, SECRET, client, environment, running_minio
from tk_ckpt import Checkpointer
from tk_log import Run

ROUNDS = int(os.environ.get("ROUNDS", "3"))


class Relay:
    """Delays and counts replies. It splices bytes, as a proxy in Python would be the bottleneck."""

    def __init__(self, endpoint, delay):
        self.port, self.delay, self.replies = urllib.parse.urlsplit(endpoint).port, delay, []
        self.server = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self.server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while near := self.server.accept()[0]:
            far = socket.create_connection(("127.0.0.1", self.port))
            for ends in [(near, far, False), (far, near, True)]:
                ends[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_reply):
        out, into = os.pipe()
        with contextlib.suppress(OSError):
            while start := source.recv(10, socket.MSG_PEEK):
                if is_reply and start.startswith(b"HTTP/1.1 ") and start != b"HTTP/1.1 1":
                    self.replies.append(1)
                    time.sleep(self.delay)
                left = os.splice(source.fileno(), into, 1 << 20)
                while left:
                    left -= os.splice(out, target.fileno(), left)
            target.shutdown(socket.SHUT_RDWR)
        os.close(out)
        os.close(into)


class ArrowS3(ArrowFSWrapper):
    """Arrow's S3 client under fsspec, since s3fs does not install beside a recent boto3."""

    protocol, root_marker, cachable = "s3", "", False

    def __init__(self):
        place = {"endpoint_override": os.environ["AWS_ENDPOINT_URL"], "region": "us-east-1"}
        place |= {"request_timeout": 120, "connect_timeout": 60}
        super().__init__(pyarrow.fs.S3FileSystem(access_key=KEY, secret_key=SECRET, **place))

    def _open(self, path, mode="rb", **options):
        if mode == "rb":  # s3fs reads ahead by as much.
            return io.BufferedReader(self.fs.open_input_file(path), 50 << 20)
        return super()._open(path, mode, **options)

    @classmethod
    def _strip_protocol(cls, path):
        return os.fspath(path).removeprefix("s3://")


class Bucket:
    """The subject, with a Checkpointer in a new bucket."""

    def __init__(self, root, delay=0):
        self.subject, self.file, self.direct = Subject(root), root / "peer.pt", client()
        self.direct.create_bucket(Bucket="bench")
        self.relay = Relay(os.environ["AWS_ENDPOINT_URL"], delay) if delay else None
        if delay:
            os.environ["AWS_ENDPOINT_URL"] = self.relay.endpoint
        state = {"model": self.subject.model, "optimizer": self.subject.optimizer}
        self.checkpoints, self.s3 = Checkpointer("s3://bench/tk", state, keep=1), client()
        self.step, self.requests, self.blocked = 0, {}, []

    def save(self):
        self.step, start = self.step + 1, time.perf_counter()
        self.checkpoints.save(self.step)
        self.blocked.append(time.perf_counter() - start)
        self.checkpoints.wait()

    def upload(self):
        torch.save(self.subject.nested(), self.file)
        self.s3.upload_file(str(self.file), "bench", "peer.pt")

    def download(self):
        self.s3.download_file("bench", "peer.pt", str(self.file))
        self.load(torch.load(self.file))

    def dcp_save(self):
        dcp.save(self.subject.nested(), checkpoint_id="s3://bench/dcp")

    def dcp_load(self):
        dcp.load(saved := self.subject.nested(), checkpoint_id="s3://bench/dcp")
        self.load(saved)

    def load(self, saved):
        self.subject.model.load_state_dict(saved["model"])
        self.subject.optimizer.load_state_dict(saved["optimizer"])

    def compare(self, title, contenders, target):
        def counting(name):
            before = self.relay and len(self.relay.replies)
            contenders[name]()
            self.requests[name] = self.relay and len(self.relay.replies) - before

        counted = {name: partial(counting, name) for name in contenders}
        seconds = measure(counted, rounds=ROUNDS, setup=lambda: self.file.unlink(missing_ok=True))
        title += ", with 100 ms a request" * bool(self.relay)
        report(title, seconds, peer=next(iter(contenders)), target=target)
        if self.relay:
            print(f"  requests: {self.requests}")


def durable(root, delay=0):
    bucket = Bucket(root, delay)
    contenders = {"torch.save + upload_file": bucket.upload, "DCP over fsspec": bucket.dcp_save}
    bucket.compare("Time until durable", contenders | {"tk": bucket.save}, 0.6)
    local = measure({"": bucket.subject.save}, rounds=ROUNDS, setup=bucket.subject.clear)[""]
    later = sorted(bucket.blocked[1:])
    seconds = {"tk, to a local folder": local, "tk": later[len(later) // 2]}
    report("Training is blocked for", seconds, peer="tk, to a local folder")


def restore(root, delay=0):
    bucket = Bucket(root, delay)
    for save in (bucket.save, bucket.upload, bucket.dcp_save):
        save()
    contenders = {"download_file + torch.load": bucket.download, "DCP over fsspec": bucket.dcp_load}
    bucket.compare("Restore", contenders | {"tk": bucket.checkpoints.restore}, 0.7)


def memory(root):
    process, peak = psutil.Process(), 0
    subject = Subject(root)
    client().create_bucket(Bucket="bench")
    before = process.memory_info().rss
    state = {"model": subject.model, "optimizer": subject.optimizer}
    with Checkpointer("s3://bench/tk", state) as checkpoints:
        checkpoints.save(1)
        (waiting := threading.Thread(target=checkpoints.wait)).start()
        while waiting.is_alive():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    print(f"\nPeak memory beyond the snapshot: {(peak - before - subject.size) / 1e6:.0f} MB")


def rows(root):
    print("\nA save of a Run with carry_rows, to a local folder")
    run = Run(root / "run", carry_rows=True)
    with run, Checkpointer(root / "saved", {"run": run}, keep=1) as checkpoints:
        for step in range(1, 10**6 + 1):
            run.log(step, {"loss": step**-0.5, "lr": 1e-3 * (1 - step / 2e6)})
            if step in (10**3, 10**5, 10**6):
                save = partial(checkpoints.save, step)
                blocked = measure({"": save}, setup=checkpoints.wait)[""]
                checkpoints.wait()
                size = sum(path.stat().st_size for path in root.glob("saved/step-*/*"))
                print(f"  {step:9} rows: blocks for {duration(blocked)}, adds {size / 1e6:.1f} MB")
    shutil.rmtree(root / "run")
    run = Run(root / "run", carry_rows=True)
    with run, Checkpointer(root / "saved", {"run": run}) as checkpoints:
        start = time.perf_counter()
        checkpoints.restore()
        run.log(10**6 + 1, {})
        print(f"  bringing them back takes {duration(time.perf_counter() - start)}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.distributed")
    logging.disable(logging.WARNING)  # The watchdog would report that no steps come.
    fsspec.register_implementation("s3", ArrowS3, clobber=True)
    describe_machine()
    parts = {part.__name__: part for part in (durable, restore, memory, rows)}
    parts |= {f"slow_{part.__name__}": partial(part, delay=0.1) for part in (durable, restore)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder, running_minio() as endpoint:
            settings = environment(endpoint)
            os.environ.clear()
            os.environ.update(settings)
            parts[name](Path(folder))
