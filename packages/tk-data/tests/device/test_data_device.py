"""`to_device`, on the meta device, which shows a move without a GPU."""

import dataclasses
from collections import ChainMap, OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Mapping, MutableMapping, Sequence
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from tk_data import to_device

Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    name: str


@dataclasses.dataclass
class Derived:
    source: dataclasses.InitVar[object]
    name: str
    x: object = dataclasses.field(init=False)

    def __post_init__(self, source):
        self.x = source


class Encoding(UserDict):
    def __init__(self, x, name):
        super().__init__(x=x, name=name)


class ReadOnly(Mapping):
    def __init__(self, x, name):
        self.store = {"x": x, "name": name}

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Writable(ReadOnly, MutableMapping):
    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]


class FrozenDict(dict):
    def __setitem__(self, key, value):
        raise TypeError("frozen")

    def __copy__(self):
        return self


class Row(Sequence):
    def __init__(self, x, name):
        self.cells = [x, name]

    def __getitem__(self, index):
        return self.cells[index]

    def __len__(self):
        return 2


class OwnTuple(tuple):
    def __new__(cls, x, name):
        return super().__new__(cls, (x, name))


def contents(container):
    if isinstance(container, Mapping):
        return container["x"], container["name"]
    return tuple(container) if isinstance(container, Sequence) else (container.x, container.name)


CONTAINERS = [
    *(Pair, Frozen, Derived, Encoding, ReadOnly, Writable, Row, OwnTuple, SimpleNamespace),
    *(dict, OrderedDict, FrozenDict),
    lambda **items: defaultdict(list, items),
    lambda **items: MappingProxyType(items),
    lambda **items: ChainMap({}, items),
    *(lambda kind=kind, **items: kind(items.values()) for kind in (list, tuple, deque, UserList)),
]


@pytest.mark.parametrize("make", CONTAINERS)
def test_a_container_keeps_its_type_and_the_input_is_unchanged(make):
    tensor = torch.ones(2)
    data = make(**{"source" if make is Derived else "x": [tensor], "name": "cat"})
    [moved] = to_device([data], "meta")
    assert type(moved) is type(data)
    [x], name = contents(moved)
    assert (x.device.type, name) == ("meta", "cat")
    assert contents(data)[0][0] is tensor


def test_torch_s_own_containers_stay_usable():
    largest = to_device(torch.ones(2, 2).max(0), "meta")
    assert (largest.values.is_meta, largest.indices.is_meta) == (True, True)
    packed = to_device(pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False), "meta")
    assert [part.device.type for part in packed] == ["meta", "cpu", "meta", "meta"]
    assert to_device({torch.ones(1)}, "meta").pop().is_meta


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [
        np.arange(3)[::-1],
        np.arange(3, dtype=">f4"),
        np.broadcast_to(np.float16(1), (2, 2)),
        np.arange(3, dtype=np.ulonglong),
        np.frombuffer(bytearray(range(9)), ">u2", offset=1),
        np.frombuffer(bytearray(range(9)), "<i4", offset=1),
        np.array(True),
        np.ones(3, [("a", "u1"), ("b", "f4")])["b"],
    ],
)
def test_numeric_arrays_of_any_layout_become_tensors(array):
    tensor = to_device(array, "cpu")
    assert (tensor.tolist(), tensor.element_size()) == (array.tolist(), array.itemsize)


@pytest.mark.parametrize(
    "value",
    ["a", b"a", 1, None, range(10**12), np.array(["a"]), np.array([None]), np.float32(1), Frozen],
)
def test_other_values_pass_through(value):
    assert to_device(value, "meta") is value


def test_the_default_device_is_the_accelerator_or_else_the_cpu():
    found = torch.accelerator.is_available()
    expected = torch.accelerator.current_accelerator().type if found else "cpu"
    assert to_device(np.ones(1)).device.type == expected


class ImageList:
    def __init__(self, tensors):
        self.tensors = tensors

    def to(self, device):
        return ImageList(self.tensors.to(device))


class MovedInPlace(ImageList):
    def to(self, *args):
        self.tensors = self.tensors.to(*args)


class Indexable(ImageList, Sequence):
    def __len__(self):
        return len(self.tensors)

    def __getitem__(self, index):
        return self.tensors[index]


@pytest.mark.parametrize("kind", [ImageList, MovedInPlace, Indexable])
def test_an_object_is_moved_by_its_own_to_method(kind):
    data = kind(torch.ones(2))
    assert to_device({"images": [data]}, "meta")["images"][0].tensors.is_meta
    assert data.tensors.is_cpu
    assert to_device(kind, "meta") is kind


def test_a_to_method_that_converts_units_is_not_called():
    class Quantity:
        def to(self, unit):
            raise ValueError(unit)

    quantity = Quantity()
    assert to_device(quantity, "meta") is quantity
