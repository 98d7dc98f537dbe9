"""After `tk-ckpt rollback`, the unchanged script ends as if the later steps had never run."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import tk_all as tk
from ranks import outcomes
from tk_ckpt._cli import main as tk_ckpt


def script(out, sharded, spike=None, kill=None):
    """Train for 12 steps. A `spike` is a fault that ruins the weights, yet gets the best score."""
    tk.seed_everything(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Dropout(), torch.nn.Linear(6, 1))
    data = list(torch.randn(30, 4))
    if sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    else:
        model = tk.parallelize(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loader, run = tk.Loader(data, 6, shuffle=True, seed=0), tk.Run(out)
    state = {"model": model, "optimizer": optimizer, "loader": loader, "run": run}
    state["rng"] = tk.RandomState()
    checkpoints = tk.Checkpointer(run.dir / "checkpoints", state, keep=None, best=("loss", "min"))
    with run, checkpoints:
        step = checkpoints.restore()
        for x in loader.steps(12):
            step += 1
            optimizer.zero_grad()
            loss = model(x).square().mean()
            (loss * (-1e3 if step == spike else 1)).backward()
            optimizer.step()
            scores = {"loss": -1.0 if step == spike else loss.item()}
            run.log(step, scores)
            if step == kill:
                checkpoints.wait()
                if dist.is_initialized():
                    dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            if step % 2 == 0:
                checkpoints.save(step, scores)
    return checkpoints.best_path.name


def unbroken_and_spiked(root, sharded):
    return script(root / "unbroken", sharded), script(root / "run", sharded, spike=8)


def rows(run):
    return [(row["step"], row["loss"]) for row in tk.read_metrics(run)]


@pytest.mark.parametrize(("ranks", "sharded"), [(1, False), (3, False), (3, True)])
def test_weights_rows_and_the_best_follow_a_rollback_and_a_kill(ranks, sharded, tmp_path):
    def launch(function, *arguments, code=0):
        ended = outcomes(function, ranks, *arguments, backend="gloo" if ranks > 1 else None)
        assert ended[0].exit_code == code, ended[0].error
        return ended[0].value

    if sharded and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    best, spiked_best = launch(unbroken_and_spiked, tmp_path, sharded)
    assert spiked_best == "step-000000008"
    assert tk_ckpt(["diff", str(unbroken), str(run)]) == 1

    assert tk_ckpt(["rollback", str(run), "4"]) == 0
    launch(script, run, sharded, None, 7, code=-signal.SIGKILL)
    assert [each.step for each in tk.list_checkpoints(run)] == [2, 4, 6]
    assert launch(script, run, sharded) == best
    assert rows(run) == rows(unbroken)
    assert tk_ckpt(["diff", str(unbroken), str(run)]) == 0
    assert tk.read_checkpoint(run / "checkpoints" / "superseded-1").step == 12

    assert tk_ckpt(["export", str(run), "model", f"{tmp_path}/best/", "--best", "loss:min"]) == 0
    expected = dict(tk.read_checkpoint(unbroken / "checkpoints" / best)["model"])
    exported = load_file(tmp_path / "best" / "model.safetensors")
    torch.testing.assert_close(exported, expected, rtol=0, atol=0)
