"""Run the vision and pretraining examples under random faults, and compare with unbroken runs.

nox -s soak -- --minutes 30 --seed 0

It mounts a tmpfs, so it needs a mount namespace, which nox gives it, or root. A seed and a case's
number fix its faults, but not the exact instants at which they land.
"""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from attempts import adopt_orphans
from cases import CHECKED, Case, Script
from faults import KINDS, Site, descendants, draw, send

import forked
from object_store import Proxy, client, environment, running_minio
from ranks import CONTEXT, PRELOADED

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
BUCKET = "soak"
FAULTS_PER_CASE = 16  # At most. An attempt with no fault follows them.
VERDICTS = ["differed", "gave a false alarm", "hung", "left a process", "failed"]
LIBRARIES = ["albumentations", "boto3", "timm", "torch.distributed.run"]
LIBRARIES += ["torch.distributed.tensor.parallel", "transformers.models.llama.modeling_llama"]


def vision_options(data):
    files = ["--train", f"{data}/train-0{{0..1}}.tar", "--val", f"{data}/val-00.tar"]
    model = ["--model", "test_resnet", "--size", 16, "--lr", 0.02, "--batch-size", 30]
    return [*files, *model, "--epochs", 6, "--patience", 1, "--save-every", 3, "--workers", 1]


def pretraining_options(data):
    model = ["--width", 32, "--layers", 1, "--context", 32, "--batch-size", 24, "--micro-batch", 8]
    return ["--data", data, *model, "--steps", 30, "--save-every", 2, "--eval-every", 15]


def scored(checkpoints):
    return [each for each in checkpoints if each.metrics]


def best_three(checkpoints):
    return sorted(scored(checkpoints), key=lambda each: -each.metrics["accuracy"])[:3]


SCRIPTS = {
    "vision": Script(EXAMPLES / "vision.py", vision_options, best_three),
    "pretrain": Script(EXAMPLES / "pretrain.py", pretraining_options, scored),
}
# One rank comes twice, since it takes a third of the time.
SETTINGS = list(itertools.product(SCRIPTS, [1, 1, 3], ["disk", "bucket"]))


