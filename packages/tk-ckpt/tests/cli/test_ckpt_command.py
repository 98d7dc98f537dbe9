"""The tk-ckpt command."""

import sys

import pytest
import torch
from ckpt_support import (
    bits,
    data_files,
    every_kind_of_data,
    flip,
    folder,
    network,
    rank,
    save,
    save_counts,
    train,
    training,
)
from cli_support import run
from safetensors.torch import load_file

import forked
from ranks import run_ranks
from tk_ckpt import Checkpointer, PerRank


def test_ls_lists_steps_and_metrics(tmp_path):
    save(tmp_path, {}, 1, 20, metrics={"loss": 0.25})
    command = [sys.executable, "-m", "tk_ckpt", "ls", tmp_path]
    lines = forked.run(command, check=True).stdout
    assert [line.split()[0] for line in lines.splitlines()] == ["step-000000001", "step-000000020"]
    assert lines.count("loss=0.25") == 2


def test_show_names_entries_shapes_and_values_and_escapes_control_codes(tmp_path):
    save(tmp_path, train(training(), [0]) | {"\x1b[2J": "a\nb", "data": every_kind_of_data()}, 1, 2)
    status, text = run("show", tmp_path)
    assert status == 0
    for part in (
        "step 2",
        "model: 9 tensors",
        "model/0.weight: float32 [7, 5]",
        r"\x1b[2J: 'a\nb'",
    ):
        assert part in text
    assert "\x1b" not in text
    assert "param_groups/0/lr: 0.01" in run("show", folder(tmp_path, 1), "--all")[1]


def test_show_gives_each_tensors_norm(tmp_path):
    large = torch.full((2**22,), 60_000, dtype=torch.float16)
    save(
        tmp_path, {"a": torch.tensor([3, -4]), "b": large, "c": torch.tensor([3j]), "d": large > 0}
    )
    lines = [line for line in run("show", tmp_path)[1].splitlines() if line.startswith("  ")]
    assert [line.partition(", norm ")[2] for line in lines] == ["5", "1.2288e+08", "3", ""]


def test_verify_checks_every_checkpoint_of_a_folder(tmp_path):
    save_counts(tmp_path, 1, 2)
    assert run("verify", tmp_path) == (0, "step-000000001  sound\nstep-000000002  sound\n")
    flip(data_files(folder(tmp_path, 1))[0])
    status, text = run("verify", tmp_path)
    assert status == 1
    assert "step-000000001 is damaged" in text
    assert run("verify", folder(tmp_path, 2))[0] == 0
    assert run("diff", folder(tmp_path, 1), folder(tmp_path, 1))[0] == 1
    assert run("export", folder(tmp_path, 1), "x", tmp_path / "x.safetensors")[0] == 1
    assert not (tmp_path / "x.safetensors").exists()


@pytest.mark.parametrize(
    ("a", "b", "how"),
    [
        (
            torch.tensor([1.0, 2.0]),
            torch.tensor([1.0, 2.5]),
            "1 of 2 elements differ, by up to 0.5",
        ),
        (torch.tensor(0.0), torch.tensor(-0.0), "1 of 1 elements differ"),
        (torch.zeros(2), torch.zeros(2).int(), "float32 [2] vs int32 [2]"),
        (1, 1.0, "1 vs 1.0"),
        ([1], (1,), "list of 1 vs tuple of 1"),
        ({1: 0}, {True: 0}, "0 vs absent"),
        ({"lr": [0.1]}, {"lr": [0.2]}, "x/lr/0: 0.1 vs 0.2"),
    ],
)
def test_diff_tells_where_and_how_bits_differ(tmp_path, a, b, how):
    save(tmp_path / "a", {"x": a, "same": every_kind_of_data()}, 1)
    save(tmp_path / "b", {"same": every_kind_of_data(), "x": b}, 2)
    status, text = run("diff", tmp_path / "a", tmp_path / "b")
    assert status == 1
    assert how in text
    assert "same" not in text
    equal = run("diff", tmp_path / "a", tmp_path / "b", "--only", "same")
    assert equal == (0, "equal (steps 1 and 2)\n")


