"""NaN weights and unequal replicas never become a checkpoint, and the command finds old ones."""

import json
import math
import random

import pytest
import torch
import torch.distributed as dist
from bucket_support import steps
from ckpt_support import (
    Box,
    folder,
    leftovers,
    messages,
    network,
    rank,
    restore,
    save,
    steps_in,
    train,
    training,
    until,
)
from cli_support import run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel

from ranks import run_ranks
from tk_ckpt import Checkpointer, PerRank, read_checkpoint
from tk_ckpt._format.manifest import seal


def _nan_batch_at_step_25(directory, wrap=lambda model: model):
    state = training(wrap=wrap)
    with (  # noqa: PT012
        pytest.raises(FloatingPointError) as caught,
        Checkpointer(directory, state, every_steps=10) as checkpoints,
    ):
        for step in range(1, 61):
            state["optimizer"].zero_grad()
            batch = torch.randn(8, 5) * (math.nan if (step, rank()) == (25, 0) else 1)
            state["model"](batch).square().mean().backward()
            state["optimizer"].step()
            checkpoints.maybe_save(step)
    for part in ("Step 30", "model/0.weight", "good step is 20", "recipes.md#skipping-a-bad-batch"):
        assert part in str(caught.value)
    assert restore(directory, training(wrap=wrap)) == 20


def test_a_nan_batch_stops_the_job_and_costs_no_checkpoint(tmp_path):
    _nan_batch_at_step_25(tmp_path)
    assert (steps_in(tmp_path), leftovers(tmp_path)) == ([10, 20], [])


def test_nor_does_it_in_a_bucket(url):
    _nan_batch_at_step_25(url)
    assert steps(url) == [10, 20]


def _on_ranks(root):
    _nan_batch_at_step_25(root / "ddp", DistributedDataParallel)
    if not hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 needs that on the CPU.
        return
    _nan_batch_at_step_25(root / "fsdp", fully_shard)
    state = training(wrap=fully_shard)
    if rank() == 2:
        state["model"][0].weight.detach().to_local()[0, 0] = math.inf
    with pytest.raises(FloatingPointError, match=r"in model/0.weight\. No step is saved"):
        save(root / "one shard", state)


def test_all_ranks_raise_under_ddp_and_fsdp2(tmp_path):
    run_ranks(_on_ranks, 3, tmp_path)


def test_the_job_stops_at_its_next_step_and_not_only_at_its_next_save(tmp_path):
    state = {"weight": torch.tensor(math.nan, requires_grad=True)}
    with Checkpointer(tmp_path, state) as checkpoints:
        checkpoints.save(1)
        with pytest.raises(FloatingPointError):
            until(lambda: checkpoints.maybe_save(2))
        state["weight"].data.zero_()
    assert steps_in(tmp_path) == []


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_one_bad_value_is_found_anywhere_and_the_largest_finite_ones_are_not(tmp_path, name):
    draw, dtype = random.Random(name), getattr(torch, name)
    sizes = [1, 3, 1000, 600_000, 7]
    model = nn.ParameterList(
        torch.full((size,), torch.finfo(dtype).max, dtype=dtype) for size in sizes
    )
    model[2].data.neg_()
    with Checkpointer(tmp_path, {"model": model}) as checkpoints:
        for index, bad in enumerate([math.inf, -math.inf, math.nan, -math.nan, -math.inf]):
            data, at = model[index].data, draw.randrange(sizes[index])
            good, data[at] = data[at].clone(), bad
            checkpoints.save(1)
            with pytest.raises(FloatingPointError, match=rf"in model/{index}\."):
                checkpoints.wait()
            data[at] = good
        checkpoints.save(1)
    assert steps_in(tmp_path) == [1]


@pytest.mark.parametrize("inside", [False, True])
def test_moments_and_buffers_count_too(tmp_path, inside):
    class Trainer:
        def __init__(self, parts):
            vars(self).update(parts)

        def state_dict(self):
            return {f"the {name}": part.state_dict() for name, part in vars(self).items()}

        def load_state_dict(self, state):
            pass

    parts = train(training(), [0])
    parts["model"].register_buffer("mean", torch.zeros(2))
    moment = parts["optimizer"].state[parts["model"][3].bias]["exp_avg_sq"]
    with Checkpointer(tmp_path, {"trainer": Trainer(parts)} if inside else parts) as checkpoints:
        for tensor, bad, name in [
            (moment, math.inf, "optimizer/state/5/exp_avg_sq"),
            (parts["model"].mean, math.nan, "model/mean"),
        ]:
            tensor[1] = bad
            checkpoints.save(1)
            with pytest.raises(FloatingPointError, match=name):
                checkpoints.wait()
            tensor[1] = 0


class _Casting(Box):
    def state_dict(self):
        return {name: tensor.half() for name, tensor in self.value.state_dict().items()}


@pytest.mark.parametrize("entry", [_Casting, lambda model: {"bare": list(model.parameters())}])
def test_so_do_parameters_that_a_state_dict_casts_or_that_are_listed_bare(tmp_path, entry):
    with Checkpointer(tmp_path, {"odd": entry(model := network())}) as checkpoints:
        checkpoints.save(1)
        model[3].bias.data[0] = math.nan
        checkpoints.save(2)
        with pytest.raises(FloatingPointError, match="in odd.*last good step is 1"):
            checkpoints.wait()


