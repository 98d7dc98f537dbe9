"""The Checkpointer with state on a GPU."""

import contextlib
import copy
import logging
import os
import sys
from unittest import TestCase

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import forked
from gpu_costs import contexts, no_host_sync, pinned_bytes
from ranks import run_ranks
from tk_ckpt import Checkpointer


def make_state(seed, *, fused=True, shard=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 67), nn.Tanh(), nn.Linear(67, 64)).cuda()
    if shard:
        fully_shard(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=fused)}


def train(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.ones(64, 64, device="cuda")).square().mean().backward()
        state["optimizer"].step()
    return state


def tensors(state):
    moments = state["optimizer"].state_dict()["state"].values()
    found = [*state["model"].state_dict().values(), *(t for m in moments for t in m.values())]
    return [t.full_tensor() if hasattr(t, "full_tensor") else t for t in found]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)  # Devices and dtypes too.


@pytest.mark.gpus(1)
@pytest.mark.parametrize("fused", [True, False])
def test_a_snapshot_is_of_its_step_although_the_next_steps_run(tmp_path, fused):
    state, expected = make_state(0, fused=fused), {}
    with Checkpointer(tmp_path, state) as checkpoints:
        for step in (1, 2):  # The second save reuses the pinned buffer.
            torch.cuda._sleep(500_000_000)  # The host runs far ahead of the device.
            expected[step] = copy.deepcopy(tensors(train(state, 3)))
            checkpoints.save(step)
        train(state, 20)
    for step in (1, 2):
        with Checkpointer(tmp_path, fresh := make_state(1, fused=fused)) as checkpoints:
            checkpoints.restore(step)
        assert_same(tensors(fresh), expected[step])
    assert_same(tensors(train(fresh, 20)), tensors(state))


@pytest.mark.gpus(1)
def test_a_save_in_one_process_does_not_wait_for_the_device(tmp_path):
    with Checkpointer(tmp_path, train(make_state(0), 1)) as checkpoints:
        checkpoints.save(1)
        checkpoints.wait()
        torch.cuda._sleep(5_000_000_000)
        (awake := torch.cuda.Event()).record()
        checkpoints.save(2)
        assert not awake.query()


@pytest.mark.gpus(1)
def test_tensors_return_to_their_kind_of_device_and_load_without_a_gpu(tmp_path):
    images = torch.rand(2, 3, 4, 4, device="cuda").contiguous(memory_format=torch.channels_last)
    generator = torch.Generator("cuda").manual_seed(1)
    state = train(make_state(0), 2) | {"data": [images, torch.ones(1)], "generator": generator}
    with Checkpointer(tmp_path, state) as checkpoints:
        checkpoints.save(5)
        draw, state["data"] = torch.rand(3, device="cuda", generator=generator), None
        checkpoints.restore()
    assert_same(state["data"], [images, torch.ones(1)])
    assert state["data"][0].stride() == images.stride()
    assert_same(torch.rand(3, device="cuda", generator=generator), draw)

    script = (
        "import sys, torch, tk_ckpt\n"
        "from torch import nn\n"
        "model = nn.Sequential(nn.Linear(64, 67), nn.Tanh(), nn.Linear(67, 64))\n"
        "state = dict(model=model, optimizer=torch.optim.AdamW(model.parameters()), data=None)\n"
        "assert tk_ckpt.Checkpointer(sys.argv[1], state).restore() == 5\n"
        "assert not torch.cuda.is_available()\n"
        "torch.save([model[0].weight, state['optimizer'].state[model[0].weight]['exp_avg'],\n"
        "            state['data'][0]], sys.argv[1] + '/cpu.pt')\n"
    )
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = forked.run([sys.executable, "-c", script, tmp_path], env=no_gpu, timeout=200)
    assert ended.returncode == 0, ended.stderr
    weight = state["model"][0].weight
    expected = [weight, state["optimizer"].state[weight]["exp_avg"], images]
    assert_same(torch.load(tmp_path / "cpu.pt"), [tensor.cpu() for tensor in expected])


def _resume(directory, shard):
    def state_of(seed, mine):
        # Large enough for several fingerprint sums, and different only in its last element.
        buffer = torch.zeros(2_200_000, device="cuda")
        buffer[-1] = mine
        return make_state(seed, shard=shard) | {"unmarked": buffer}

    state, fresh = train(state_of(0, dist.get_rank()), 2), state_of(1, -1)
    with Checkpointer(directory, state, every_steps=2) as checkpoints:
        checkpoints.maybe_save(1)
        checkpoints.maybe_save(2)
    with Checkpointer(directory, fresh) as checkpoints:
        assert checkpoints.restore() == 2
    saved = [tensor.to("cpu", copy=True) for tensor in tensors(state)]
    assert fresh["unmarked"][-1].item() == dist.get_rank()
    assert_same(tensors(train(fresh, 1)), tensors(train(state, 1)))
    return saved if dist.get_rank() == 0 else None


