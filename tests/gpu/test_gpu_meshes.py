"""Every kind of parallelism under NCCL, and FSDP2's bits on any number of GPUs."""

import pytest

import mesh_job
from ranks import run_alone, run_ranks

LAYOUTS = mesh_job.MESHES if mesh_job.FULL_SWEEP else ["fsdp2", "tp", "pp"]


@pytest.mark.sweep
@pytest.mark.gpus(4)
@pytest.mark.timeout(900)
def test_each_layout_has_the_plain_gradient_resumes_exactly_and_restores_elsewhere(tmp_path):
    expected = {"mlp": run_alone(mesh_job.plain_gradients, "mlp", "cuda")}
    mesh_job.check([("mlp", layout) for layout in LAYOUTS], "cuda", tmp_path, expected)


@pytest.mark.gpus(3)
def test_fsdp2_trains_to_the_same_bits_on_one_two_and_three_gpus():
    run_ranks(mesh_job.train_on_one_two_and_three_ranks, 3, "cuda", backend="nccl")
