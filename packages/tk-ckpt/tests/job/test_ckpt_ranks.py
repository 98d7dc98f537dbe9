"""Replicated and per-rank state, on real ranks."""

import logging
import os
from pathlib import Path
from unittest import TestCase, mock

import pytest
import torch
from ckpt_support import (
    Box,
    Tally,
    bits,
    contents,
    data_files,
    flip,
    folder,
    loaded,
    network,
    rank,
    restore,
    restored_count,
    save,
    save_counts,
    train,
    training,
)
from torch.nn.parallel import DistributedDataParallel

from ranks import run_ranks
from tk_ckpt import Checkpointer, PerRank
from tk_ckpt._save import sharing


def _ddp(model):
    # This option keeps DDP's order of summation the same after a restart.
    return DistributedDataParallel(model, find_unused_parameters=True)


def _resume_stock_ddp(directory):
    state = train(training(wrap=_ddp), range(3))
    save(directory, state, 3)
    at_save = contents(state)
    fresh = training(seed=1, wrap=_ddp)
    assert restore(directory, fresh) == 3
    assert bits(contents(fresh)) == bits(at_save)
    assert bits(contents(train(fresh, [3, 4]))) == bits(contents(train(state, [3, 4])))
    return {key.removeprefix("module."): value for key, value in at_save["model"].items()}


def test_stock_ddp_resumes_exactly_and_takes_rank_0s_buffers_on_another_world(tmp_path, caplog):
    saved = run_ranks(_resume_stock_ddp, 3, tmp_path)
    assert not torch.equal(saved[0]["1.running_mean"], saved[1]["1.running_mean"])
    state = training(seed=2)
    assert restore(tmp_path, state) == 3
    assert bits(dict(state["model"].state_dict())) == bits(saved[0])
    assert "1.running_mean" in caplog.text
    assert "rank 0's" in caplog.text


def _large_state():
    torch.manual_seed(0)
    return {"many": [torch.randn(100_000) for _ in range(12)], "huge": torch.randn(3001, 2100)}


def _save_large(directory):
    save(directory, _large_state())
    assert bits(loaded(directory, "huge")) == bits(_large_state()["huge"])


def test_replicated_state_is_stored_once_and_spread_over_the_ranks(tmp_path):
    run_ranks(_save_large, 3, tmp_path)
    sizes = [path.stat().st_size for path in data_files(folder(tmp_path, 1))]
    third = (12 * 100_000 + 3001 * 2100) * 4 / 3
    assert sizes == pytest.approx([third] * 3, rel=0.02)
    state = {"many": None, "huge": None}
    restore(tmp_path, state)
    assert bits(state) == bits(_large_state())


def _unmarked():
    large = torch.zeros(5_000_000)
    large[4_000_000] = rank()
    model = network(seed=rank())
    return {"large": large, "count": rank(), "box": Box([1.0] * rank()), "model": model, "same": 7}


def _round_trip_unmarked(directory):
    save(directory, _unmarked())
    state = {"large": None, "count": -1, "box": Box(), "model": network(seed=9), "same": 0}
    restore(directory, state)
    assert bits(contents(state)) == bits(contents(_unmarked()))


def test_unmarked_state_that_differs_comes_back_per_rank_or_fails_by_name(tmp_path):
    run_ranks(_round_trip_unmarked, 3, tmp_path)
    for name, value in {"large": None, "count": 5, "box": Box(), "model": network()}.items():
        with pytest.raises(ValueError, match=f"'{name}' differs by rank.*world size 3, not 1"):
            restore(tmp_path, {name: value})
    assert loaded(tmp_path, "same") == 7


def _collect(states, rank, world_size):
    return {"seen": states, "rank": rank, "of": world_size}


def _marked(value):
    return {
        "tally": Tally(torch.tensor(value)),
        "data": PerRank({"mine": value}, reshard=_collect),
        "nested": {"tally": Tally(value), "shared": 4},
        "number": PerRank(value),
    }


def _save_marked(directory):
    save(directory, _marked(rank() + 1))
    state = _marked(0)
    restore(directory, state)
    return state["tally"].value.item(), state["data"].obj, state["number"].obj


def _reshard_marked(directory):
    state = _marked(0)
    with pytest.raises(ValueError, match="'number' is marked PerRank.*reshard"):
        restore(directory, state)
    assert state["data"].obj == {"mine": 0}
    restore(directory, state, skip=["number"])
    return state["tally"].value.item(), state["nested"]["tally"].value, state["data"].obj


def test_marked_state_comes_back_per_rank_and_is_resharded_on_another_world(tmp_path):
    assert run_ranks(_save_marked, 3, tmp_path) == [(n, {"mine": n}, n) for n in (1, 2, 3)]
    seen = [{"mine": 1}, {"mine": 2}, {"mine": 3}]
    assert run_ranks(_reshard_marked, 2, tmp_path) == [
        (6, 6, {"seen": seen, "rank": 0, "of": 2}),
        (0, 0, {"seen": seen, "rank": 1, "of": 2}),
    ]


