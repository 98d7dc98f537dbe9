"""The shuffle by blocks, alone and under a Loader."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from shards import FORMATS, RELEASED_RUNS, checked_id, flip, shard_bytes, write_shards
from torch.utils.data import ConcatDataset, Subset

from tk_data import Files, Loader, Mix
from tk_data._order.blocks import BUDGET, Blocks, Laned, permuted, share_budget


def order(counts, lanes, window, period, seed=0, epoch=0, version=2):
    laned = Laned(Blocks(np.array(counts), None, lanes, window, version), period, seed, epoch)
    return laned.at(0, sum(counts))[0]


@pytest.fixture
def small_budget(monkeypatch):
    """Four small blocks fill it, so that small data is shuffled by lanes."""
    monkeypatch.setattr("tk_data._datasets.files.dataset.BUDGET", 2**22)


@pytest.mark.parametrize("version", [1, 2])
def test_any_layout_gives_each_sample_once_and_any_part_alone(version):
    rng = random.Random(0)
    for seed in range(60):
        counts = [rng.choice([1, 2, 7, 300]) for _ in range(rng.randint(1, 40))]
        lanes, window, period = rng.choice([1, 3, 64]), rng.randint(1, 32), rng.randint(1, 200)
        whole = order(counts, lanes, window, period, seed, version=version)
        assert sorted(whole) == list(range(sum(counts)))
        first, last = sorted(rng.randint(0, sum(counts)) for _ in range(2))
        laned = Laned(Blocks(np.array(counts), None, lanes, window, version), period, seed, 0)
        assert laned.at(first, last)[0].tolist() == whole[first:last].tolist()


def test_the_order_that_saved_runs_imply_never_changes():
    saved = [12, 2, 4, 7, 10, 13, 9, 15, 1, 0, 16, 8, 11, 3, 17, 18, 5, 6, 14, 19]
    assert order([3, 5, 2, 4, 6], 2, 2, 4, seed=1, epoch=2, version=1).tolist() == saved
    saved = [1, 11, 4, 16, 2, 13, 7, 18, 0, 3, 14, 17, 12, 6, 19, 9, 10, 5, 15, 8]
    assert order([3, 5, 2, 4, 6], 2, 2, 4, seed=1, epoch=2).tolist() == saved


@pytest.mark.parametrize("name", RELEASED_RUNS)
def test_a_run_of_release_0_2_keeps_its_order_through_later_saves(tmp_path, caplog, name):
    """The states and the batches after them were written by that release's code."""
    saved = json.loads((Path(__file__).parent / "runs_of_0.2.0.json").read_text())[name]
    state, seen = saved["state"], []
    for dataset, steps in RELEASED_RUNS[name](tmp_path)[1:]:
        resumed = Loader(dataset[0], 12, shuffle=True, seed=3, collate_fn=list)
        resumed.load_state_dict(state)
        resumed.dataset = dataset[-1]
        seen += resumed.steps(steps)
        state = json.loads(json.dumps(resumed.state_dict()))
    assert seen == saved["batches"]
    assert all("Each source continues" in message for message in caplog.messages)


def test_a_run_that_release_0_2_read_wrongly_is_told_how_to_go_on(tmp_path):
    saved = json.loads((Path(__file__).parent / "runs_of_0.2.0.json").read_text())["gzip"]
    write_shards(tmp_path, "jsonl.gz", [2] * 100)
    (tmp_path / "more.json").write_bytes(shard_bytes("jsonl", [200, 201]))  # It passed this over.

    def resumed(paths):
        batches = Loader(Files(paths, transform=checked_id), 12, shuffle=True, seed=3)
        batches.load_state_dict(saved["state"])
        return next(iter(batches)).tolist()

    with pytest.raises(ValueError, match="more.json.* 0.2.0 read .* list only the files that it"):
        resumed(tmp_path)
    assert resumed(tmp_path / "*.gz") == saved["batches"][0]


