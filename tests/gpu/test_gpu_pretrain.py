"""docs/examples/pretrain.py and its sharded Muon, under NCCL."""

import pytest
import torch

import sharded_muon
from object_store import bucket, minio
from ranks import run_alone, run_ranks

__all__ = ["bucket", "minio"]

pytestmark = [
    pytest.mark.gpus(4),
    pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9"),
]


def test_sharded_matrices_get_the_bits_of_whole_ones_on_any_mesh():
    run_ranks(sharded_muon.check, 4, "cuda", backend="nccl", timeout=560)


def on_a_mesh(bucket, folder):
    import pretrain_job as job  # Not at the top: a machine that skips this test may lack psutil.

    job.warm_up()
    job.prepare_bucket(bucket)
    options = {"ranks": 4, "steps": 9, "kills": 1, "seed": 2}
    unbroken = job.check_lost_machines(bucket, folder, *job.MESH, **options)
    assert "device cuda:0" in unbroken.output
    assert unbroken.rows[-1]["held_out_loss"] < unbroken.rows[0]["loss"] - 0.5


@pytest.mark.timeout(1300)
@pytest.mark.long
def test_two_by_two_mesh_survives_lost_machines(bucket, tmp_path):
    run_alone(on_a_mesh, bucket, tmp_path, timeout=1200)
