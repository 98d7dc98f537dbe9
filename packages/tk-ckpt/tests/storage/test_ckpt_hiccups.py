"""Errors that may pass are retried and are never damage. Bad places are named."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from ckpt_support import (
    data_files,
    folder,
    loaded,
    restore,
    restored_count,
    save,
    save_counts,
    steps_in,
)

from tk_ckpt import Checkpointer
from tk_ckpt._common import files

READS = ("open", "preadv", "scandir", "stat", "fstat")


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(files, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(files, "_last_notice", -float("inf"))


def _fail(patch, names, code, when):
    """Make those calls of `os` fail whose running number satisfies `when`."""
    counter = itertools.count()

    def wrap(real):
        def call(*args, **options):
            if when(next(counter)):
                raise OSError(code, os.strerror(code))
            return real(*args, **options)

        return call

    for name in names:
        patch.setattr(os, name, wrap(getattr(os, name)))
    return counter


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
def test_an_error_at_any_call_of_a_restore_is_retried(tmp_path, monkeypatch, caplog, code):
    save_counts(tmp_path, 1, 2)
    for number in itertools.count():
        with monkeypatch.context() as patch:
            counter = _fail(patch, READS, code, lambda n, first=number: n in (first, first + 1))
            assert restored_count(tmp_path) == 2
        if next(counter) <= number:
            break
    assert number > 6
    assert caplog.text.count("Trying again") == 1
    assert "damaged" not in caplog.text


@pytest.mark.parametrize("call", ["open", "preadv", "scandir"])
def test_an_error_that_lasts_is_raised_with_its_path_and_nothing_is_moved(
    tmp_path, monkeypatch, call
):
    save_counts(tmp_path, 1, 2)
    with Checkpointer(tmp_path, state := {"x": None}) as checkpoints:
        with monkeypatch.context() as patch:
            _fail(patch, [call], errno.EIO, lambda n: True)
            with pytest.raises(OSError, match=f"Input/output error.*{tmp_path}"):
                checkpoints.restore()
        assert state["x"] is None
        checkpoints.save(3)
    assert steps_in(tmp_path) == [1, 2, 3]


def test_a_file_that_is_listed_is_not_missing_whatever_open_says(tmp_path, monkeypatch):
    save_counts(tmp_path, 1, 2)
    _fail(monkeypatch, ["open"], errno.ENOENT, lambda n: n in range(1, 6))
    assert restored_count(tmp_path) == 2


def test_a_stale_handle_is_replaced_by_a_fresh_one(tmp_path, monkeypatch):
    save_counts(tmp_path, 1)
    [path], real = data_files(folder(tmp_path, 1)), os.preadv
    old = path.stat().st_ino

    def read(descriptor, *args):
        if os.fstat(descriptor).st_ino != old:
            return real(descriptor, *args)
        shutil.copy(path, tmp_path / "copy").replace(path)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "preadv", read)
    assert restored_count(tmp_path) == 1


def test_after_a_failed_flush_the_file_is_written_again(tmp_path, monkeypatch):
    real, lost = os.fsync, []

    def lose_pages_once(descriptor):
        if not lost and "rank-" in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            lost.append(os.pwrite(descriptor, bytes(300), 100))
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", lose_pages_once)
    save_counts(tmp_path, 1)
    assert (restored_count(tmp_path), lost) == (1, [300])


def test_a_rename_that_took_effect_and_reported_an_error_counts(tmp_path, monkeypatch):
    real = os.replace

    def replace(source, target):
        real(source, target)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "replace", replace)
    save_counts(tmp_path, 1, 2, 2, keep=1)
    assert (steps_in(tmp_path), restored_count(tmp_path)) == ([2], 2)


@pytest.mark.parametrize("url", ["az://bucket/run", Path("gs://bucket/run"), "https://a:secret@b/"])
def test_a_url_is_an_error_and_never_a_local_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with Checkpointer("own", {}) as checkpoints:
        for use in (
            lambda: Checkpointer(url, {}),
            lambda: checkpoints.restore(fallback=url),
            lambda: checkpoints.fork(url),
        ):
            with pytest.raises(ValueError, match=r"://\.\.\.' is a URL") as caught:
                use()
            assert "secret" not in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["lr:0.1/run", "a b/é [1]*", "step-000000005"])
def test_an_odd_name_is_a_folder_like_any_other(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir(parents=True)
    assert restore(name, {}) == 0
    save(name, {"x": 4})
    assert loaded(name, "x") == 4


@pytest.mark.parametrize("below", ["", "checkpoints"])
def test_a_link_to_nowhere_is_named_and_not_taken_for_a_new_run(tmp_path, below):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    for use in (restore, save):
        with pytest.raises(FileNotFoundError, match="scratch is a link to .*unmounted, which does"):
            use(tmp_path / "scratch" / below, {})


def test_a_file_in_the_way_or_a_full_disk_is_named_at_the_first_step(tmp_path, monkeypatch):
    def first_step(directory):
        with Checkpointer(directory, {"x": torch.ones(1)}) as checkpoints:
            checkpoints.maybe_save(1)

    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file is a file, and not a folder"):
        first_step(tmp_path / "file" / "run")
    _fail(monkeypatch, ["mkdir"], errno.ENOSPC, lambda n: True)
    with pytest.raises(OSError, match=f"{tmp_path}/run.*No space left"):
        first_step(tmp_path / "run")