def classes_in(labels, size):
    return np.mean(
        [len(set(part)) for part in labels[: len(labels) // size * size].reshape(-1, size)]
    )


@pytest.mark.parametrize("in_mix", [False, True])
def test_each_ranks_micro_batches_of_sorted_files_are_well_mixed(tmp_path, in_mix):
    write_shards(tmp_path, "jsonl.gz", [256] * 10, size=2)
    files = Files(tmp_path, transform=lambda row: row["id"] // 256)
    dataset = Mix({"files": (files, 1)}) if in_mix else files
    for rank in 0, 7:
        share = Loader(dataset, 256, shuffle=True, seed=0, rank=rank, world_size=8)
        assert classes_in(torch.cat(list(share)).numpy(), 32) > 9.2


@pytest.mark.parametrize("batch", [32, 96, 256, 4096])
@pytest.mark.parametrize(
    ("files", "blocks_in_each", "megabytes"),
    [(10, 400, 8), (100, 40, 8), (1000, 4, 8), (100, 1, 250), (1000, 1, 100)],
)
def test_beyond_the_budget_a_micro_batch_has_the_classes_of_a_full_shuffle(
    files, blocks_in_each, megabytes, batch
):
    count, each = files * blocks_in_each, 50_000 // (files * blocks_in_each)
    blocks = Blocks(np.full(count, each), np.full(count, megabytes * 10**6)).within(BUDGET)
    assert 0 < blocks.lanes * blocks.window * megabytes * 10**6 <= BUDGET
    labels = Laned(blocks, batch, 0, 0).at(0, count * each)[0] // (each * blocks_in_each)
    assert classes_in(labels, 32) >= 0.9 * files * (1 - (1 - 1 / files) ** 32)


def test_the_sources_of_a_mix_share_one_budget():
    rng = random.Random(0)
    for _ in range(50):
        counts = [rng.choice([1, 20, 3000]) for _ in range(rng.choice([1, 2, 16, 300]))]
        weights = np.array([rng.choice([0, 1, 50]) for _ in counts]) + np.eye(len(counts))[0]
        sources = [Blocks(np.full(count, 100), np.full(count, 8 * 10**6)) for count in counts]
        chosen = share_budget(sources, (weights / weights.sum()).tolist())
        in_use = sum(blocks.lanes * blocks.window or len(blocks.counts) for blocks in chosen)
        assert in_use * 8 * 10**6 <= BUDGET
        assert any(blocks.lanes for blocks in chosen) == (sum(counts) * 8 * 10**6 > BUDGET)


def test_short_permutations_are_even():
    keys = np.arange(6000, dtype=np.uint64) * np.uint64(0x2545F4914F6CDD1D)
    lengths = np.full(6000, 3)
    images = np.stack([permuted(np.full(6000, place), lengths, keys) for place in range(3)], 1)
    counts = np.unique(images, axis=0, return_counts=True)[1]
    assert len(counts) == 6
    assert 880 < counts.min() <= counts.max() < 1120  # 4 standard deviations.


def test_ranks_share_few_blocks_and_a_batch_mixes_many():
    counts = [100] * 1536
    blocks = order(counts, 16, 32, 768).reshape(-1, 768) // 100
    for ranks in 3, 8, 16:
        fetched = sum(len(np.unique(share)) for share in np.hsplit(blocks, ranks))
        assert fetched <= (1.13 if 16 % ranks else 1) * len(counts)  # Or they share lanes.
    assert np.mean([len(np.unique(batch)) for batch in blocks]) > 300
    # At no step are more blocks begun and unfinished than the windows hold.
    steps = [np.nonzero(blocks == block)[0] for block in range(0, len(counts), 4)]
    assert max(sum(s.min() <= at < s.max() for s in steps) for at in range(200)) <= 1.2 * 512 / 4


def test_drop_last_leaves_out_other_samples_in_each_epoch_even_of_one_block():
    dropped = {int(i) for epoch in range(60) for i in order([50], 64, 8, 20, epoch=epoch)[40:]}
    assert dropped == set(range(50))


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng()

    def __call__(self, sample):
        return checked_id(sample), random.random(), torch.rand(1).item(), self.rng.random()


def loader(paths, size=12, **options):
    dataset = Files(paths, transform=Noise())
    return Loader(dataset, size, shuffle=True, seed=3, collate_fn=list, **options)


@pytest.mark.parametrize("suffix", ["tar", "jsonl.gz", "parquet"])
@pytest.mark.usefixtures("small_budget")
def test_the_same_batches_on_other_ranks_and_workers_after_the_data_has_moved(tmp_path, suffix):
    write_shards(tmp_path / "a", suffix, [110, 0, 1, 69], size=900)
    whole = loader(tmp_path / "a")
    expected = list(whole.steps(7))
    state = whole.state_dict()
    expected += whole.steps(20)
    assert sorted(sample[0] for batch in expected[:15] for sample in batch) == list(range(180))
    assert expected[0] != expected[15]
    assert len({sample[3] for batch in expected for sample in batch}) == 240
    assert str(tmp_path) not in str(state)
    shutil.move(tmp_path / "a", tmp_path / "b")
    shares = []
    for rank in range(3):
        resumed = loader(tmp_path / "b", rank=rank, world_size=3, num_workers=rank)
        resumed.load_state_dict(state)
        shares.append(list(resumed.steps(20)))
    assert [a + b + c for a, b, c in zip(*shares, strict=True)] == expected[7:]


def test_another_batch_size_finishes_the_epoch_and_then_has_lanes_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("tk_data._datasets.files.dataset.BUDGET", 2**27)
    write_shards(tmp_path, "jsonl", [1] * 200)
    seen, state = [], None
    for size, step in (12, 5), (8, 9), (10, None):
        attempt = loader(tmp_path, size, pad=False)
        if state:
            attempt.load_state_dict(state)
        seen += [s[0] for batch in (attempt.steps(step) if step else attempt) for s in batch]
        state = attempt.state_dict()
    assert sorted(seen) == list(range(200))
    fresh = loader(tmp_path, 10)
    list(fresh)
    assert list(attempt) == list(fresh)


def test_the_states_lanes_and_window_decide_the_order(tmp_path):
    write_shards(tmp_path, "jsonl.gz", [10] * 9)
    attempt = loader(tmp_path, 6)
    attempt.load_state_dict(attempt.state_dict() | {"lanes": 2, "window": 3})
    assert [s[0] for batch in attempt for s in batch] == order([10] * 9, 2, 3, 6, seed=3).tolist()


@pytest.mark.usefixtures("small_budget")
def test_a_state_of_another_kind_of_shuffle_is_reported(tmp_path, caplog):
    write_shards(tmp_path, "jsonl", [3] * 10)
    other = Loader(range(30), 12, shuffle=True, seed=3)
    next(iter(other))
    loader(tmp_path).load_state_dict(other.state_dict())
    assert "other kind of order. The rest of epoch 0 will repeat" in caplog.text


@pytest.mark.parametrize("suffix", FORMATS)
def test_data_that_has_changed_between_attempts_is_named(tmp_path, suffix):
    paths = write_shards(tmp_path, suffix, [5, 5, 5])
    state = loader(tmp_path).state_dict()

    def refused(message, files=tmp_path):
        with pytest.raises(ValueError, match=message):
            loader(files).load_state_dict(state)

    refused(f"contents of .*02.{suffix} differ from those of file 1 then", paths[::-1])
    refused(f"3 files and are 2, .*02.{suffix} differ from those of file 2 then", paths[::2])
    refused(f"those after .*01.{suffix} are missing", paths[:2])
    (tmp_path / f"00b.{suffix}").write_bytes(shard_bytes(suffix, [77]))
    refused(f"3 files and are 4, .*00b.{suffix}")
    paths[1].write_bytes(shard_bytes(suffix, [5, 7, 6, 8, 9]))  # The same size, if it is plain.
    refused(f"the contents of [^,]*01.{suffix} differ", paths)


def test_changed_data_is_found_inside_wrappers(tmp_path):
    (path,) = write_shards(tmp_path, "jsonl", [5])

    def wrapped():
        return Loader(Subset(ConcatDataset([range(3), Files(path)]), range(6)), 2)

    state = wrapped().state_dict()
    path.write_bytes(shard_bytes("jsonl", range(1, 6)))
    with pytest.raises(ValueError, match="contents of .*00.jsonl differ"):
        wrapped().load_state_dict(state)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("change", ["flip", "cut", "delete"])
def test_data_that_changes_during_a_run_is_named(tmp_path, monkeypatch, suffix, change):
    monkeypatch.setenv("TK_DATA_CACHE_GB", "1" if suffix in ("tar", "jsonl") else "0")
    _, path = write_shards(tmp_path, suffix, [20, 20])
    batches = loader(tmp_path)
    if change == "flip":
        flip(path, 1540 if suffix == "tar" else 400)
    elif change == "cut":
        path.write_bytes(path.read_bytes()[:300])
    else:
        path.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=f"01.{suffix}(' *$| has changed)"):
        list(batches)
