"""Starting from another run's checkpoint, or from a `torch.save` file."""

import argparse
import os

import numpy as np
import pytest
import torch
from ckpt_support import (
    Tally,
    bits,
    contents,
    flip,
    folder,
    rank,
    restore,
    restored_count,
    save_counts,
    train,
    training,
)

from ranks import run_ranks


def test_the_first_fallback_that_exists_is_read_only_if_the_folder_has_none(tmp_path):
    own, other = tmp_path / "own", tmp_path / "other"
    save_counts(other, 7, 8)
    assert restored_count(own, fallback=[tmp_path / "absent.pt"]) == 0
    assert restored_count(own, fallback=[tmp_path / "absent.pt", other, folder(other, 7)]) == 8
    assert restored_count(own, fallback=str(folder(other, 7))) == 7
    assert restored_count(own, 7, fallback=other) == 7
    save_counts(own, 1)
    assert restored_count(own, fallback=[other]) == 1
    flip(folder(own, 1) / "manifest.json")
    with pytest.raises(ValueError, match="No checkpoint .* is sound"):
        restored_count(own, fallback=[other])


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_a_torch_file_resumes_exactly_and_none_of_its_code_runs(tmp_path, prefix):
    old = train(training(), range(3))
    file = contents(old) | {"step": 3, "epoch": 1, "best": np.float64(0.5)}
    file["model"] = {prefix + key: value for key, value in file["model"].items()}
    file |= {"args": argparse.Namespace(lr=0.1), "trap": Trap(tmp_path / "ran")}
    torch.save(file, tmp_path / "last.pt")
    state = training(seed=1) | {"epoch": 0, "best": None}
    assert restore(tmp_path / "own", state, fallback=[tmp_path / "last.pt"]) == 3
    assert (state.pop("epoch"), state.pop("best")) == (1, 0.5)
    assert bits(contents(train(state, [3]))) == bits(contents(train(old, [3])))
    with pytest.raises(ValueError, match="'trap'.*mkdir"):
        restore(tmp_path / "own", {"trap": None}, fallback=[tmp_path / "last.pt"])
    assert not (tmp_path / "ran").exists()


def test_a_torch_file_that_does_not_fit_raises_and_changes_nothing(tmp_path):
    path = tmp_path / "last.pt"
    state = training(seed=1, width=8)
    before = contents(state)
    saved = contents(train(training(), [0]))
    for file, message in [
        ({"model": before["model"]}, "no entry 'optimizer'"),
        (saved | {"model": before["model"]}, r"'optimizer' does not fit.*\(8, 5\).*\(7, 5\)"),
        (saved, "'model' does not fit"),
        (saved | {"step": 1.5}, "'step'.*1.5"),
        ([1], "holds a list"),
    ]:
        torch.save(file, path)
        with pytest.raises(ValueError, match=message):
            restore(tmp_path / "own", state, fallback=[path])
        assert bits(contents(state)) == bits(before)
    torch.save(saved | {"model": before["model"]}, path)
    assert restore(tmp_path / "own", state, fallback=[path], skip=["optimizer"]) == 0


def _from_file(directory):
    state = {"tally": Tally(), "x": torch.zeros(2)}
    restore(directory / "own", state, fallback=directory / "last.pt")
    assert state["x"].tolist() == [1, 1]
    return rank(), state["tally"].value


def test_a_torch_file_counts_as_one_ranks_state(tmp_path):
    torch.save({"tally": {"value": 5}, "x": torch.ones(2)}, tmp_path / "last.pt")
    assert run_ranks(_from_file, 3, tmp_path) == [(0, 5), (1, 0), (2, 0)]
