"""A source that cannot be loaded gets an error that names the cause, and changes nothing."""

import gzip
import json
import os
import pickle
import re
import shlex
import shutil
import sys
import tarfile
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from weights_support import (
    assert_holds,
    assert_unchanged,
    save_legacy,
    save_shards,
    small_net,
    values_for,
)

import forked
from tk_ckpt import load_weights

WEIGHTS = values_for(small_net())
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def assert_refused(source, message, error=ValueError):
    model = small_net()
    with assert_unchanged(model), pytest.raises(error, match=message) as raised:
        load_weights(model, source)
    return str(raised.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "starts with b''"),
        (LFS, "Git LFS pointer"),
        (b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html><html>", "HTML"),
        (b"\xef\xbb\xbf<html lang='en'>", "HTML"),
        (b"Entry not found", "starts with b'Entry not found'"),
        (b'{"error": "Repository not found"}', "JSON, but not an index"),
        (b'{"a":' * 100_000, "not valid JSON"),
        (gzip.compress(b"weights"), "compressed"),
        (pickle.dumps({"model": {}}, 2), "plain pickle"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        ((2**40).to_bytes(8, "little") + b"{}", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named_for_what_it_is(data, cause, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(data)
    assert str(path) in assert_refused(path, f"safetensors.*{cause}")


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_file])
def test_a_file_cut_anywhere_is_refused(save, tmp_path):
    path = tmp_path / "weights"
    save(WEIGHTS, path)
    data = path.read_bytes()
    model = small_net()
    with assert_unchanged(model):
        for length in (*range(1, 20), *range(20, len(data), 29), len(data) - 1):
            path.write_bytes(data[:length])
            with pytest.raises(ValueError, match="cut short"):
                load_weights(model, path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_archives_of_other_kinds_are_refused_by_name(tmp_path):
    torch.save(WEIGHTS, tmp_path / "a")
    if hasattr(torch.jit, "script"):  # torch 2.16 has none.
        torch.jit.script(torch.nn.Linear(2, 2)).save(str(tmp_path / "a"))
        assert_refused(tmp_path / "a", "TorchScript")
    with zipfile.ZipFile(tmp_path / "b", "w") as archive:
        archive.write(tmp_path / "a", "model.pt")
    assert_refused(tmp_path / "b", "zip archive.*unpack")
    with tarfile.open(tmp_path / "c", "w") as archive:
        archive.add(tmp_path / "a", "pickle")
    assert_refused(tmp_path / "c", "tar archive")


@pytest.mark.parametrize(
    ("contents", "message"),
    [([WEIGHTS], "holds a list"), ({"epoch": 1}, "no weights.*'epoch'"), ({}, "no weights")],
)
def test_a_file_without_weights_says_what_it_has(contents, message, tmp_path):
    torch.save(contents, tmp_path / "file")
    assert_refused(tmp_path / "file", message)


def test_a_path_without_a_file_is_named(tmp_path):
    assert_refused(tmp_path, "holds nothing", FileNotFoundError)
    assert_refused(tmp_path / "gone.pt", "gone.pt does not exist", FileNotFoundError)
    (tmp_path / "link").symlink_to("blob")
    assert_refused(tmp_path / "link", "link to blob", FileNotFoundError)
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "not a regular file")
    assert_refused(3, "path or a mapping", TypeError)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_error_for_a_dcp_folder_gives_a_command_that_works(tmp_path):
    import torch.distributed.checkpoint as dcp

    folder = tmp_path / "my run"
    dcp.save({"model": WEIGHTS, "step": 3}, checkpoint_id=folder)
    [message] = {assert_refused(path, "DCP") for path in (folder, *folder.iterdir())}
    command = shlex.split(re.search("`python (.*)`", message)[1])
    assert forked.run([sys.executable, *command], cwd=tmp_path).returncode == 0
    model = small_net()
    load_weights(model, tmp_path / "converted.pt", strict=True)
    assert_holds(model, WEIGHTS)


def test_a_bad_last_shard_is_found_before_the_first_is_loaded(tmp_path):
    index = save_shards(WEIGHTS, tmp_path)
    last = tmp_path / "model-00003-of-00003.safetensors"
    last.write_bytes(last.read_bytes()[:-1])
    assert_refused(tmp_path, f"{last.name}.*cut short")
    last.write_bytes(LFS)
    assert_refused(tmp_path, f"{last.name} is a Git LFS pointer")
    save_file({"other": torch.ones(1)}, last)
    assert_refused(tmp_path, f"{last.name}, which lacks it")
    last.unlink()
    assert_refused(tmp_path, f"{last.name} does not exist", FileNotFoundError)
    index.write_text(index.read_text()[:-9])
    assert_refused(tmp_path, "index.json is cut short or is not valid JSON")
    index.unlink()
    assert_refused(tmp_path, "lacks their .index.json", FileNotFoundError)


@pytest.mark.parametrize("name", ["../w", "sub/../../w", "..\\w", "{absolute}", "C:\\w", ""])
def test_an_index_may_not_name_a_path_outside_its_folder(name, tmp_path):
    index = save_shards(WEIGHTS, tmp_path / "model", count=1)
    shutil.copy(next(index.parent.glob("*.safetensors")), tmp_path / "w")
    weight_map = dict.fromkeys(WEIGHTS, name.format(absolute=tmp_path / "w"))
    index.write_text(json.dumps({"weight_map": weight_map}))
    assert_refused(index, "outside its folder")


def test_an_absurdly_large_index_is_not_read(tmp_path):
    index = save_shards(WEIGHTS, tmp_path)
    os.truncate(index, 2**31)
    assert_refused(index, "too large for an index")
