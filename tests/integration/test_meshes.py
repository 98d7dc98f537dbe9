"""Every kind of parallelism: gradients, exact resume, other meshes, one process and export."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from pages import run_page
from torch import nn
from torch.testing import assert_close

import mesh_job
import tk_all as tk
from ranks import run_alone, run_ranks
from scripts import REPOSITORY
from tk_ckpt._cli import main as tk_ckpt

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="no FSDP2 on the CPU"),
]

# Between them, this sample and that of tests/gpu have every layout.
CASES = [("mlp", "ddp"), ("mlp", "hsdp"), ("mlp", "fsdp2+pp"), ("llama", "fsdp2+tp")]
if mesh_job.FULL_SWEEP:
    CASES = [(kind, layout) for kind in mesh_job.MODELS for layout in mesh_job.MESHES]


def gradients():
    return {kind: mesh_job.plain_gradients(kind, "cpu") for kind in mesh_job.MODELS}


def in_one_process(folder):
    for case in CASES:
        job = mesh_job.restored(folder, case, None, "cpu")
        expected, run = mesh_job.saved_values(folder, case), folder / "-".join(case)
        weights = {name: tensors[0] for name, tensors in expected.items()}
        checkpoint = tk.read_checkpoint(run)
        assert_close(dict(checkpoint["model"]), weights, rtol=0, atol=0)
        job.state["optimizer"].load_state_dict(checkpoint["optimizer"])
        for name, tensors in job.values().items():
            assert_close(tensors[1:], expected[name][1:], rtol=0, atol=0)
        out = folder / "out.safetensors"
        assert tk_ckpt(["export", str(run), "model", str(out)]) == 0
        assert_close(safetensors.torch.load_file(out), weights, rtol=0, atol=0)
        out.unlink()


def test_each_layout_has_the_plain_gradient_resumes_exactly_and_restores_elsewhere(tmp_path):
    mesh_job.check(CASES, "cpu", tmp_path, run_alone(gradients))
    run_alone(in_one_process, tmp_path, timeout=600)


def test_fsdp2_trains_to_the_same_bits_on_one_two_and_three_ranks():
    run_ranks(mesh_job.train_on_one_two_and_three_ranks, 3, "cpu")


def stage_state(names):
    torch.manual_seed(0)
    layers = {name: nn.Linear(2, 2) for name in "abc"}
    model = nn.ModuleDict({name: layers[name] for name in names})
    return {"model": model, "optimizer": tk.build_optimizer(model, {}), "ema": tk.EMA(model)}


def move_layers_between_stages(folder):
    rank = dist.get_rank()
    state = stage_state(["ab", "c"][rank])
    for name, layer in state["model"].items():
        (layer(torch.ones(2)).sum() * ord(name)).backward()
    state["optimizer"].step()
    state["ema"].update()
    with tk.Checkpointer(folder / "named", state) as checkpoints:
        checkpoints.save(1)
    saved = dict(tk.read_checkpoint(folder / "named"))

    moved = stage_state(["a", "bc"][rank])
    with tk.Checkpointer(folder / "named", moved) as checkpoints:
        checkpoints.restore()
    for entry in "model", "ema":
        found = moved[entry].state_dict()
        assert_close(dict(found), {key: saved[entry][key] for key in found}, rtol=0, atol=0)
    for name, layer in moved["model"].items():
        moment = moved["optimizer"].state[layer.bias]["exp_avg"]
        assert moment.tolist() == pytest.approx([0.1 * ord(name)] * 2)

    with (
        tk.Checkpointer(folder / "named", stage_state(["a", "c"][rank])) as checkpoints,
        pytest.raises(Exception, match=r"b\.(weight|bias)"),
    ):
        checkpoints.restore()  # No stage has the layer b.

    torch.manual_seed(rank)
    with tk.Checkpointer(folder / "unnamed", {"model": nn.Linear(2, 2)}) as checkpoints:
        checkpoints.save(1)


def test_layers_move_between_stages_by_name_and_a_lost_or_unnamed_one_is_told(
    tmp_path, capsys, caplog
):
    run_ranks(move_layers_between_stages, 2, tmp_path)
    assert tk_ckpt(["export", str(tmp_path / "unnamed"), "model", f"{tmp_path}/out/"]) != 0
    assert "names that they have in the whole model" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))
    assert list(tk.read_checkpoint(tmp_path / "unnamed")["model"]) == ["weight", "bias"]
    assert "are not the whole model" in caplog.text


def run_the_page(folder):
    page = run_page(REPOSITORY / "docs/meshes.md", folder)
    model, held_out = page["model"].eval(), page["held_out"]
    with torch.no_grad():
        return float(page["norm"]), float((model(held_out) - held_out).square().mean())


def test_the_manuals_page_gives_on_four_ranks_what_it_gives_on_one(tmp_path):
    (tmp_path / "one").mkdir()
    alone = run_alone(run_the_page, tmp_path / "one")
    assert run_ranks(run_the_page, 4, tmp_path) == [pytest.approx(alone, rel=1e-4)] * 4
