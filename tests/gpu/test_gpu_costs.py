"""What would cost a run on a GPU time or memory, counted: host syncs, contexts and buffers."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tk_all as tk
from gpu_costs import contexts, no_host_sync, pinned_bytes
from ranks import run_alone, run_ranks
from scripts import REPOSITORY
from simulated_gpus import ACTIVE

pytestmark = pytest.mark.gpus(1)


def wait_for_an_event():
    torch.cuda.current_stream().record_event().synchronize()


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda x: x[0].item(), id="item"),
        pytest.param(lambda x: x.cpu(), id="copy"),
        pytest.param(lambda x: x[x > 0], id="mask"),
        pytest.param(lambda x: torch.tensor(1.0, device="cuda"), id="number"),
        *[pytest.param(lambda x: wait_for_an_event(), id="event")] * ACTIVE,
        *[pytest.param(lambda x: torch.cuda.synchronize(), id="device")] * ACTIVE,
    ],
)
def test_each_kind_of_host_sync_is_counted(wait):
    x = torch.ones(3, device="cuda")
    with pytest.raises((RuntimeError, AssertionError), match="synchroniz"), no_host_sync():
        wait(x)


def quiet_calls(folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()
    loss = model(torch.ones(2, 4, device="cuda")).sum()
    loss.backward()
    meters, ema = tk.Meters(), tk.EMA(model)
    state = {"model": model, "ema": ema, "meters": meters}
    with tk.Checkpointer(folder, state, every_steps=100, every_seconds=600) as checkpoints:
        checkpoints.restore()
        with no_host_sync():
            for step in range(1, 20):
                meters.update(loss=loss, n=2)
                tk.clip_grads(model, 1.0)
                ema.update()
                checkpoints.maybe_save(step)
    return meters.flush()["loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.gpus(3))])
def test_meters_clipping_ema_and_an_idle_maybe_save_never_wait(tmp_path, ranks):
    backend = "nccl" if ranks > 1 else None
    assert run_ranks(quiet_calls, ranks, tmp_path, backend=backend) == [True] * ranks


def readme_loop(folder):
    """Run the README's script. Each step, with the fetch of its batch, may not wait for the GPU."""
    os.chdir(folder)
    if dist.is_initialized():
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
    batches, watched = tk.Loader.steps, []

    def watch(loader, _):
        yield from batches(loader, 12)  # DDP waits to time its first ten steps, and each hundredth.
        with no_host_sync():
            for batch in batches(loader, 40):
                watched.append(batch[0].device)
                yield batch

    tk.Loader.steps = watch
    text = (REPOSITORY / "README.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    return len(watched), {device.index for device in watched}, contexts()


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.gpus(3))])
def test_the_readme_loop_never_waits_and_keeps_to_its_own_gpu(tmp_path, ranks):
    results = run_ranks(readme_loop, ranks, tmp_path, backend="nccl" if ranks > 1 else None)
    assert results == [(28, {rank}, [rank]) for rank in range(ranks)]


class Contexts:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.cuda.is_initialized(), len(contexts())


def contexts_of_workers(method):
    torch.multiprocessing.set_start_method(method)
    tk.seed_everything(0)
    torch.ones(1, device="cuda")
    batches = tk.Loader(Contexts(), 2, num_workers=1, device="cuda")
    return [value for batch in batches for column in batch for value in column.tolist()]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_opens_no_context(method):
    assert run_alone(contexts_of_workers, method) == [0] * 8


def memory_of_each_epoch(folder, workers, ahead):
    model = nn.Linear(70_000, 1).cuda()
    samples = torch.utils.data.TensorDataset(torch.ones(16, 70_000))
    loader = tk.Loader(samples, 4, num_workers=workers, device=None if ahead else "cuda")
    optimizer, held = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with tk.Checkpointer(folder, state) as checkpoints:
        for epoch in loader.epochs(50):
            for (x,) in tk.prefetch(loader, device="cuda") if ahead else loader:
                model(x).sum().backward()
                optimizer.step()
            checkpoints.save(epoch + 1)
            held.append((torch.cuda.memory_reserved(), pinned_bytes()))
    return held


@pytest.mark.parametrize(("workers", "ahead"), [(0, False), (1, False), (0, True)])
def test_memory_is_flat_over_50_epochs_and_50_saves(tmp_path, workers, ahead):
    held = run_alone(memory_of_each_epoch, tmp_path, workers, ahead)
    reserved, pinned = zip(*held, strict=True)
    assert len(held) == 50
    assert max(reserved) == max(reserved[:2]) > 0
    # How many pinned batches are in use at once depends on timing, but it is never more than a few.
    batch = 2 << 20
    assert 0 < max(pinned) <= max(pinned[:2]) + 4 * batch