@pytest.mark.parametrize("shard", [False, True], ids=["replicated", "fsdp2"])
@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.gpus(n)) for n in (1, 2, 3)])
def test_ranks_of_an_nccl_group_resume_exactly_and_one_process_reads_it(tmp_path, size, shard):
    saved = run_ranks(_resume, size, tmp_path, shard, backend="nccl")[0]
    with Checkpointer(tmp_path, state := make_state(2)) as checkpoints:
        checkpoints.restore()
    assert_same([tensor.cpu() for tensor in tensors(state)], saved)
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*.safetensors")) < (
        sum(tensor.nbytes for tensor in saved) + size * 8_900_000
    )


@pytest.mark.gpus(1)
def test_a_tensor_of_another_stream_may_be_freed_while_its_copy_is_queued(tmp_path):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        state = {"x": torch.ones(1000, device="cuda")}
    torch.cuda.current_stream().wait_stream(side)
    with Checkpointer(tmp_path, state) as checkpoints:
        checkpoints.save(1)  # Pinning the buffer may wait for the GPU.
        checkpoints.wait()
        torch.cuda._sleep(500_000_000)
        checkpoints.save(2)
        address, state["x"] = state["x"].data_ptr(), None
        with torch.cuda.stream(side):
            assert torch.zeros(1000, device="cuda").data_ptr() != address
        checkpoints.restore()
    assert state["x"].tolist() == [1] * 1000


@pytest.mark.gpus(1)
def test_a_state_that_grows_pins_one_buffer_at_a_time_and_none_afterwards(tmp_path):
    state, before = {}, pinned_bytes()
    with Checkpointer(tmp_path, state, keep=1) as checkpoints:
        for step in range(1, 5):
            state["x"] = torch.full((step << 20,), step, dtype=torch.uint8, device="cuda")
            checkpoints.save(step)
            assert pinned_bytes() - before <= (step + 1) << 20
        state["x"] = None
        checkpoints.restore()
    assert pinned_bytes() == before
    assert bool((state["x"] == 4).all())


def _idle_and_with_other_nccl_settings(directory):
    os.environ["NCCL_ALGO"] = "Ring"
    with Checkpointer(directory, state := make_state(0), every_steps=3) as checkpoints:
        with no_host_sync():
            checkpoints.maybe_save(1)
            checkpoints.maybe_save(2)
        checkpoints.maybe_save(3)
    with Checkpointer(directory, state) as checkpoints:
        with TestCase().assertNoLogs("tk.ckpt", "WARNING"):
            checkpoints.restore()
        os.environ.update(NCCL_ALGO="Tree", NCCL_PROTO="Simple", NCCL_DEBUG="WARN")
        with TestCase().assertLogs("tk.ckpt") as logs:
            checkpoints.restore()
    return contexts(), [r.getMessage() for r in logs.records if r.levelname == "WARNING"]


@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.gpus(n)) for n in (1, 3)])
def test_ranks_keep_to_their_gpus_and_hear_once_of_changed_nccl_settings(tmp_path, size):
    ends = run_ranks(_idle_and_with_other_nccl_settings, size, tmp_path, backend="nccl")
    assert [used for used, _ in ends] == [[rank] for rank in range(size)]
    [warning] = [text for _, texts in ends for text in texts]
    assert ": NCCL_ALGO was Ring and is Tree; NCCL_PROTO was unset and is Simple." in warning


def attempt(folder, steps_at_12=1):
    """Crash after step 15. No step may wait for the GPU, though some take fingerprints."""
    state = make_state(0)
    with (
        TestCase().assertLogs("tk.ckpt", logging.INFO) as logs,
        contextlib.suppress(ZeroDivisionError),
        Checkpointer(folder, state, every_steps=10) as checkpoints,
    ):
        for step in range(checkpoints.restore() + 1, 16):
            train(state, steps_at_12 if step == 12 else 1)
            with no_host_sync() if step > 10 else contextlib.nullcontext():
                checkpoints.maybe_save(step)
            if step == 10:
                checkpoints.wait()
        raise ZeroDivisionError
    return "\n".join(logs.output)


@pytest.mark.gpus(1)
def test_a_restart_checks_itself_without_waiting_for_the_device(tmp_path):
    attempt(tmp_path)
    assert "steps 11, 12, 14 have the same bits" in attempt(tmp_path)
    assert "Step 12 differs" in attempt(tmp_path, steps_at_12=2)


def refused_saves(folder):
    torch.manual_seed(0)
    model = nn.Linear(4, 4).cuda().half()
    with Checkpointer(folder, {"model": nn.parallel.DistributedDataParallel(model)}) as checkpoints:
        checkpoints.save(1)
        model.bias.data.view(torch.int16)[2] ^= dist.get_rank() == 1
        checkpoints.save(2)
        with pytest.raises(RuntimeError, match="differ in model/bias.* on rank 1"):
            checkpoints.wait()
        model.bias.data.fill_(torch.inf)
        checkpoints.save(3)
        with pytest.raises(FloatingPointError, match="model/bias. The last good step is 1"):
            checkpoints.wait()
        model.bias.data.zero_()
        checkpoints.maybe_save(4)  # Leaving saves it.
    return sorted(path.name[-1] for path in folder.glob("step-*"))


@pytest.mark.gpus(3)
def test_unequal_replicas_and_infinite_weights_are_refused(tmp_path):
    assert run_ranks(refused_saves, 3, tmp_path, backend="nccl") == [["1", "4"]] * 3
