"""A damaged checkpoint is never loaded, and a manifest is foreign input."""

import copy
import json
import os
import random
import shutil

import pytest
import torch
import xxhash
from ckpt_support import (
    bits,
    contents,
    data_files,
    every_kind_of_data,
    flip,
    folder,
    loaded,
    restore,
    restored_count,
    save,
    save_counts,
    train,
    training,
)

from tk_ckpt import Checkpointer
from tk_ckpt._cli import main


@pytest.fixture
def newest(tmp_path):
    save_counts(tmp_path, 1, 2)
    return folder(tmp_path, 2)


def test_a_flipped_bit_in_any_byte_falls_back_with_a_warning(tmp_path, newest, caplog):
    with Checkpointer(tmp_path, state := {"x": None}) as checkpoints:
        for path in list(newest.iterdir()):
            for position in range(path.stat().st_size):
                flip(path, position, position % 8)
                caplog.clear()
                state["x"] = None
                assert (checkpoints.restore(), state["x"].tolist()) == (1, [1] * 100)
                assert f"{newest} is damaged" in caplog.text
                flip(path, position, position % 8)
    assert restored_count(tmp_path) == 2


@pytest.mark.parametrize("bit", range(8))
def test_a_flipped_bit_in_the_version_is_damage_and_not_a_newer_format(tmp_path, newest, bit):
    path = newest / "manifest.json"
    flip(path, path.read_bytes().index(b'"format_version": 3') + 18, bit)
    assert restored_count(tmp_path) == 1


def _replace_with(make):
    return lambda path: (path.unlink(), make(path))


HARMS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "longer": lambda path: os.truncate(path, path.stat().st_size + 1),
    "huge": lambda path: os.truncate(path, 1 << 33),
    "folder": _replace_with(os.mkdir),
    "pipe": _replace_with(os.mkfifo),
    "from another step": lambda path: shutil.copy(folder(path.parents[1], 1) / path.name, path),
}


@pytest.mark.parametrize("name", ["manifest.json", "rank-00000-0.safetensors"])
@pytest.mark.parametrize("harm", HARMS)
def test_a_cut_missing_or_swapped_file_falls_back(tmp_path, newest, name, harm):
    HARMS[harm](newest / name)
    assert restored_count(tmp_path) == 1
    with pytest.raises(ValueError, match="is damaged"):
        restored_count(tmp_path, 2)
    assert main(["verify", str(tmp_path)]) == 1


def test_damage_deep_in_a_large_tensor_counts_even_if_its_entry_is_skipped(tmp_path):
    save(tmp_path, {"small": 1, "large": torch.ones(5_000_000)}, 1, 2)
    flip(data_files(folder(tmp_path, 2))[0], 17_000_000)
    assert restore(tmp_path, {"large": None}) == 1
    assert restore(tmp_path, {"small": None}) == 1


def test_with_no_sound_checkpoint_restore_raises_and_changes_nothing(tmp_path):
    save(tmp_path, train(training(), [0]), 1, 2)
    for step in (1, 2):
        flip(data_files(folder(tmp_path, step))[0])
    state = training(seed=1)
    before = contents(state)
    with pytest.raises(ValueError, match="No checkpoint .* is sound.*000002.*000001"):
        restore(tmp_path, state)
    assert bits(contents(state)) == bits(before)


def reseal(checkpoint, fields):
    """Write a manifest with a right checksum, as another program could."""
    text = fields if isinstance(fields, str) else json.dumps(fields)
    body = text[1:].encode()
    seal = f'{{"checksum": "{xxhash.xxh3_64_hexdigest(body)}",\n'
    (checkpoint / "manifest.json").write_bytes(seal.encode() + body)


def fields_of(checkpoint):
    fields = json.loads((checkpoint / "manifest.json").read_bytes())
    del fields["checksum"]
    return fields


@pytest.mark.parametrize("sealed", [True, False])
@pytest.mark.parametrize("version", [4, 5, 999])
def test_a_newer_format_raises_and_is_neither_passed_over_nor_deleted(
    tmp_path, newest, version, sealed
):
    fields = fields_of(newest) | {"format_version": version}
    reseal(newest, fields) if sealed else (newest / "manifest.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=f"format version {version}.*newer tk-ckpt"):
        restored_count(tmp_path)
    save_counts(tmp_path, 3, 4, keep=1)
    assert newest.exists()


NAME = '"rank-00000-0.safetensors"'
HOSTILE = {
    "parent": (NAME, '"../step-000000001/rank-00000-0.safetensors"'),
    "absolute": (NAME, '"/etc/hostname"'),
    "absurd shape": ("[100]", f"[{2**50}]"),
    "absurd world": ('"world_size": 1', f'"world_size": {10**15}'),
    "negative offset": ('"offset": ', '"offset": -'),
    "deep": ('{"tensor": "x"}', "[" * 200_000 + "]" * 200_000),
    "a little deep": ('{"tensor": "x"}', "[" * 200 + "]" * 200),
    "object array": (
        '{"tensor": "x"}',
        '{"ndarray": {"tensor": "x"}, "descr": "O", "shape": [100]}',
    ),
    "unknown tag": ('{"tensor": "x"}', '{"pickle": "x"}'),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_hostile_manifest_with_a_right_checksum_is_refused(tmp_path, newest, kind):
    text = json.dumps(fields_of(newest))
    reseal(newest, text)
    assert restored_count(tmp_path) == 2
    reseal(newest, text.replace(*HOSTILE[kind]))
    with pytest.raises(ValueError, match="manifest.json is malformed"):
        loaded(tmp_path, "x", 2)


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _places(node[key])


def test_a_fuzzed_manifest_loads_or_is_refused_with_a_message(tmp_path, capsys):
    model = torch.nn.Linear(2, 1)
    state = {"data": every_kind_of_data(), "optimizer": torch.optim.SGD(model.parameters())}
    save(tmp_path, state, metrics={"loss": 1.0})
    checkpoint = folder(tmp_path, 1)
    original, draw = fields_of(checkpoint), random.Random(0)
    odd = [None, True, -1, 0, 1, 2**62, 2**70, 1.5, "", "x", "../x", [], [[]], [None], {}, {"a": 1}]
    refused = 0
    for _ in range(400):
        fields = copy.deepcopy(original)
        places = list(_places(fields))
        (node, key), (other, other_key) = draw.sample(places, 2)
        if draw.random() < 0.2:
            del node[key]
        else:
            node[key] = copy.deepcopy(draw.choice([*odd, *[other[other_key]] * 8]))
        reseal(checkpoint, fields)
        for command in ("verify", "show"):
            assert main([command, str(checkpoint)]) in (0, 1, 2)
        try:
            loaded(tmp_path, "data")
        except ValueError:
            refused += 1
    assert 100 < refused < 400
