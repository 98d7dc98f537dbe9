"""What every back end must do. Each test runs on a local folder and on a bucket."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from bucket_support import MIB, get, keys, pattern, put, restored_step, s3, save_steps, split, steps
from ckpt_support import bits, contents, messages, network, restore, save, train, training
from cli_support import run
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ranks import run_ranks
from tk_ckpt import Checkpointer, list_checkpoints, load_weights, read_checkpoint


@pytest.fixture(params=["folder", "bucket"])
def root(request, tmp_path):
    return request.getfixturevalue("url") if request.param == "bucket" else f"{tmp_path}/é 1"


def _damage(checkpoint, suffix, change):
    """Change a checkpoint's file behind tk's back. A change that returns None deletes it."""
    if isinstance(checkpoint, Path):
        [path] = checkpoint.glob(f"*{suffix}")
        data = change(path.read_bytes())
        return path.unlink() if data is None else path.write_bytes(data)
    [url] = [f"{checkpoint}/{key}" for key in keys(checkpoint) if key.endswith(suffix)]
    data = change(get(url))
    return s3().delete_object(**split(url)) if data is None else put(url, data)


def _flip(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


def _count_data_files(root):
    names = keys(root) if root.startswith("s3:") else map(str, Path(root).rglob("*"))
    return sum(name.endswith(".safetensors") for name in names)


def test_a_resumed_run_ends_with_the_same_bits(root):
    expected = bits(contents(train(training(), range(6))))
    state = training()
    assert restore(root, state) == 0
    save(root, train(state, range(3)), 3)
    state = training(seed=1)
    assert restore(root, state) == 3
    assert bits(contents(train(state, range(3, 6)))) == expected


def test_retention_keeps_the_newest_the_lasting_and_the_best_across_jobs(root):
    scores = [0.1, 0.9, 0.3, 0.2, 0.8, 0.4, 0.1, 0.2, 0.3]
    for numbers in (range(1, 4), range(4, 10)):
        with Checkpointer(root, {"x": 1}, keep=2, keep_every=4, best=("score", "max", 2)) as saver:
            saver.restore()
            for step in numbers:
                saver.save(step, {"score": scores[step - 1]})
            best = saver.best_path
    assert steps(root) == [2, 4, 5, 8, 9]
    assert _count_data_files(root) == 5
    assert read_checkpoint(best).metrics == {"score": 0.9}
    assert best == list_checkpoints(root)[0].path


def test_saving_a_step_again_replaces_it_and_keeps_its_metrics(root):
    save(root, {"x": torch.ones(3)}, 5, metrics={"loss": 1.5})
    held = list_checkpoints(root)[0]
    assert held["x"].tolist() == [1] * 3
    with Checkpointer(root, state := {"x": torch.ones(3)}) as saver:
        saver.restore()
        state["x"].zero_()
        saver.save(5)
    again = read_checkpoint(f"{root}/step-000000005")
    assert (again["x"].tolist(), again.metrics) == ([0] * 3, {"loss": 1.5})
    assert _count_data_files(root) == 1
    with pytest.raises(FileNotFoundError, match="saved again"):
        held["x"]
    with pytest.raises(ValueError, match="already has step 5"):
        save(root, {"x": 1}, 4)


@pytest.mark.parametrize("suffix", [".safetensors", "manifest.json"])
@pytest.mark.parametrize("change", [_flip, lambda data: data[:-1], lambda _: b"", lambda _: None])
def test_damage_falls_back_to_the_checkpoint_before(root, suffix, change):
    save_steps(root, 1, 2)
    _damage(list_checkpoints(root)[-1].path, suffix, change)
    with messages() as told:
        assert restored_step(root) == 1
    assert ["damaged" in text and "Falling back to step 1" in text for text in told] == [True]
    assert run("verify", root)[0] == 1


def test_nothing_sound_is_an_error_and_a_damaged_best_gives_way(root):
    with Checkpointer(root, {"x": torch.ones(99)}, keep=1, best=("score", "max")) as saver:
        saver.save(1, {"score": 9})
        _damage(saver.best_path, ".safetensors", _flip)
        with pytest.raises(ValueError, match=r"No checkpoint in .* is sound"):
            saver.restore()
        saver.save(2, {"score": 5})
        saver.save(3, {"score": 1})
        assert read_checkpoint(saver.best_path).step == 2


def test_going_back_keeps_the_later_checkpoints_aside(root):
    save_steps(root, 1, 2, 3, 4, keep=None)
    assert run("rollback", root, 9)[0] == 2
    status, text = run("rollback", root, 3)
    assert (status, f"(4) to {root}/superseded-1." in text) == (0, True)
    with Checkpointer(root, state := {"x": None}, keep=None) as saver:
        assert saver.restore() == 3
        assert saver.restore(1) == 1
        state["x"] = pattern(2, 400)
        saver.save(2)
    assert steps(root) == [1, 2]
    assert steps(f"{root}/superseded-1") == [4]
    assert steps(f"{root}/superseded-2") == [2, 3]
    assert restored_step(f"{root}/new", fallback=f"{root}/superseded-2/step-000000003") == 3


def test_a_fork_reads_its_source_once_and_never_writes_to_it(root):
    source, fork = f"{root}/a/checkpoints", f"{root}/b"
    save_steps(source, 1, 2)
    with Checkpointer(fork, state := {"x": None}) as saver:
        with pytest.raises(FileNotFoundError, match="does not exist"):
            saver.fork(f"{root}/typo")
        assert saver.fork(f"{root}/a") == 2  # A run's folder.
        state["x"] = pattern(3, 400)
        saver.save(3)
    with messages() as told, Checkpointer(fork, state) as saver:
        assert saver.fork(f"{root}/a") == 3
    assert (told, steps(source), steps(fork), restored_step(fork)) == ([], [1, 2], [2, 3], 3)
    for own in (source, f"{source}/step-000000001", read_checkpoint(source).path):
        with Checkpointer(source, state) as saver, pytest.raises(ValueError, match="own folder"):
            saver.fork(own)
    assert restored_step(f"{root}/c", fallback=[f"{root}/typo", f"{source}/step-000000001"]) == 1
    with pytest.raises(ValueError, match="several folders"):
        read_checkpoint(save_steps(f"{root}/d", 1) or root)


def test_reading_and_every_command(root, tmp_path):
    for missing in (read_checkpoint, list_checkpoints):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            missing(root)
    state = training()
    with Checkpointer(root, state) as saver:
        for step, loss in [(1, 0.25), (2, 0.5)]:
            train(state, [step])
            saver.save(step, {"loss": loss})
    weights, first = bits(dict(state["model"].state_dict())), list_checkpoints(root)[0]
    checkpoint = pickle.loads(pickle.dumps(read_checkpoint(root)))
    assert bits(dict(checkpoint["model"])) == weights
    for source in (root, checkpoint, checkpoint.path):
        load_weights(model := network(5), source, strict=True)
        assert bits(dict(model.state_dict())) == weights
    assert [line.split()[::6] for line in run("ls", root)[1].splitlines()] == [
        ["step-000000001", "loss=0.25"],
        ["step-000000002", "loss=0.5"],
    ]
    assert run("show", root)[1].startswith(f"{checkpoint.path}: step 2")
    assert run("verify", root) == (0, "step-000000001  sound\nstep-000000002  sound\n")
    assert (run("diff", root, checkpoint.path)[0], run("diff", root, first.path)[0]) == (0, 1)
    out = tmp_path / "best.safetensors"
    assert run("export", root, "model", out, "--best", "loss:min")[0] == 0
    assert bits(sorted(load_file(out).items())) == bits(sorted(first["model"].items()))
    save(root, state, 3, keep=1)
    with pytest.raises(FileNotFoundError, match="deleted"):
        first["model"]


def _sharded(seed):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return training(seed, wrap=lambda model: fully_shard(model, mesh=mesh))


def _step(state):
    for parameter in state["model"].parameters():  # torch 2.6 cannot run FSDP2 on the CPU.
        parameter.grad = parameter.detach() + 1
    state["optimizer"].step()
    return state


def _whole(state):
    moments = [value["exp_avg"] for value in state["optimizer"].state.values()]
    return bits([tensor.full_tensor() for tensor in [*state["model"].parameters(), *moments]])


def _save_on_ranks(root):
    state = _step(_sharded(0)) | {"big": pattern(0, 6 * MIB).split(MIB // 4)}
    with Checkpointer(root, state, best=("loss", "min")) as saver:
        saver.save(2, {"loss": 1.0})
        return _whole(state), saver.best_path


def _restore_on_ranks(root):
    state = _sharded(1) | {"big": None}
    assert restore(root, state) == 2
    return _whole(state), torch.equal(torch.cat(state["big"]), pattern(0, 6 * MIB))


def test_fsdp2_on_three_ranks_stores_one_share_each_and_loads_on_two(root):
    [(saved, best), *others] = run_ranks(_save_on_ranks, 3, root)
    assert [path for _, path in others] == [best] * 2
    if isinstance(best, Path):
        sizes = [path.stat().st_size for path in best.glob("rank-*")]
    else:
        sizes = [len(get(f"{best}/{key}")) for key in keys(best) if key.startswith("rank-")]
    assert [size // MIB for size in sizes] == [2, 2, 2]
    assert run_ranks(_restore_on_ranks, 2, root) == [(saved, True)] * 2