class Soak:
    def __init__(self, seed, out, scratch, site, proxy):
        self.seed, self.out, self.scratch, self.site, self.proxy = seed, out, scratch, site, proxy
        self.unbroken, self.runs, self.verdicts, self.attempts = {}, Counter(), Counter(), []
        self.checked = 0

    def write_data(self):
        for name in SCRIPTS:
            folder = self.scratch / name
            forked.run([sys.executable, EXAMPLES / f"{name}_data.py", folder], check=True)
            for path in filter(Path.is_file, folder.rglob("*")):
                client().upload_file(path, BUCKET, str(path.relative_to(self.scratch)))

    def reference(self, name, ranks, storage):
        """Return the unbroken run on local folders, and the seconds between its log lines."""
        if (name, ranks, storage) not in self.unbroken:
            label, start = f"unbroken-{name}-{ranks}-for-{storage}", time.monotonic()
            folder, log = self.scratch / label, self.out / f"{label}.log"
            case = Case(SCRIPTS[name], ranks, str(self.scratch / name), folder, self.site, log)
            if storage == "bucket":  # Checkpoints outside the run's folder carry its rows.
                case.url = str(folder / "checkpoints")
            if verdict := case.run():
                sys.exit(f"The unbroken run {verdict}. See {log}.")
            pace = (time.monotonic() - start) / case.attempts[0].lines
            self.unbroken[name, ranks, storage] = case, pace
        return self.unbroken[name, ranks, storage]

    def run_case(self, number):
        turn, place = divmod(number, len(SETTINGS))  # A turn takes each setting in the list.
        order = random.Random(f"{self.seed} turn {turn}").sample(SETTINGS, len(SETTINGS))
        name, ranks, storage = order[place]
        unbroken, pace = self.reference(name, ranks, storage)
        rng, in_bucket = random.Random(f"{self.seed} case {number}"), storage == "bucket"
        faults = [draw(rng, ranks, in_bucket, pace) for _ in range(FAULTS_PER_CASE)]
        label = f"case-{number}"
        case = Case(
            SCRIPTS[name],
            ranks,
            data=f"s3://{BUCKET}/{name}" if in_bucket else unbroken.data,
            folder=self.site.disk / label,
            site=self.site,
            log=self.out / f"{label}.log",
            url=f"s3://{BUCKET}/{label}" if in_bucket else None,
            environment={"AWS_ENDPOINT_URL": self.proxy.endpoint},
        )
        verdict = case.run(faults, lambda: in_bucket and rng.random() < 0.5)
        verdict = verdict or case.compare(unbroken)
        self.runs[name, ranks, storage] += 1
        self.verdicts[verdict] += 1
        self.attempts += case.attempts
        self.checked += case.said(CHECKED)
        struck = sum(len(each.struck) for each in case.attempts)
        print(
            f"{time.strftime('%T')} case {number}: {name}, {ranks} rank(s), {storage}, "
            f"{struck} faults, {len(case.attempts)} attempts: "
            + (f"{verdict.upper()}; see {self.out / label}*" if verdict else "the same"),
            flush=True,
        )
        self.clear(case, label, keep=bool(verdict))

    def clear(self, case, label, keep):
        """Delete the case's files and objects, or with `keep` move them beside its log."""
        if case.folder.exists():
            if keep:
                shutil.copytree(case.folder, self.out / label, symlinks=True)
            shutil.rmtree(case.folder)
        store = client()
        pages = store.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{label}/")
        for key in list(filter(None, pages.search("Contents[].Key"))):
            if keep:
                copy = self.out / key.replace(label, f"{label}/bucket", 1)
                copy.parent.mkdir(parents=True, exist_ok=True)
                store.download_file(BUCKET, key, copy)
            store.delete_object(Bucket=BUCKET, Key=key)
        self.proxy.requests.clear()

    def report(self, seconds):
        fresh = sum(each.fresh for each in self.attempts)
        print(f"\nSeed {self.seed}, {seconds / 60:.1f} minutes: {self.runs.total()} runs, ", end="")
        print(f"{len(self.attempts)} attempts, {fresh} of them in new interpreters")
        for (name, ranks, storage), count in sorted(self.runs.items()):
            print(f"{count:6}  {name}, {ranks} rank(s), {storage}")
        struck = Counter(fault.kind for each in self.attempts for fault in each.struck)
        print(f"{struck.total()} faults")
        for kind in KINDS:
            print(f"{struck[kind]:6}  {kind}")
        print(f"{self.checked} restarts checked themselves, and found the same bits")
        print("Runs that")
        for verdict in VERDICTS:
            print(f"{self.verdicts[verdict]:6}  {verdict}")
        print(f"The logs are in {self.out}.")


@contextlib.contextmanager
def small_disk(path):
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "soak", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=30, help="no case starts after this")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: any")
    parser.add_argument("--case", type=int, nargs="+", help="run only these cases of that seed")
    parser.add_argument("--out", type=Path, help="a new folder for logs and failed cases")
    return parser.parse_args()


def main():
    args = parse_arguments()
    if args.out:
        args.out.mkdir(parents=True)
    out = (args.out or Path(tempfile.mkdtemp(prefix="tk-soak-"))).absolute()
    print(f"Seed {args.seed}. The logs go to {out}.", flush=True)
    adopt_orphans()
    for number in (signal.SIGINT, signal.SIGTERM):  # A shell's background job ignores SIGINT.
        signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tk-soak-")))
        site = Site(stack.enter_context(small_disk(scratch / "disk")), scratch / "outage")
        endpoint = stack.enter_context(running_minio())
        proxy = stack.enter_context(Proxy(endpoint))
        proxy.fault = site.answer
        stack.callback(lambda: send(descendants(), signal.SIGKILL))
        wanted = environment(endpoint) | {"NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1"}
        wanted |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TMPDIR": str(scratch)}
        os.environ.clear()
        os.environ.update(wanted)
        CONTEXT.set_forkserver_preload([*PRELOADED, *LIBRARIES])
        client().create_bucket(Bucket=BUCKET)
        soak = Soak(args.seed, out, scratch, site, proxy)
        soak.write_data()
        start = time.monotonic()
        stack.callback(lambda: soak.report(time.monotonic() - start))
        for number in args.case or itertools.count():
            soak.run_case(number)
            if time.monotonic() > start + 60 * args.minutes:
                break
    return 1 if any(soak.verdicts[verdict] for verdict in VERDICTS) else 0


if __name__ == "__main__":
    sys.exit(main())