def test_masks_placeholders_meters_and_a_scalers_skipped_steps_raise_nothing(tmp_path):
    model = nn.Linear(2, 1)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("unset", torch.tensor(math.nan))
    model.frozen_mask = nn.Parameter(torch.tensor(-math.inf), requires_grad=False)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    state = {"model": model, "optimizer": optimizer, "scaler": scaler}
    state |= {"meter": Box(torch.tensor(math.nan)), "best": [math.inf, torch.tensor(math.inf)]}
    with Checkpointer(tmp_path, state, every_steps=1) as checkpoints:
        for step, value in enumerate([math.inf, 1, math.nan], 1):
            optimizer.zero_grad()
            state["loss"] = model(torch.full((2,), float(value))).sum()
            scaler.scale(state["loss"]).backward()
            scaler.step(optimizer)
            scaler.update()
            checkpoints.maybe_save(step)
    assert (scaler.get_scale(), steps_in(tmp_path)) == (2**14, [1, 2, 3])
    assert run("verify", tmp_path)[0] == 0


def _as_before_version_3(checkpoint):
    fields = json.loads((checkpoint / "manifest.json").read_bytes())
    for name in ("checksum", "head_checksum", "non_finite", "kept"):
        del fields[name]
    (checkpoint / "manifest.json").write_bytes(seal(fields))


@pytest.mark.parametrize("old", [False, True])
def test_allow_nan_saves_them_and_verify_and_show_report_them(tmp_path, old):
    state = train(training(), [0])
    state["model"].register_buffer("mask", torch.tensor(-math.inf))
    state["meter"] = torch.tensor(math.nan)
    with Checkpointer(tmp_path, state, allow_nan=True) as checkpoints:
        checkpoints.save(1)
        state["model"][3].bias.data[0] = math.inf
        checkpoints.save(2)
    for step in (1, 2) if old else ():
        _as_before_version_3(folder(tmp_path, step))
    assert read_checkpoint(tmp_path)["model"]["3.bias"][0] == math.inf
    finding = "NaN or infinity in model/3.bias\n"
    assert run("verify", tmp_path) == (1, f"step-000000001  sound\nstep-000000002  {finding}")
    assert finding in run("show", tmp_path)[1]


def _flip_a_bit(model, victim):
    if rank() == victim:
        model[3].weight.data.view(torch.int32)[1, 2] ^= 1


def _replicas(root):
    state = train(training(wrap=DistributedDataParallel), range(2))  # Its buffers differ by rank.
    with Checkpointer(root / "ddp", state, keep=1) as checkpoints:
        checkpoints.save(1)
        for victim in range(3):
            _flip_a_bit(state["model"].module, victim)
            checkpoints.save(2)
            with pytest.raises(RuntimeError, match=rf"in model/3.weight: .* on rank {victim}\."):
                checkpoints.wait()
            _flip_a_bit(state["model"].module, victim)
    assert steps_in(root / "ddp") == [1]
    _flip_a_bit(state["model"].module, 1)
    save(root / "marked", {"model": PerRank(state["model"])})
    save(root / "unwrapped", state | {"model": state["model"].module})

    # Only the ranks of one DDP are compared, and not on what it is told to ignore.
    groups = dist.new_group([0, 1]), dist.new_group([2])
    model = network(seed=rank())
    model._ddp_params_and_buffers_to_ignore = ["0.weight"]
    save(root / "groups", {"m": DistributedDataParallel(model, process_group=groups[rank() // 2])})

    mesh = init_device_mesh("cpu", (3,))
    copies = DTensor.from_local(torch.full((2,), float(rank() == 1)), mesh, [Replicate()])
    with pytest.raises(ValueError, match=r"'copies': its replicas differ, .* on rank 1\."):
        save(root / "mesh", {"copies": copies})

    told = []
    for name, seed, mark in [("equal", 0, None), ("own", rank(), None), ("per rank", 0, PerRank)]:
        state = training(seed)
        entries = state | {"model": mark(state["model"])} if mark else state
        with messages() as logged, Checkpointer(root / name, entries) as checkpoints:
            for step in range(3):
                checkpoints.save(step)
                train(state, [step])
        told.append(logged)
    return told


def test_replicas_that_differ_are_refused_inside_ddp_and_pointed_out_outside(tmp_path):
    ([notice], *others), *other_ranks = run_ranks(_replicas, 3, tmp_path)
    assert ("model/0.weight" in notice, "PerRank" in notice) == (True, True)
    assert (others, other_ranks) == ([[], []], [[[], [], []]] * 2)
    assert [run("verify", tmp_path / name)[0] for name in ("ddp", "marked", "own")] == [0, 0, 0]
    _as_before_version_3(folder(tmp_path / "unwrapped", 1))
    finding = "replicas differ in model/3.weight (the first on rank 1)\n"
    assert run("verify", tmp_path / "unwrapped") == (1, f"step-000000001  {finding}")
    assert finding in run("show", tmp_path / "unwrapped")[1]
