"""docs/examples/pretrain.py against a bucket, on machines that are lost with their disks."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil

import forked
from object_store import Proxy, client
from scripts import EXAMPLES, history, same_bits, torchrun

BATCH, CONTEXT, SAVE_EVERY = 12, 48, 3
TINY = ["--width", 32, "--layers", 1, "--context", CONTEXT, "--warmup-steps", 4]
TINY += ["--batch-size", BATCH, "--micro-batch", 2]
TINY += ["--save-every", SAVE_EVERY, "--eval-every", 3 * SAVE_EVERY]
MESH = ["--tensor-parallel", 2, "--micro-batch", 6, "--workers", 0]  # 2 x 2 on four ranks.


def warm_up():
    """Import the slow libraries once, for all later commands. Call it in `run_alone`."""
    forked.enable(forked.DRILL)
    import boto3  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401


def prepare(data):
    """Write the example's data into a folder or a bucket."""
    subprocess.run([sys.executable, EXAMPLES / "pretrain_data.py", data], check=True, timeout=300)


def prepare_bucket(bucket):
    """Write the data, and return the held-out lines. Only one rank gets a last batch of those."""
    prepare(f"s3://{bucket}/data")
    store, where = client(), {"Bucket": bucket, "Key": "data/held-out.jsonl"}
    lines = store.get_object(**where)["Body"].read().splitlines(keepends=True)[: 5 * BATCH + 1]
    assert len(lines) % BATCH == 1
    store.put_object(**where, Body=b"".join(lines))
    return lines


def command(data, out, *options, ranks=1):
    launcher = torchrun(ranks) if ranks > 1 else [sys.executable]
    words = [*launcher, EXAMPLES / "pretrain.py", "--data", data, "--out", out, *TINY, *options]
    return [str(word) for word in words]


@dataclass
class Instant:
    """`seconds` after the job's `requests`-th request since it began to upload step `step`.

    With step 0, all requests count. The store answers no later request, so the job cannot finish
    first however busy the machine is. The upload of `last_step` is the latest that it can come.
    """

    step: int
    requests: int
    seconds: float
    last_step: int


def random_instants(seed, last_step, count):
    """Return `count` instants in training, and among them one while the job starts again."""
    draw = random.Random(seed)
    # When the second checkpoint's upload begins, the first is complete.
    steps = sorted(draw.sample(range(2 * SAVE_EVERY, last_step, SAVE_EVERY), count))
    steps.insert(1, 0)
    return [Instant(s, draw.randint(1, 20), draw.uniform(0, 0.05), last_step) for s in steps]


class _Killer:
    """A proxy's `fault` that ends a job at an instant."""

    def __init__(self, job, instant):
        self.job, self.instant, self.left = job, instant, instant.requests
        self.step, self.lock = 0, threading.Lock()
        self.timer = threading.Timer(instant.seconds, _kill, [job])

    def __call__(self, request):
        with self.lock:
            if self.left:
                if request.method == "PUT" and (found := re.search(r"/step-(\d+)/", request.path)):
                    self.step = int(found[1])
                self.left -= self.step >= self.instant.step
                if not self.left or self.step == self.instant.last_step:
                    self.left = 0
                    self.timer.start()
                return None
        self.timer.join(60)
        return "reset"


def _kill(job):
    """Send SIGKILL to the launcher, the ranks and their workers, as a power cut would."""
    with contextlib.suppress(psutil.NoSuchProcess):
        launcher = psutil.Process(job.pid)
        for process in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@dataclass
class Attempt:
    output: str
    rows: list
    run: Path  # Its run folder.


def attempt(bucket, name, folder, *options, ranks=1, killed_at=None):
    """Run the job `name` on an empty disk, for its run folder, cache and temporary files."""
    disk = Path(tempfile.mkdtemp(dir=folder))
    words = command(
        f"s3://{bucket}/data",
        "run",
        "--checkpoints",
        f"s3://{bucket}/{name}",
        *options,
        ranks=ranks,
    )
    settings = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR"], str(disk))
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+"))
        if killed_at:
            proxy = Proxy(os.environ["AWS_ENDPOINT_URL"])
            settings["AWS_ENDPOINT_URL"] = proxy.endpoint
        job = subprocess.Popen(words, cwd=disk, env=os.environ | settings, stdout=log, stderr=log)
        if killed_at:
            proxy.fault = killer = _Killer(job, killed_at)
            stack.enter_context(proxy)  # Its threads start only now, after the fork.
        try:
            job.wait(400)
        except subprocess.TimeoutExpired:
            _kill(job)
        log.seek(0)
        output = log.read()
    assert job.returncode == (-signal.SIGKILL if killed_at else 0), output
    if not killed_at:
        return Attempt(output, history(disk / "run"), disk / "run")
    killer.timer.join(60)
    shutil.rmtree(disk, ignore_errors=True)  # A dying worker may still add a file.
    return None


def check_lost_machines(bucket, folder, *options, ranks, steps, kills, seed):
    """Check that the job "killed" ends as the job "unbroken" does, and return the latter."""
    options = ["--steps", steps, *options]
    unbroken = attempt(bucket, "unbroken", folder, *options, ranks=ranks)
    assert not re.search(r"WARNING|\]:W\d", unbroken.output), unbroken.output
    for instant in random_instants(seed, steps, kills):
        attempt(bucket, "killed", folder, *options, ranks=ranks, killed_at=instant)
    resumed = attempt(bucket, "killed", folder, *options, ranks=ranks)
    assert "Restored step" in resumed.output, resumed.output
    assert resumed.rows == unbroken.rows
    assert same_bits(f"s3://{bucket}/unbroken", f"s3://{bucket}/killed")
    return unbroken
