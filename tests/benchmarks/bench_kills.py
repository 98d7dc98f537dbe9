"""A job with shards and checkpoints in MinIO that loses its machine three times.

Parts: tk, and two ways to resume webdataset with accelerate: skipping and resampled.
"""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import killed_job as job
import numpy as np
import PIL.Image
from harness import describe_machine

from object_store import client, environment, running_minio

# Each falls midway between two saves, as a kill does on average.
KILLS = [job.SAVE_EVERY * halves // 2 for halves in (3, 7, 11)]
TARGET = 0.7


@dataclass
class Record:
    total: float = 0
    imports: float = 0
    updates: float = 0
    resuming: float = 0  # From the imports to the first update.
    steps: int = 0
    batches: dict[int, list[int]] = field(default_factory=dict)  # What the last model has seen.


def jpeg(random):
    coarse = PIL.Image.fromarray(random.integers(256, size=(32, 32, 3), dtype=np.uint8))
    coarse.resize((256, 256), PIL.Image.BICUBIC).save(data := io.BytesIO(), "JPEG", quality=85)
    return data.getvalue()


def upload_shards():
    s3, random = client(), np.random.default_rng(0)
    pictures = [jpeg(random) for _ in range(64)]
    s3.create_bucket(Bucket=job.BUCKET)
    size = 0
    for shard, key in enumerate(job.KEYS):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
            for sample in range(shard * job.EACH, (shard + 1) * job.EACH):
                for kind, data in ("jpg", pictures[sample % 64]), ("cls", b"%d" % (sample % 10)):
                    member = tarfile.TarInfo(f"{sample:06}.{kind}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        s3.put_object(Bucket=job.BUCKET, Key=key, Body=file.getvalue())
        size += file.tell()
    return size


def attempt(name, record, root, kill_at):
    """Run the job on an empty disk, to its end or until it has made step `kill_at`."""
    disk, log = root / "disk", root / "stderr"
    shutil.rmtree(disk, ignore_errors=True)
    disk.mkdir()
    os.sync()
    command = [sys.executable, Path(job.__file__).resolve(), name]
    options = {"cwd": disk, "stdout": subprocess.PIPE, "start_new_session": True}
    start, step = time.perf_counter(), None
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **options) as process:
        try:
            process.stdout.readline()
            imported = time.perf_counter()
            for number, line in enumerate(process.stdout):
                step, seconds, record.batches[step] = json.loads(line)
                record.updates += seconds
                record.steps += 1
                if number == 0:
                    record.resuming += time.perf_counter() - imported - seconds
                if step == kill_at:
                    break
            else:
                process.wait(60)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    record.total += time.perf_counter() - start
    record.imports += imported - start
    expected = (kill_at, -signal.SIGKILL) if kill_at else (job.STEPS, 0)
    assert (step, process.returncode) == expected, log.read_text()


def show(records):
    heads = "total", "imports", "updates", "resuming", "the rest", "redone", "repeated", "lost"
    print(f"{'':12}" + "".join(f"{head:>10}" for head in heads))
    for name, record in records.items():
        parts = record.imports, record.updates, record.resuming
        samples = [sample for batch in record.batches.values() for sample in batch]
        distinct = len(set(samples))
        counts = record.steps - job.STEPS, len(samples) - distinct, job.STEPS * job.BATCH - distinct
        times = "".join(f"{t:8.1f} s" for t in (record.total, *parts, record.total - sum(parts)))
        print(f"  {name:10}{times}" + "".join(f"{count:10}" for count in counts))
    ours = records.pop("tk", None)
    for name, peer in records.items() if ours else ():
        ratio = ours.total / peer.total
        bare = (ours.total - ours.imports) / (peer.total - peer.imports)
        floor = (peer.imports + peer.updates) / peer.total
        print(
            f"  tk / {name}: {ratio:.2f}, or {bare:.2f} without imports; floor {floor:.2f}; "
            f"target, at most {TARGET}: {'met' if ratio <= TARGET else 'MISSED'}"
        )


if __name__ == "__main__":
    describe_machine()
    records = {name: Record() for name in sys.argv[1:] or job.CONTENDERS}
    with tempfile.TemporaryDirectory() as folder, running_minio() as endpoint:
        settings = environment(endpoint)
        os.environ.clear()
        os.environ.update(settings)
        size = upload_shards()
        print(f"\n{job.STEPS} steps over {size / 1e6:.0f} MB of shards, killed after steps {KILLS}")
        for kill_at in [*KILLS, None]:  # Turns at each attempt, as the machine's speed drifts.
            for name, record in records.items():
                attempt(name, record, Path(folder), kill_at)
    show(records)
