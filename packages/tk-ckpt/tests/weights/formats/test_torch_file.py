"""What comes back from a torch.save file."""

import pickle
import random
import zipfile
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from weights_support import edit_records, save_instructions, save_legacy

from tk_ckpt._weights.formats.files import read_file
from tk_ckpt._weights.formats.rebuild import Placeholder

STORAGE_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
STORAGE_DTYPES += [torch.float16, torch.float64, torch.complex64, torch.complex128]


class Settings(dict):
    pass


class OrderedSettings(OrderedDict):
    pass


class Steps(list):
    pass


class Unknown:
    pass


@pytest.fixture(params=[(torch.save, 2), (torch.save, 4), (torch.save, 5), (save_legacy, 2)])
def round_trip(request, tmp_path):
    save, protocol = request.param

    def run(contents):
        save(contents, tmp_path / "file", pickle_protocol=protocol)
        return read_file(tmp_path / "file")

    return run


def test_plain_data_comes_back_exactly(round_trip):
    values = [
        *(None, True, -(2**80), 1.5, 2j, "é\ud800", b"", b"\xff", bytearray(b"a"), range(1, 9, 2)),
        *((), (1, [2]), {1}, frozenset({2}), {(1, 2): 3}, list(range(2500)), Path("a/b")),
        *(OrderedDict(a=1), Counter([3, 3]), defaultdict(list, a=[1]), deque([1], 4), deque()),
        *(Namespace(lr=0.1, inner=Namespace()), SimpleNamespace(a=1)),
        *(torch.Size([2]), torch.device("cuda", 1), torch.bfloat16),
        *(np.float64(0.5), np.int8(-3), np.bool_(True), np.str_("a"), np.dtype("f2")),
    ]
    assert list(map(repr, round_trip(values))) == list(map(repr, values))


def test_arrays_keep_their_dtype_shape_and_order(round_trip):
    table = np.arange(6).reshape(2, 3)
    arrays = [
        table,
        table.T,
        table[:, ::2],
        table.astype(">f4"),
        np.zeros((0, 2)),
        np.array(["ab"]),
    ]
    for found, array in zip(round_trip(arrays), arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)
        assert found.flags.writeable


def test_subclasses_of_dict_and_list_keep_their_items(round_trip):
    settings = Settings(a=Settings(b=1), c=OrderedSettings(d=Steps([1, 2])))
    settings.attribute = 1
    first, second = round_trip([settings, settings])
    assert first == {"a": {"b": 1}, "c": {"d": [1, 2]}}
    assert second is first


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_what_cannot_be_rebuilt_is_a_placeholder_with_its_name(round_trip):
    quantized = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint32)
    *found, after = round_trip([Unknown(), print, np.array([None]), quantized, torch.ones(1)])
    assert [type(value) for value in found] == [Placeholder] * 4
    assert repr(found[0]) == "<test_torch_file.Unknown, not loaded>"
    assert after.tolist() == [1]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_tensors_of_every_kind_come_back(round_trip):
    tagged = torch.nn.Parameter(torch.ones(2))
    tagged.note = "kept apart"
    tensors = [
        *(torch.arange(3).to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.uint16)),
        *(torch.ones(2, dtype=dtype) for dtype in STORAGE_DTYPES),
        *(torch.tensor(1.0), torch.zeros(0, 2), torch.ones(1).expand(4, 3), tagged),
        *(torch.tensor([1j]).conj(), torch.tensor([1j]).conj().imag),
        *(torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr()),
    ]
    torch.testing.assert_close(round_trip(tensors), tensors, rtol=0, atol=0)


def test_views_come_back_as_views_of_one_storage(round_trip):
    generator, base = random.Random(0), torch.arange(120.0).view(4, 5, 6)
    views = []
    for _ in range(50):
        cuts = [slice(generator.randrange(3), None, generator.randint(1, 3)) for _ in range(3)]
        views.append(base[tuple(cuts)].permute(generator.sample(range(3), 3)))
    found_base, *found = round_trip([base, *views])
    found_base += 1
    torch.testing.assert_close(found, [view + 1 for view in views], rtol=0, atol=0)


def test_an_optimizer_continues_from_what_is_read(round_trip):
    def step():
        weight.grad = weight.detach().clone()
        optimizer.step()

    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.AdamW([weight])
    step()
    saved = round_trip({"weight": weight, "optimizer": optimizer.state_dict()})
    step()
    expected, weight = weight, torch.nn.Parameter(saved["weight"])
    optimizer = torch.optim.AdamW([weight])
    optimizer.load_state_dict(saved["optimizer"])
    step()
    assert torch.equal(weight, expected)


def test_data_that_contains_itself_comes_back(round_trip):
    loop = {"list": []}
    loop["list"].append(loop)
    found = round_trip(loop)
    assert found["list"][0] is found


def test_a_file_that_was_zipped_again_with_compression_is_read(tmp_path):
    torch.save(torch.arange(100), tmp_path / "file")
    edit_records(tmp_path / "file", lambda records: None, zipfile.ZIP_DEFLATED)
    assert read_file(tmp_path / "file").tolist() == list(range(100))


def test_what_python_2_and_numpy_1_wrote_is_read(tmp_path):
    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffK\x00K\x00tb"
    scalar = b"cnumpy.core.multiarray\nscalar\n" + dtype + b"U\x01\xfe\x86R"
    pairs = b"]](U\x01a" + scalar + b"ea"
    save_instructions(
        b"ccollections\nOrderedDict\n" + pairs + b"\x85" + pickle.REDUCE, tmp_path / "f"
    )
    assert read_file(tmp_path / "f") == {"a": 254}
