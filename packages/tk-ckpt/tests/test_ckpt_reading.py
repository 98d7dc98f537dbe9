"""read_checkpoint, list_checkpoints and the mapping that they return."""

import errno
import gc
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from ckpt_support import (
    bits,
    contents,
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
from cli_support import files_in

from ranks import run_ranks
from tk_ckpt import (
    Checkpoint,
    PerRank,
    list_checkpoints,
    load_weights,
    read_checkpoint,
)
from tk_ckpt._common import files
from tk_ckpt._read import checkpoint as reading
from tk_ckpt._read import reader

FORMAT_1 = Path(__file__).parent / "format" / "format-1"


def test_it_is_a_read_only_mapping_of_what_was_saved(tmp_path):
    state = train(training(), [0]) | {"data": every_kind_of_data()}
    save(tmp_path / "checkpoints", state, 1, 2, metrics={"loss": 0.5})
    before = files_in(tmp_path)
    for path in (tmp_path, str(tmp_path / "checkpoints"), folder(tmp_path / "checkpoints", 2)):
        checkpoint = read_checkpoint(path)
        assert isinstance(checkpoint, Checkpoint)
        assert checkpoint.path == folder(tmp_path / "checkpoints", 2)
        assert (checkpoint.step, checkpoint.metrics, len(checkpoint)) == (2, {"loss": 0.5}, 3)
        assert bits(dict(checkpoint)) == bits(contents(state))
    assert files_in(tmp_path) == before
    assert checkpoint.get("modle") is None
    with pytest.raises(KeyError, match="no entry 'modle'. It has: model, optimizer, data"):
        checkpoint["modle"]
    with pytest.raises(TypeError):
        checkpoint["model"] = {}


def test_each_read_gives_new_tensors_so_that_averaging_in_place_is_right(tmp_path):
    save_counts(tmp_path, 1, 2, 6)
    checkpoints = [*list_checkpoints(tmp_path)[:2], read_checkpoint(tmp_path)]
    for _ in range(2):
        total, *others = (checkpoint["x"] for checkpoint in checkpoints)
        for other in others:
            total += other
            other.zero_()
        assert (total // 3).tolist() == [3] * 100


def test_a_listing_is_oldest_first_and_touches_no_data_file(tmp_path):
    for step in (9, 10, 10**9):
        save(tmp_path / "checkpoints", {"x": torch.ones(3)}, step, metrics={"loss": 1 / step})
        data_files(folder(tmp_path / "checkpoints", step))[0].write_bytes(b"")
    listed = list_checkpoints(tmp_path)
    assert [(each.step, each.metrics) for each in listed] == [
        (step, {"loss": 1 / step}) for step in (9, 10, 10**9)
    ]
    assert listed.index(listed[2]) == 2
    [alone] = list_checkpoints(shutil.copytree(listed[0].path, tmp_path / "renamed"))
    assert alone.step == 9


def test_metrics_of_any_length_are_read_and_corrupt_or_misplaced_ones_are_refused(tmp_path):
    many = {f"class {index}": index for index in range(2000)}
    for step, metrics in enumerate([many, {"loss": 0.5}, {"loss": 0.25}]):
        save(tmp_path, {}, step, metrics=metrics)
    manifest = folder(tmp_path, 1) / "manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b"0.5", b"0.4"))
    folder(tmp_path, 2).rename(folder(tmp_path, 3))
    long, corrupt, renamed = list_checkpoints(tmp_path)
    assert long.metrics == many
    for checkpoint, cause in ((corrupt, "checksum"), (renamed, "renamed")):
        with pytest.raises(ValueError, match=cause):
            _ = checkpoint.metrics


def test_only_the_entry_that_is_asked_for_is_read_and_it_is_verified(tmp_path):
    save(tmp_path, {"a": torch.ones(100), "b": torch.full((100,), 2.0)})
    [file] = data_files(folder(tmp_path, 1))
    flip(file, file.read_bytes().index(b"\0\0\0\x40" * 100))
    for checkpoint in (read_checkpoint(tmp_path), *list_checkpoints(tmp_path)):
        assert "b" in checkpoint
        with pytest.raises(ValueError, match="checksum"):
            checkpoint["b"]
        assert checkpoint["a"].tolist() == [1] * 100


def test_format_1_opens():
    [listed] = list_checkpoints(FORMAT_1)
    for checkpoint in (listed, read_checkpoint(FORMAT_1)):
        assert (checkpoint.step, checkpoint.metrics) == (123, {"loss": 0.25, "norm": torch.inf})
        assert bits(checkpoint["data"]) == bits(every_kind_of_data())


def _save_sharded(directory):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=init_device_mesh("cpu", (3,)))
    save(directory, {"model": model, "mine": PerRank(rank() + 5)})
    if rank() == 1:  # One rank alone, so a collective would hang.
        return read_checkpoint(directory)["model"]["0.weight"].tolist()


def test_shards_are_joined_and_per_rank_state_is_the_first_ranks(tmp_path):
    assert run_ranks(_save_sharded, 3, tmp_path)[1] == network()[0].weight.tolist()
    checkpoint, model = read_checkpoint(tmp_path), network(seed=1)
    assert bits(checkpoint["model"]) == bits(network().state_dict())
    assert checkpoint["mine"] == 5
    load_weights(model, checkpoint, strict=True)
    assert bits(model.state_dict()) == bits(network().state_dict())


def test_a_path_without_a_checkpoint_is_named(tmp_path):
    (tmp_path / "file").touch()
    for read in (read_checkpoint, list_checkpoints):
        with pytest.raises(FileNotFoundError, match="absent does not exist"):
            read(tmp_path / "absent")
        with pytest.raises(FileNotFoundError, match="file is not a folder"):
            read(tmp_path / "file")
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        read_checkpoint(tmp_path)
    assert list_checkpoints(tmp_path) == []
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_an_opened_checkpoint_outlives_pruning_and_a_listed_one_says_that_it_is_gone(tmp_path):
    save_counts(tmp_path, 1)
    opened, [listed] = read_checkpoint(tmp_path), list_checkpoints(tmp_path)
    save_counts(tmp_path, 2, keep=1)
    assert not opened.path.exists()
    assert opened["x"][0] == 1
    assert (listed.step, listed.metrics) == (1, {})
    with pytest.raises(FileNotFoundError, match="step-000000001 has been deleted"):
        listed["x"]


def test_entries_of_two_saves_of_one_step_are_never_mixed(tmp_path):
    save(tmp_path, {"a": torch.zeros(1), "b": torch.zeros(1)})
    opened, [begun], [unread] = read_checkpoint(tmp_path), *map(list_checkpoints, [tmp_path] * 2)
    assert begun["a"] == 0
    save(tmp_path, {"a": torch.ones(1), "b": torch.ones(1)}, metrics={"loss": 2})
    assert (opened["b"], unread["b"], unread.metrics) == (0, 1, {"loss": 2})
    with pytest.raises(FileNotFoundError, match="saved again"):
        begun["b"]


def test_reading_works_while_a_job_saves_and_prunes(tmp_path):
    save_counts(tmp_path, 0)
    job = threading.Thread(target=save_counts, args=(tmp_path, *range(1, 40)), kwargs={"keep": 1})
    job.start()
    steps = []
    while job.is_alive() or not steps:
        checkpoint = read_checkpoint(tmp_path)
        steps.append(checkpoint.step)
        assert list_checkpoints(tmp_path)[-1].step >= checkpoint.step
        assert checkpoint["x"].tolist() == [checkpoint.step] * 100
    assert steps == sorted(steps)


def test_a_reader_that_the_job_always_outruns_gives_up_with_the_cause(tmp_path, monkeypatch):
    def slow(opened):
        opened.close()  # As on NFS, where an open file does not outlive its name.
        save_counts(tmp_path, opened.manifest.step + 1, keep=1)
        if opened.manifest.step == 3:
            monkeypatch.setattr(reader, "_PATIENCE", 0)
        opened.verify_rest()

    save_counts(tmp_path, 1)
    with pytest.raises(TimeoutError, match="Raise the job's `keep`"):
        reader.with_newest(tmp_path, slow)
    assert read_checkpoint(tmp_path).step == 4


def test_threads_and_copies_read_the_same_values(tmp_path):
    save(tmp_path, {str(index): torch.full((50_000,), index) for index in range(8)})
    checkpoint = read_checkpoint(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda name: checkpoint[name].sum(), [*checkpoint] * 5, timeout=100)
        assert list(sums) == [50_000 * index for index in range(8)] * 5
    assert pickle.loads(pickle.dumps(checkpoint))["3"][0] == 3


def test_many_checkpoints_keep_few_files_open_and_give_them_back(tmp_path, monkeypatch):
    def open_files():
        return len(list(Path("/dev/fd").iterdir()))

    monkeypatch.setattr(reading, "_MAX_OPEN_FILES", 5)
    save_counts(tmp_path, 1)
    gc.collect()
    before = open_files()
    many = [read_checkpoint(tmp_path) for _ in range(20)]
    assert [checkpoint["x"][0] for checkpoint in many] == [1] * 20
    assert before < open_files() <= before + 5
    del many
    assert open_files() == before


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
def test_a_passing_read_error_is_retried_and_a_lasting_one_is_not_corruption(
    number, tmp_path, monkeypatch
):
    def failing(*arguments):
        nonlocal failures
        if (failures := failures - 1) >= 0:
            raise OSError(number, os.strerror(number))
        return preadv(*arguments)

    save(tmp_path, {"model": network()})
    preadv, model = os.preadv, network(seed=1)
    monkeypatch.setattr(os, "preadv", failing)
    monkeypatch.setattr(files, "PAUSES", (0, 0, 0))
    for read in (lambda: read_checkpoint(tmp_path)["model"], lambda: load_weights(model, tmp_path)):
        failures = 100
        with pytest.raises(OSError, match=f"{os.strerror(number)}.*safetensors"):
            read()
        failures = 2
        assert read()
    assert bits(model.state_dict()) == bits(network().state_dict())
