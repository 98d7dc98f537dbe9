"""FSDP2 and other DTensor state."""

import os

import pytest
import torch
import torch.distributed as dist
from ckpt_support import Box, bits, contents, data_files, folder, loaded, rank, restore, save
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from ranks import run_ranks
from tk_ckpt import PerRank
from tk_ckpt._cli import main


def _mesh(*shape, **options):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), **options)


def _state(seed, sharded=True):
    torch.manual_seed(seed)
    # Over three ranks, 5 rows split unevenly, and 2 rows leave a rank with none.
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    if sharded:
        fully_shard(model[0], mesh=(mesh := _mesh()))
        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def _step(state):
    state["optimizer"].zero_grad()
    if hasattr(torch.cpu.Stream, "record_event"):
        state["model"](torch.full((2, 4), 1.0 + rank())).square().sum().backward()
    else:  # torch 2.6 shards a model on the CPU, but cannot run it there.
        for parameter in state["model"].parameters():
            parameter.grad = parameter.detach() + 1
    state["optimizer"].step()
    return state


def _whole(value):
    if isinstance(value, DTensor):
        return value.full_tensor()
    if hasattr(value, "state_dict"):
        return _whole(value.state_dict())
    return {key: _whole(item) for key, item in value.items()} if isinstance(value, dict) else value


def _save_fsdp(directory):
    state = _step(_state(0))
    save(directory, state)
    at_save = bits(_whole(state))
    restore(directory, fresh := _state(1))
    assert bits(_whole(_step(fresh))) == bits(_whole(_step(state)))
    return at_save


def _load_fsdp(directory, again):
    restore(directory, state := _state(2))
    save(again, state)
    found = bits(_whole(state))
    _step(state)
    return found


def test_fsdp2_resumes_exactly_and_loads_on_any_world_size_sharded_or_not(tmp_path):
    three, two, one = tmp_path / "3", tmp_path / "2", tmp_path / "1"
    saved = run_ranks(_save_fsdp, 3, three)[0]
    assert run_ranks(_load_fsdp, 2, three, two) == [saved] * 2
    restore(two, plain := _state(3, sharded=False))
    assert bits(_whole(plain)) == saved
    save(one, plain)
    assert run_ranks(_load_fsdp, 3, one, tmp_path / "back") == [saved] * 3
    assert main(["diff", str(three), str(one)]) == 0
    torch.save(contents(plain), tmp_path / "plain.pt")
    assert run_ranks(_from_file, 3, tmp_path) == [saved] * 3


def _from_file(directory):
    restore(directory / "none", state := _state(4), fallback=directory / "plain.pt")
    return bits(_whole(state))


def _values():
    return torch.arange(7 * 6 * 5, dtype=torch.float32).view(7, 6, 5).bfloat16()


def _between_placements(directory):
    line, square = _mesh(), _mesh(2, 2)
    layouts = [
        *((line, [placement]) for placement in (Shard(0), Shard(1), Shard(2), Replicate())),
        *((square, [Replicate(), Shard(0)]), (square, [Shard(2), Shard(0)])),
        (square, [Shard(0), Shard(0)]),
    ]
    save(directory, {str(n): distribute_tensor(_values(), *how) for n, how in enumerate(layouts)})
    for how in layouts:
        state = {str(n): distribute_tensor(_values() * 0, *how) for n in range(len(layouts))}
        restore(directory, state)
        expected = distribute_tensor(_values(), *how).to_local()
        assert all(torch.equal(tensor.to_local(), expected) for tensor in state.values())
    assert torch.equal(loaded(directory, "5"), _values())

    # State that an object makes on first use has no live tensor to go by.
    weight = distribute_tensor(_values(), line, [Shard(1)])
    save(directory, {"weight": weight, "lazy": Box(weight * 2)}, 2)
    restore(directory, {"weight": weight, "lazy": (lazy := Box())})
    assert torch.equal(lazy.value.to_local(), weight.to_local() * 2)

    unequal = torch.full((2,), float(rank()))
    with pytest.raises(TypeError, match="'sum' is a DTensor placed as"):
        save(directory, {"sum": DTensor.from_local(unequal, line, [Partial()])}, 3)
    with pytest.raises(ValueError, match="'copy'.*replicas differ"):
        save(directory, {"copy": DTensor.from_local(unequal, line, [Replicate()])}, 3)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))
    expected, mesh = contents({"model": model})["model"], _mesh(2, 2, mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    save(directory / "tp", {"model": model})
    save(directory / "tp", {"model": fully_shard(model, mesh=mesh["dp"])}, 2)
    for step in (1, 2):
        assert bits(loaded(directory / "tp", "model", step)) == bits(expected)
        restore(directory / "tp", {"model": model}, step)
        assert bits(_whole(model)) == bits(dict(expected))


def test_any_placement_loads_as_any_other_and_replicas_are_stored_once(tmp_path):
    run_ranks(_between_placements, 4, tmp_path)
    sizes = [path.read_bytes() for path in data_files(folder(tmp_path, 1))]
    assert sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in sizes) == 7 * 420


def _large(values):
    return {"x": distribute_tensor(values, _mesh(), [Shard(0)])}


def _save_large(directory):
    save(directory, _large(torch.arange(6_000_000.0)))


def _bytes_read(directory):
    counts, real = [], os.preadv
    os.preadv = lambda *args: counts.append(count := real(*args)) or count
    restore(directory, state := _large(torch.zeros(6_000_000)))
    assert torch.equal(state["x"].full_tensor(), torch.arange(6_000_000.0))
    return sum(counts)


def test_each_rank_writes_and_reads_only_its_share(tmp_path):
    run_ranks(_save_large, 2, tmp_path)
    assert all(path.stat().st_size < 12_001_000 for path in data_files(folder(tmp_path, 1)))
    assert max(run_ranks(_bytes_read, 3, tmp_path)) < 8_000_000 + 2 * 2**20


def _reshard_into_shards(directory):
    tensor = distribute_tensor(torch.zeros(5), _mesh(), [Shard(0)])
    restore(directory, {"x": PerRank(tensor, reshard=lambda states, *_: states[0] * 2)})
    return tensor.to_local().tolist()


def test_a_reshard_function_may_return_whole_tensors_for_sharded_state(tmp_path):
    save(tmp_path, {"x": torch.arange(5.0)})
    assert run_ranks(_reshard_into_shards, 3, tmp_path) == [[0, 2], [4, 6], [8]]
