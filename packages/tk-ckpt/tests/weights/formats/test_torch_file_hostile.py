"""No file runs code, reaches outside its bytes, or takes absurd time or memory."""

import contextlib
import copyreg
import os
import pickle
import random
import zipfile
from argparse import Namespace
from collections import OrderedDict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from weights_support import (
    Reduces,
    assert_holds,
    edit_records,
    marker_makers,
    save_instructions,
    save_legacy,
    small_net,
    snapshot,
    values_for,
)

from tk_ckpt import load_weights
from tk_ckpt._weights.formats import unpickle
from tk_ckpt._weights.formats.files import read_file
from tk_ckpt._weights.formats.rebuild import Placeholder

WEIGHTS = values_for(small_net())
STORAGE = b"(\x8c\x07storagectorch\nFloatStorage\n\x8c\x010\x8c\x03cpuK\x04tQ"


def pushed(value):
    """Return the instructions that push `value`."""
    return pickle.dumps(value, 2)[2:-1]


def tensor(offset=0, size=(4,), stride=(1,), storage=STORAGE):
    view = b"".join(map(pushed, (offset, size, stride, False, None)))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"tR"


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_weights_load_and_the_code_beside_them_does_not_run(save, protocol, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    marker, path = tmp_path / "marker", tmp_path / "file"
    allowed = set(torch.serialization.get_safe_globals())
    for maker in marker_makers(marker):
        save({"model": WEIGHTS, "args": Namespace(hook=maker)}, path, pickle_protocol=protocol)
        model = small_net()
        with torch.serialization.safe_globals([exec, pickle.loads]):
            load_weights(model, path, strict=True)
        assert_holds(model, WEIGHTS)
        assert not marker.exists()
        with contextlib.suppress(AttributeError):  # One of them fails after its work is done.
            torch.load(path, weights_only=False)
        marker.unlink()  # So the file really was armed.
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_plain_pickle_does_not_run(tmp_path):
    (tmp_path / "file").write_bytes(pickle.dumps(marker_makers(tmp_path / "marker")))
    with pytest.raises(ValueError, match="plain pickle"):
        load_weights(small_net(), tmp_path / "file")
    assert not (tmp_path / "marker").exists()


def test_no_module_is_imported(tmp_path, monkeypatch):
    (tmp_path / "armed.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    save_instructions(b"carmed\nConfig\n)\x81", tmp_path / "file")
    assert read_file(tmp_path / "file").name == "armed.Config"
    assert not (tmp_path / "marker").exists()


def test_a_registered_extension_code_does_not_run(tmp_path):
    copyreg.add_extension("posix", "mknod", 240)
    try:
        torch.save(Reduces(os.mknod, (str(tmp_path / "marker"),)), tmp_path / "file")
        with pytest.raises(ValueError, match="EXT1"):
            read_file(tmp_path / "file")
    finally:
        copyreg.remove_extension("posix", "mknod", 240)
    assert not (tmp_path / "marker").exists()


def test_attributes_cannot_hide_methods(tmp_path):
    contents = [Reduces(OrderedDict, (), {"items": 1}), Reduces(print, (), {"name": "x"})]
    torch.save(contents, tmp_path / "file")
    mapping, unknown = read_file(tmp_path / "file")
    assert list(mapping.items()) == []
    assert (type(unknown), unknown.name) == (Placeholder, "builtins.print")


def test_the_handmade_tensor_is_sound_as_it_stands(tmp_path):
    save_instructions(tensor(), tmp_path / "file")
    assert read_file(tmp_path / "file").tolist() == [0] * 4


DOUBLING = b")" + b"q\x00h\x00\x86" * 15
REFUSED = {
    # The two halves of CVE-2026-24747.
    "an item set on a tensor": (tensor() + b"K\x00K\x01s", "writes into a Tensor"),
    "a storage that overstates": (
        tensor(storage=STORAGE.replace(b"K\x04", b"K\x09")),
        "stated size",
    ),
    "a view past the end": (tensor(offset=1), "only 4 stored"),
    "a stride that overflows": (tensor(size=(5,), stride=(2**62,)), "only 4 stored"),
    "a negative stride": (tensor(stride=(-1,)), "malformed tensor"),
    "a vast expansion": (tensor(size=(2**50,), stride=(0,)), "only 4 stored"),
    "a vast string": (b"\x8e" + (2**50).to_bytes(8, "little"), "expected"),
    "deep tuples": (b")" + b"\x85" * 10**6, "nested more than 200"),
    "deep lists": (b"]" * 10**4 + b"a" * (10**4 - 1), "nested more than 200"),
    "deep objects": (b"ca\nb\nq\x00" + b"h\x00" * 10**4 + b"\x85R" * 10**4, "nested more than"),
    "data that doubles": (DOUBLING + b"q\x00h\x00\x86" * 50, "repeats itself"),
    "a key that doubles": (b"}" + DOUBLING + b"Ns", "key made of"),
    "bytes copied without end": (
        b"cbuiltins\nbytearray\nq\x00B\0\0\1\0" + bytes(2**16) + b"\x85q\x01" + b"h\0h\1R" * 10**4,
        "repeats itself",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_forged_and_absurd_contents_are_refused(case, tmp_path):
    instructions, message = REFUSED[case]
    save_instructions(instructions, tmp_path / "file")
    with pytest.raises(ValueError, match=f"Cannot read .*file: .*{message}"):
        read_file(tmp_path / "file")


def test_a_long_list_of_arguments_cannot_be_passed_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickle, "MAX_EXTRA_ITEMS", 1000)
    save_instructions(b"ca\nb\nq\0(" + b"N" * 500 + b"tq\1" + b"h\0h\1R" * 500, tmp_path / "file")
    with pytest.raises(ValueError, match="repeats itself"):
        read_file(tmp_path / "file")


def test_a_number_in_the_file_allocates_nothing(tmp_path):
    size = pushed(2**50)
    save_instructions(b"cbuiltins\nbytearray\n" + size + b"\x85Rr\xff\xff\xff\xff", tmp_path / "f")
    assert type(read_file(tmp_path / "f")) is Placeholder


def test_bytes_never_become_numpy_object_pointers(tmp_path):
    rebuild, arguments, _ = np.zeros(1).__reduce__()
    torch.save(
        Reduces(rebuild, arguments, (1, (1,), np.dtype("O"), False, b"A" * 8)), tmp_path / "f"
    )
    assert type(read_file(tmp_path / "f")) is Placeholder


def test_sparse_indices_out_of_range_are_refused(tmp_path):
    forged = torch.sparse_coo_tensor([[99]], [1.0], (2,), check_invariants=False)
    torch.save(forged, tmp_path / "file")
    with pytest.raises(ValueError, match="Cannot read.*index 99"):
        read_file(tmp_path / "file")


def test_a_zip_bomb_is_not_unpacked(tmp_path):
    torch.save(torch.zeros(2**23), tmp_path / "file")
    edit_records(tmp_path / "file", lambda records: None, zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="claim to unpack"):
        read_file(tmp_path / "file")


def test_a_pickled_module_that_contains_itself_is_refused(tmp_path):
    module = torch.nn.Linear(1, 1)
    module._modules.update(a=module, b=module)
    torch.save(module, tmp_path / "file")
    with pytest.raises(ValueError, match="contains itself"):
        load_weights(small_net(), tmp_path / "file")


def test_entries_that_refer_to_each_other_are_searched_once(tmp_path):
    contents = {"model": WEIGHTS}
    contents |= dict.fromkeys(map(str, range(1000)), contents)
    torch.save(contents, tmp_path / "file")
    assert load_weights(small_net(), tmp_path / "file").loaded == list(WEIGHTS)


def mutated(data, generator):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        at, other = generator.randrange(len(data)), generator.randrange(len(data))
        choices = [generator.randbytes(1), b"", data[other : other + 9], bytes([data[at] ^ 1])]
        replacement = generator.choice(choices)
        data[at : at + generator.choice([1, len(replacement)])] = replacement
    return bytes(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", ["zip", "pickle", "legacy", "safetensors"])
def test_a_mutated_file_loads_or_is_refused_with_the_model_unchanged(part, tmp_path):
    path, generator, model = tmp_path / "file", random.Random(part), small_net()
    extras = [Namespace(a={1}), np.ones(2), np.float32(1), *marker_makers(tmp_path / "marker")[:1]]
    contents = {"model": model.state_dict(), "extras": extras}
    if part == "safetensors":
        save_file(WEIGHTS, path)
    else:
        (save_legacy if part == "legacy" else torch.save)(contents, path)
    sound, refusals = path.read_bytes(), 0
    rounds = int(os.environ.get("TK_FUZZ_ROUNDS", "300"))
    for _ in range(rounds):
        path.write_bytes(sound if part == "pickle" else mutated(sound, generator))
        if part == "pickle":
            edit_records(path, lambda r: r.update({"data.pkl": mutated(r["data.pkl"], generator)}))
        before = snapshot(model)
        try:
            load_weights(model, path, strict=True)
        except ValueError:
            refusals += 1
            assert all(
                value.numpy().tobytes() == before[name].numpy().tobytes()
                for name, value in model.state_dict().items()
            )
    assert 0 < refusals < rounds
    assert not (tmp_path / "marker").exists()