def test_diff_compares_the_state_that_a_state_dict_lacks(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        model = network()
        model.noise = torch.Generator().manual_seed(seed)
        with Checkpointer(tmp_path / name, {"model": model}) as checkpoints:
            torch.rand(1, generator=model.noise)
            checkpoints.save(1)
    assert run("diff", tmp_path / "a", tmp_path / "b")[0] == 0
    status, text = run("diff", tmp_path / "a", tmp_path / "c")
    assert (status, "model/noise" in text) == (1, True)


def test_show_says_where_a_fork_came_from(tmp_path):
    save(tmp_path / "source", {"x": 1}, 7)
    with Checkpointer(tmp_path / "fork", {"x": 0}) as checkpoints:
        checkpoints.save(checkpoints.fork(tmp_path / "source") + 1)
    assert f"from {folder(tmp_path / 'source', 7)} at step 7" in run("show", tmp_path / "fork")[1]
    assert "forked" not in run("show", tmp_path / "source")[1]


def _save_ranks(directory):
    for name in ("a", "b"):
        mine = torch.tensor(rank() + (name == "b" and rank() == 2))
        save(directory / name, {"model": [network(), torch.eye(2).T], "mine": PerRank(mine)})


def test_diff_compares_every_rank_and_replicated_entries_across_world_sizes(tmp_path):
    run_ranks(_save_ranks, 3, tmp_path)
    save(tmp_path / "c", {"model": [network(), torch.eye(2).T], "mine": torch.tensor(0), "more": 1})
    a, b, c = (tmp_path / name for name in "abc")
    assert run("diff", a, b) == (1, "different (step 1)\n  mine (rank 2): 1 of 1 elements differ\n")
    assert "world size 3 vs 1\n  more: only in the second" in run("diff", a, c)[1]
    assert run("diff", a, c, "--only", "model")[0] == 0


def test_export_writes_a_file_that_safetensors_loads_into_the_model(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 2), torch.nn.Conv2d(2, 2, 2))
    model.to(memory_format=torch.channels_last)[1].weight = model[0].weight
    save(tmp_path, {"model": torch.compile(model, backend="eager")})
    out = tmp_path / "new" / "model.safetensors"
    assert run("export", tmp_path, "model", out)[0] == 0
    assert bits(sorted(load_file(out).items())) == bits(sorted(model.state_dict().items()))
    assert list(out.parent.iterdir()) == [out]


def test_misuse_exits_2_with_a_message(tmp_path):
    save(tmp_path / "run", {"n": 1, "z": torch.ones(1, dtype=torch.complex128)})
    good, out = tmp_path / "run", tmp_path / "out.safetensors"
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        (["verify", tmp_path / "absent"], "does not exist"),
        (["ls", good / ".lock"], "is not a folder"),
        (["verify", tmp_path / "empty"], "holds no checkpoint"),
        (["diff", good, good, "--only", "m"], "Neither checkpoint has the entry 'm'"),
        (["export", good, "m", out], "It has: n, z"),
        (["export", good, "n", out], "holds no tensor"),
        (["export", good, "z", out], "torch.complex128 tensor named 'z'"),
        (["export", good, "z", data_files(folder(good, 1))[0]], "a checkpoint's own file"),
    ]:
        status, text = run(*arguments)
        assert (status, message in text) == (2, True), text
    assert run()[0] == 2


def test_every_command_takes_a_runs_folder(tmp_path):
    save_counts(tmp_path / "run" / "checkpoints", 1, 2)
    (tmp_path / "run" / "tensorboard").mkdir()
    for command, *rest in [
        ["ls"],
        ["show"],
        ["verify"],
        ["diff", tmp_path / "run"],
        ["export", "x", tmp_path / "x.safetensors"],
    ]:
        status, text = run(command, tmp_path / "run", *rest)
        assert (status, "step 2" in text or "step-000000002" in text) == (0, True), text