def _save_equal(directory):
    save(directory, {"x": PerRank(torch.ones(3)), **({"table": Box(5)} if rank() == 0 else {})})


def test_a_reshard_function_gets_tensors_of_its_own_and_rank_0_keeps_what_only_it_had(tmp_path):
    def add_up(states, rank, world_size):
        for other in states[1:]:
            states[0] += other
        return states[0]

    run_ranks(_save_equal, 3, tmp_path)
    state = {"x": PerRank(torch.zeros(3), reshard=add_up), "table": Box()}
    restore(tmp_path, state)
    assert state["x"].obj.tolist() == [3, 3, 3]
    assert state["table"].value == 5


def _fall_back(directory):
    save(directory, {"x": PerRank(torch.full((50,), 10 + rank()))}, 1)
    save(directory, {"x": PerRank(torch.full((50,), 20 + rank()))}, 2)
    if rank() == 0:
        flip(data_files(folder(directory, 2))[2])
    state = {"x": PerRank(None)}
    with TestCase().assertLogs("tk.ckpt", logging.WARNING) as logs:
        step = restore(directory, state)
    return step, state["x"].obj[0].item(), "rank-00002" in logs.output[0]


def test_damage_that_one_rank_sees_sends_all_to_the_same_earlier_checkpoint(tmp_path):
    assert run_ranks(_fall_back, 3, tmp_path) == [(1, 10, True), (1, 11, True), (1, 12, True)]


class _Picky(Box):
    def load_state_dict(self, state):
        if rank() == 1 and state["value"] == "saved":
            raise ValueError("not on this rank")
        super().load_state_dict(state)


def _fail_on_one_rank(directory):
    save(directory, {"model": network(), "picky": _Picky("saved")})
    state = {"model": network(seed=1), "picky": _Picky("fresh")}
    before = contents(state)
    with Checkpointer(directory, state) as checkpoints:
        with pytest.raises(ValueError, match="'picky': not on this rank"):
            checkpoints.restore()
        assert bits(contents(state)) == bits(before)
        state["bad"] = object() if rank() == 2 else None
        with pytest.raises(TypeError, match="'bad'"):
            checkpoints.save(2)
        del state["bad"]
        with pytest.raises(RuntimeError, match="same steps.*step 4 and others with 2"):
            checkpoints.save(2 + rank())
        checkpoints.save(5)
    return restore(directory, {})


def test_a_call_that_fails_on_one_rank_fails_on_all_and_changes_nothing(tmp_path):
    assert run_ranks(_fail_on_one_rank, 3, tmp_path) == [5, 5, 5]


def _best(directory):
    with Checkpointer(directory, {}, keep=1, best=("score", "max")) as checkpoints:
        for step, score in enumerate([1, 3, 2], 1):
            checkpoints.save(step, {"score": score if rank() == 0 else -score})
        return checkpoints.best_path


def test_rank_0s_metric_picks_the_best_for_all_ranks(tmp_path):
    assert run_ranks(_best, 3, tmp_path) == [folder(tmp_path, 2)] * 3


def _with_stale_views(directory):
    """As on NFS: no rank but 0 can list, and each is first told that others' files are missing."""
    real_open, denied = os.open, set()

    def stale_open(path, flags, *args, **options):
        name = Path(path).name
        if name.startswith("rank-") and not flags & os.O_WRONLY and not denied and rank():
            denied.add(name)
            raise FileNotFoundError(2, "No such file or directory")
        return real_open(path, flags, *args, **options)

    os.open = stale_open
    if rank():
        os.scandir = os.listdir = mock.Mock(side_effect=AssertionError("a stale listing"))
    save_counts(directory, 1, 2, 2)
    return restored_count(directory), len(denied)


def test_a_rank_with_a_stale_view_of_the_folder_waits_and_does_not_fall_back(tmp_path):
    assert run_ranks(_with_stale_views, 3, tmp_path) == [(2, 0), (2, 1), (2, 1)]


def _on_separate_disks(directory):
    with pytest.raises(OSError, match="one shared folder"):
        save_counts(directory / str(rank()), 1)


def test_ranks_that_do_not_share_the_folder_get_an_error_and_no_half_checkpoint(tmp_path):
    run_ranks(_on_separate_disks, 3, tmp_path)
    assert not list(tmp_path.glob("*/step-*"))


def test_the_fingerprint_for_accelerators_sees_any_change_and_only_values():
    def fingerprint(tensor):
        return [total.item() for total in sharing.device_sums(tensor)]

    values = torch.randn(2_500_000, generator=torch.Generator().manual_seed(0)).double()
    swapped, nudged = values.clone(), values.clone()
    swapped[[5, 6]] = values[[6, 5]]
    nudged.view(torch.int64)[-1] ^= 1
    prints = [fingerprint(tensor) for tensor in (values, -values, swapped, nudged)]
    assert len(set(map(tuple, prints))) == 4
    halves = torch.arange(13, dtype=torch.bfloat16)
    for view in (halves[1:], halves[::2], halves[:12].view(3, 4).T, halves[3], halves > 4):
        assert fingerprint(view) == fingerprint(view.clone(memory_format=torch.contiguous_format))
