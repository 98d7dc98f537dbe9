"""Today's code runs the programs of each release, and continues their runs, to that release's bits.

The release's own code made `samples/`, on 1 and on 3 ranks; see record.py. `killed-on-N` is the
folder or the bucket that a killed program left, less the paths and the host in its logs.
`result-on-N.json` is from an unbroken run.
"""

import json
import shutil

import pytest
from record import HERE, run_program

from object_store import bucket, client, minio

__all__ = ["bucket", "minio"]

# The step of each stored run's newest checkpoint, by program and number of ranks.
STORED = {
    ("epochs", 1): 5,  # Release 0.1.0.
    ("epochs", 3): 5,
    ("shards", 1): 5,  # Release 0.2.0.
    ("shards", 3): 5,
    ("bucket", 1): 5,
    ("bucket", 3): 5,
    ("fork", 1): 4,  # So today's code forks a run that the release began.
    ("fork", 3): 8,  # So it continues the release's fork.
    ("plain", 1): 5,  # Release 0.3.0.
    ("plain", 3): 5,
}
# A new run shuffles Files in a better order than release 0.2.0 did.
DIFFERS_IN_A_NEW_RUN = {"shards": ["tensors", "batches", "rows"]}


@pytest.fixture
def run(tmp_path, request, monkeypatch):
    """Runs a program, from a stored run if one is named, and returns its result."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(name, ranks, stored_on=None):
        folder, sample = tmp_path / "run", HERE / f"samples/{name}/killed-on-{stored_on}"
        if name == "bucket":
            bucket, s3 = request.getfixturevalue("bucket"), client()
            monkeypatch.setenv("CHECKPOINTS", f"s3://{bucket}/run")
            for path in filter(lambda path: path.is_file(), sample.rglob("*")):
                s3.upload_file(str(path), bucket, f"run/{path.relative_to(sample)}")
        elif stored_on:
            shutil.copytree(sample, folder)
        for outcome in run_program(name, ranks, folder):
            assert outcome.exit_code == 0, outcome.error
        lines = [line for log in folder.rglob("*.log") for line in log.read_text().splitlines()]
        assert lines
        # Another torch than the sample's is rightly announced.
        assert [line for line in lines if "WARNING" in line and "bit for bit" not in line] == []
        return json.loads((folder / "result.json").read_text())

    return run


def recorded(name, ranks):
    return json.loads((HERE / f"samples/{name}/result-on-{ranks}.json").read_text())


@pytest.mark.parametrize(("name", "ranks"), STORED)
def test_a_stored_run_goes_on_to_the_releases_bits_and_rows(run, name, ranks):
    expected = recorded(name, ranks) | {"first_step": STORED[name, ranks]}
    assert run(name, ranks, stored_on=ranks) == expected


@pytest.mark.parametrize(("name", "ranks"), STORED)
def test_a_program_runs_from_the_start_to_the_releases_bits_and_rows(run, name, ranks):
    ignored = dict.fromkeys(DIFFERS_IN_A_NEW_RUN.get(name, ()))
    assert run(name, ranks) | ignored == recorded(name, ranks) | ignored


@pytest.mark.parametrize(("name", "before", "after"), [("shards", 1, 3), ("bucket", 3, 1)])
def test_a_stored_run_that_accumulates_goes_on_with_other_ranks(run, name, before, after):
    assert run(name, after, stored_on=before)["tensors"] == recorded(name, before)["tensors"]
