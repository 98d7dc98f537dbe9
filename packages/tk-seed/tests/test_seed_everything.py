import logging
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from seed_helpers import all_differ, uniforms
from torch.utils.data import DataLoader

from ranks import run_alone, run_ranks
from tk_seed import derive_seed, seed_everything, seed_worker, set_deterministic


@pytest.mark.parametrize("seed", [0, 7, np.int64(7), 2**32 - 1])
def test_small_seeds_give_the_stock_streams(seed):
    random.seed(int(seed))
    np.random.seed(seed)
    torch.manual_seed(seed)
    expected = uniforms()
    assert seed_everything(seed) == seed
    assert uniforms() == expected


def test_large_seeds_give_streams_of_their_own():
    streams = []
    for seed in [5, 5 + 2**32, 5 + 2**33, 5 + 2**63, 2**64 - 1]:
        seed_everything(seed)
        assert torch.initial_seed() == seed
        streams.append(uniforms())
        seed_everything(seed)
        assert uniforms() == streams[-1]
    assert all_differ(*streams)


def test_the_streams_of_a_large_seed_never_change():
    seed_everything(2**40 + 1)
    assert uniforms() == (0.1757573337592354, 0.5355589638675942, 0.055549241691254414)


@pytest.mark.parametrize(
    ("seed", "error"), [(2**64, ValueError), (1.5, TypeError), ("3", TypeError)]
)
def test_a_bad_seed_is_named_and_changes_nothing(seed, error):
    seed_everything(1)
    with pytest.raises(error, match=str(seed)):
        seed_everything(seed, benchmark=True)
    assert torch.initial_seed() == 1
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize("request_", [None, -1])
def test_a_fresh_seed_is_logged_and_repeats_the_run(request_, caplog):
    seed_everything(0)
    with caplog.at_level(logging.INFO, "tk.seed"):
        seed = seed_everything(request_)
    first = uniforms()
    assert str(seed) in caplog.text
    seed_everything(seed)
    assert uniforms() == first
    seed_everything(0)
    assert seed_everything(request_) != seed


def test_child_interpreters_hash_alike_whatever_the_seed_s_size():
    seed_everything(2**50 + 3)
    command = [sys.executable, "-S", "-c", "print(hash('tk'))"]
    assert len({subprocess.check_output(command, timeout=60) for _ in range(2)}) == 1


def _seed_on_ranks():
    random.seed(dist.get_rank())
    fresh = seed_everything(-1), uniforms()
    per_rank = [(seed_everything(seed, per_rank=True), uniforms()) for seed in (0, 1)]
    return fresh, per_rank


def test_ranks_share_a_fresh_seed_and_part_only_when_asked():
    fresh, per_rank = zip(*run_ranks(_seed_on_ranks, 3), strict=True)
    assert fresh[0] == fresh[1] == fresh[2]
    assert [[seed for seed, _ in rank] for rank in per_rank] == [[0, 1]] * 3
    seed_everything(0)
    assert per_rank[0][0][1] == uniforms()
    assert all_differ(*(values for rank in per_rank for _, values in rank))
    assert per_rank[1][0][1] == (0.26075669857584516, 0.04796974719903846, 0.639293581673743)


def _seed_in_turn():
    """Rank 0 comes last, so nothing may wait for it."""
    if dist.get_rank() == 0:
        dist.barrier()
    seeds = seed_everything(), seed_everything()
    if dist.get_rank() != 0:
        dist.barrier()
    return seeds


def test_a_fresh_seed_waits_for_no_rank_and_is_new_at_each_call():
    [(first, second)] = set(run_ranks(_seed_in_turn, 3))
    assert first != second


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")])
def test_per_rank_before_the_group_has_started_goes_by_the_launchers_rank(monkeypatch, names):
    seed_everything(derive_seed(0, "rank", 2))
    expected = uniforms()
    for name, value in zip(names, "24", strict=True):
        monkeypatch.setenv(name, value)
    seed_everything(0, per_rank=True)
    assert uniforms() == expected


def test_a_fresh_seed_before_the_group_has_started_says_that_ranks_differ(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.warns(UserWarning, match="4 ranks but no process group"):
        seed_everything()


def _switches():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.deterministic,
        torch.backends.cudnn.benchmark,
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    )


def _walk_through_the_modes():
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    seed_everything(0, benchmark=True)
    assert _switches() == (False, False, False, True, None)
    seed_everything(0, deterministic=True)
    seed_everything(1)
    assert _switches() == (True, False, True, False, ":4096:8")
    put = torch.zeros(2).put_, torch.tensor([0, 0]), torch.ones(2)
    with pytest.raises(RuntimeError, match="deterministic"):
        put[0](*put[1:])
    set_deterministic("warn")
    assert _switches() == (True, True, True, False, ":4096:8")
    with pytest.warns(UserWarning, match="deterministic"):
        put[0](*put[1:])
    seed_everything(0, deterministic=False)
    assert _switches() == (False, False, False, True, None)

    for own, used in [(":16:8", ":16:8"), (":0:0", ":4096:8")]:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = own
        set_deterministic(True)
        assert _switches()[-1] == used
        set_deterministic(False)
        assert _switches()[-1] == own

    with pytest.warns(UserWarning, match="benchmark=True"):
        seed_everything(0, deterministic=True, benchmark=True)
    return _switches()


def test_determinism_is_set_left_alone_and_undone():
    assert run_alone(_walk_through_the_modes) == (True, False, True, True, ":4096:8")


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="'false'"):
        set_deterministic("false")


class Draws:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return int(np.random.randint(2**63, dtype=np.int64)), random.getrandbits(63)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_stock_workers_draw_distinct_values_that_a_rerun_repeats():
    def run():
        seed_everything(3)
        loader = DataLoader(Draws(), None, num_workers=4, worker_init_fn=seed_worker, timeout=60)
        return [tuple(item) for _ in range(2) for item in loader]

    first = run()
    assert len(first) == 16
    assert all_differ(*first)
    assert run() == first


def test_seed_worker_follows_torch_s_seed_and_the_worker():
    def after(seed, worker):
        torch.manual_seed(seed)
        seed_worker(worker)
        return uniforms()[:2]

    assert after(1, 0) == after(1, 0)
    assert all_differ(after(1, 0), after(1, 1), after(2, 0), after(1 + 2**32, 0))


def test_only_a_fresh_seed_is_printed_by_a_script_that_sets_up_no_logging(monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("tk.seed"), "propagate", False)
    seed_everything(3)
    seed = seed_everything()
    assert capsys.readouterr().err == f"Seed {seed}\n"
