"""Store a program's runs on 1 and on 3 ranks: `record.py NAME STEP_TO_DIE_AFTER`.

Run it with the release installed, tests/support on PYTHONPATH and `minio` on PATH. It replaces the
program's samples, so never run it for a program whose release is out.
"""

import json
import os
import runpy
import shutil
import socket
import sys
import tempfile
import warnings
from pathlib import Path

import object_store
from ranks import outcomes

HERE = Path(__file__).parent


def _main(name, *arguments):
    warnings.filterwarnings("error", module="tk_|__main__")
    sys.argv = [f"{name}.py", *map(str, arguments)]
    runpy.run_path(str(HERE / f"programs/{name}.py"), run_name="__main__")


def run_program(name, ranks, *arguments):
    return outcomes(_main, ranks, name, *arguments, backend="gloo" if ranks > 1 else None)


def _record(name, ranks, last_step, scratch):
    samples, client = HERE / "samples" / name, object_store.client()
    bucket = f"runs-on-{ranks}"
    client.create_bucket(Bucket=bucket)
    for attempt, arguments in [("unbroken", []), ("killed", [last_step])]:
        os.environ["CHECKPOINTS"] = f"s3://{bucket}/{attempt}"
        ended = run_program(name, ranks, scratch / attempt, *arguments)
        assert arguments or not any(outcome.exit_code for outcome in ended), ended[0].error
    samples.mkdir(exist_ok=True)
    shutil.copy(scratch / "unbroken/result.json", samples / f"result-on-{ranks}.json")
    killed = samples / f"killed-on-{ranks}"
    shutil.rmtree(killed, ignore_errors=True)
    if objects := client.list_objects_v2(Bucket=bucket, Prefix="killed/").get("Contents"):
        for key in (each["Key"] for each in objects):  # The disk is lost, and the bucket stays.
            (path := killed / key.removeprefix("killed/")).parent.mkdir(parents=True, exist_ok=True)
            client.download_file(bucket, key, str(path))
    else:
        shutil.copytree(scratch / "killed", killed, ignore=shutil.ignore_patterns("cache"))
        _remove_machine(killed, scratch / "killed")


def _remove_machine(sample, origin):
    for path in [*sample.rglob("*.log"), *sample.rglob("*.lock")]:
        text = path.read_text().replace(str(origin), "run")
        path.write_text(text.replace(socket.gethostname(), "node1"))
    for path in sample.rglob("environment.json"):
        neutral = {"command": "python train.py", "directory": "/home/user", "host": "node1"}
        path.write_text(json.dumps(json.loads(path.read_text()) | neutral, indent=2) + "\n")


if __name__ == "__main__":
    with object_store.running_minio() as endpoint, tempfile.TemporaryDirectory() as folder:
        environment = object_store.environment(endpoint) | {"CUDA_VISIBLE_DEVICES": ""}
        os.environ.clear()
        os.environ.update(environment)
        for ranks in (1, 3):
            _record(sys.argv[1], ranks, sys.argv[2], Path(folder, str(ranks)))
