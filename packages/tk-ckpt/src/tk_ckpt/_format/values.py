"""Plain data as JSON and back, exactly. Tensors and arrays are stored apart, and named."""

import ast
import base64
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import itertools
import json
import math
import pathlib
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from tk_ckpt import _torch
from tk_ckpt._base import records
from tk_ckpt._base.tensors import DTYPES, dtype_name, identity, local, memory
from tk_ckpt._base.tree import DICTS, MAX_DEPTH, Place, check_depth, label
from tk_ckpt._common import generators
from tk_ckpt._format import sparse
from tk_ckpt._format.stand_ins import KINDS, Mark, Member, stand_in
from tk_ckpt._format.tensor_info import Stored

_FACTORIES = {None: None} | {kind.__name__: kind for kind in (int, float, list, dict, set)}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_PATHS = {
    "Path": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
# Immutable values, each with the attributes that are its constructor's arguments.
_ARGUMENTS = {
    **dict.fromkeys((range, slice), ("start", "stop", "step")),
    complex: ("real", "imag"),
    fractions.Fraction: ("numerator", "denominator"),
    datetime.timedelta: ("days", "seconds", "microseconds"),
}
_CONSTRUCTORS = {kind.__name__: kind for kind in (*_ARGUMENTS, itertools.count)}
_TEXTS = (datetime.datetime, datetime.date, decimal.Decimal, torch.device)  # Stored as their `str`.
_PARSERS: dict[str, Any] = {  # The tags whose value is a function of plain JSON alone.
    **{kind.__name__: getattr(kind, "fromisoformat", kind) for kind in _TEXTS},
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "str": lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    "Size": torch.Size,
    "dtype": DTYPES.__getitem__,
}
_INLINE_BYTES = 4096
# What `Encoder` stores, or refuses, without looking for objects inside.
LEAVES = (
    *(torch.Tensor, np.ndarray, np.generic, np.dtype, bytes, bytearray, enum.Enum, Member, Mark),
    *(torch.Size, torch.dtype, pathlib.PurePath, *generators.GENERATORS, *_TEXTS),
    *_CONSTRUCTORS.values(),
)

Find = Callable[[str], Stored]
# Returns the whole dict for a share, given its number and the ranks that hold parts of it.
Join = Callable[[int, list[int] | None], dict[Any, Any]]


@dataclasses.dataclass
class Share:
    """This rank's keys of a dict that is spread over `ranks`; None stands for all ranks."""

    items: dict[Any, Any]
    ranks: list[int] | None


class Encoder:
    """Turns values into JSON, and collects their tensors in `tensors`. Tied ones share a name."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.shares: list[Any] = []  # The JSON of each `Share`, which is stored beside the value.
        self._names: dict[Hashable, str] = {}
        self._versions: dict[int, Any] = {}

    def encode(self, value: Any, place: Place, *, key: bool = False) -> Any:
        """Return the JSON for `value`. A `key` is a dict's key or a set's member."""
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is str:
            if value.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in value):
                return value
            return {"str": _text(value.encode(errors="surrogatepass"))}
        if kind is int:
            return value if abs(value) < 2**53 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if isinstance(value, torch.Tensor) and not key:
            if sparse.is_sparse(value) and not value.is_meta:
                packed, fields = sparse.pack(value)
                return {"sparse": {"tensor": self._add(packed, place)}, **fields}
            return {"tensor": self._add(value, place)}
        check_depth(place)
        if kind is dict and (number := _version(value)) is not None:
            if number not in self._versions:  # A state dict has one of these for each module.
                self._versions[number] = self._mapping(value, place)
            return self._versions[number]
        if kind in DICTS:
            return self._mapping(value, place)
        if kind in (list, tuple, deque, set, frozenset):
            unordered = kind in (set, frozenset)
            items = [
                self.encode(item, (*place, index), key=key or unordered)
                for index, item in enumerate(value)
            ]
            if unordered:
                items.sort(key=json.dumps)  # A set's own order changes with the process.
            if kind is deque:
                return {"deque": items, "maxlen": value.maxlen}
            return items if kind is list else {kind.__name__: items}
        if isinstance(value, enum.Enum | Member):
            return self._member(value, place)
        if record := records.kind_of(value):
            return self._record(record, value, place, key)
        return self._rare(value, place, key)

    def _mapping(self, value: Any, place: Place) -> Any:
        of_keys = (*place, "(key)")
        pairs = [
            [self.encode(key, of_keys, key=True), self.encode(item, (*place, key))]
            for key, item in value.items()
        ]
        node: dict[str, Any] = {type(value).__name__: pairs}
        if (versions := _torch.metadata(value)) is not None:
            node["metadata"] = self.encode(versions, (*place, "_metadata"), key=True)
        if type(value) is defaultdict:  # Any other factory is a function, which stays the script's.
            known = value.default_factory in _FACTORIES.values()
            node["factory"] = getattr(value.default_factory, "__name__", None) if known else None
        return node

    def _member(self, member: Any, place: Place) -> Any:
        kind = type(member)
        if kind is Member:
            node = {"enum": member.enum, "name": member.name}
        else:
            name = member.name if member.name in kind.__members__ else None
            node = {"enum": kind.__name__, "name": name}
        # The name is enough to find the member again, so its value may be any object.
        with contextlib.suppress(TypeError if node["name"] else ()):  # type: ignore[arg-type]
            node["value"] = self.encode(member.value, (*place, "value"), key=True)
        return node

    def _record(self, kind: str, record: Any, place: Place, key: bool) -> Any:
        name, values = type(record).__name__, records.fields(record)
        try:  # Write nothing that a reader would take for damage.
            read_back = stand_in(kind, name, values)
            if key:
                hash(read_back)
        except (TypeError, ValueError) as error:
            raise refusal(place, f"a {kind} that cannot be read back ({error})") from None
        fields = {k: self.encode(item, (*place, k), key=key) for k, item in values.items()}
        return {kind: name, "fields": fields}

    def _generator(self, generator: Any, place: Place) -> Any:
        kind = generators.generator_kind(generator)
        if kind is None:
            raise refusal(place, f"a {type(generator).__name__} whose state is not a known kind")
        state = self.encode(generators.get_state(generator), place)
        if isinstance(generator, torch.Generator):
            return state | {"generator": generator.device.type}
        return {"generator": kind, "state": state}

    def _rare(self, value: Any, place: Place, key: bool) -> Any:
        kind = type(value)
        if kind in (bytes, bytearray):
            if key or len(value) <= _INLINE_BYTES:
                return {kind.__name__: _text(value)}
            tensor = torch.frombuffer(bytearray(value), dtype=torch.uint8)
            return {kind.__name__: {"tensor": self._add(tensor, place)}}
        if kind in _ARGUMENTS:
            arguments = [getattr(value, name) for name in _ARGUMENTS[kind]]
            return {kind.__name__: self.encode(arguments, place, key=True)}
        if kind is itertools.count and not key:
            with contextlib.suppress(ValueError):  # Only its repr shows its position, and any step.
                arguments = ast.literal_eval(f"[{repr(value)[6:-1]}, 1]")[:2]
                return {"count": self.encode(arguments, place)}
        if kind in _TEXTS:
            return {kind.__name__: str(value)}
        if kind is Mark:
            return {"mark": value.kind, "place": value.place}
        if isinstance(value, np.dtype):
            return {"descr": self.encode(np.lib.format.dtype_to_descr(value), place)}
        if kind is torch.Size:
            return {"Size": list(value)}
        if kind is torch.dtype and value in DTYPES.values():
            return {"dtype": dtype_name(value)}
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._numpy(value, place)
        if isinstance(value, pathlib.PurePath) and kind.__module__.startswith("pathlib"):
            flavor = next(name for name, path in _PATHS.items() if isinstance(value, path))
            return {flavor: self.encode(str(value), place)}
        if generators.is_generator(value) and not key:
            return self._generator(value, place)
        if kind is Share:
            self.shares.append(self.encode(value.items, place))
            return {"share": len(self.shares) - 1, "ranks": value.ranks}
        raise refusal(place, f"of type {kind.__module__}.{kind.__qualname__}")

    def _numpy(self, value: Any, place: Place) -> Any:
        array = np.require(np.asarray(value), requirements=["C", "W"])
        if array.dtype.hasobject or array.dtype.kind not in "biufcmMSUV" or not array.itemsize:
            raise refusal(place, f"a NumPy value of dtype {array.dtype}")
        descr = self.encode(np.lib.format.dtype_to_descr(array.dtype), place)
        if isinstance(value, np.generic):
            return {"scalar": _text(array.tobytes()), "descr": descr}
        if array.dtype.isnative and array.dtype.name in DTYPES:
            # By name, since torch refuses C's second spelling of a 64-bit integer.
            tensor = torch.from_numpy(array.view(array.dtype.name))
        else:
            tensor = torch.from_numpy(array.reshape(-1).view(np.uint8))
        name = self._add(tensor, place)
        return {"ndarray": {"tensor": name}, "descr": descr, "shape": list(array.shape)}

    def _add(self, tensor: torch.Tensor, place: Place) -> str:
        if type(tensor) is not torch.Tensor and torch.nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"Cannot save '{label(place)}': it is a lazy module's parameter that has no shape "
                "yet. Run a forward pass through that module first."
            )
        held = local(tensor)
        if type(held) is not torch.Tensor:
            raise refusal(place, f"a tensor of type {type(held).__qualname__}")
        if held.layout != torch.strided or held.is_quantized or held.is_nested or held.is_meta:
            raise refusal(place, "a quantized, nested, MKL-DNN or meta tensor")
        tie = identity(tensor)
        if (name := self._names.get(tie)) is None:
            name = label(place)
            while name in self.tensors or name == "__metadata__":  # safetensors reserves that.
                name += "~"
            self._names[tie] = name
            self.tensors[name] = tensor
        return name


def _version(value: dict[Any, Any]) -> int | None:
    """Return n for {"version": n}. The key's type counts, as an enum's member can equal it."""
    if len(value) != 1:
        return None
    [(key, number)] = value.items()
    return number if type(key) is str and key == "version" and type(number) is int else None


def _no_tensors(name: str) -> Stored:
    raise KeyError(name)


def decode(node: Any, find: Find = _no_tensors, join: Join | None = None, depth: int = 0) -> Any:
    """Undo `Encoder.encode`. What lies in the data files comes back as `Stored`, yet unread."""
    if type(node) is not dict and type(node) is not list:
        return node
    if depth > MAX_DEPTH:
        raise ValueError(f"a value is nested more than {MAX_DEPTH} levels deep")

    def inner(child: Any) -> Any:
        return decode(child, find, join, depth + 1)

    if isinstance(node, list):
        return [inner(item) for item in node]
    tag, body = next(iter(node.items()))
    if tag == "tensor":
        stored = find(body)
        stored.generator = node.get("generator") and str(node["generator"])
        return stored
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](map(inner, body))
    if tag == "deque":
        return deque(map(inner, body), node["maxlen"])
    if tag in _MAPPINGS or tag == "defaultdict":
        value: Any = (
            _MAPPINGS[tag]() if tag in _MAPPINGS else defaultdict(_FACTORIES[node["factory"]])
        )
        for key, item in body:
            value[inner(key)] = inner(item)
        if "metadata" in node:
            _torch.set_metadata(value, inner(node["metadata"]))
        return value
    if tag in KINDS:
        return stand_in(tag, body, {name: inner(item) for name, item in node["fields"].items()})
    if tag == "enum":
        return Member(str(body), node["name"] and str(node["name"]), inner(node.get("value")))
    if tag == "generator":
        return generators.build_generator(body, inner(node["state"]))
    if tag in _PATHS:
        return _PATHS[tag](inner(body))
    if tag in _CONSTRUCTORS and len(body) > 1:  # A Fraction of "1e999999999" would take hours.
        return _CONSTRUCTORS[tag](*inner(body))
    if tag in _PARSERS:
        return _PARSERS[tag](body)
    if tag == "share" and join:
        return join(body, node["ranks"])
    return _decode_rare(tag, body, node, find)


def as_saved(key: Any) -> Any:
    """Return a live dict's key as it is read back: an enum's member, say, as a `Member`."""
    with contextlib.suppress(TypeError):
        return decode(Encoder().encode(key, (), key=True))
    return key


def _decode_rare(tag: str, body: Any, node: Any, find: Find) -> Any:
    match tag:
        case "bytes" | "bytearray":
            kind = bytes if tag == "bytes" else bytearray
            if isinstance(body, str):
                return kind(base64.b64decode(body))
            return find(body["tensor"]).becoming(tag, lambda tensor: kind(memory(tensor)))
        case "mark":
            return Mark(str(body), node["place"] and str(node["place"]))
        case "descr":
            return np.lib.format.descr_to_dtype(decode(body, find))
        case "sparse":
            return sparse.unpacking(find(body["tensor"]), node)
        case "scalar":
            return np.frombuffer(bytearray(base64.b64decode(body)), _dtype(node, find))[0]
        case "ndarray":
            stored, dtype, shape = find(body["tensor"]), _dtype(node, find), node["shape"]
            if np.broadcast_to(np.uint8(0), shape).size * dtype.itemsize != stored.record.nbytes:
                raise ValueError(f"the array '{stored.name}' has the wrong size")
            return stored.becoming(
                f"ndarray {dtype} {shape}",
                lambda tensor: np.frombuffer(memory(tensor), dtype).reshape(shape).copy(),
            )
    raise ValueError(f"unknown tag {tag!r}")


def _dtype(node: Any, find: Find) -> "np.dtype[Any]":
    dtype = np.lib.format.descr_to_dtype(decode(node["descr"], find))
    if dtype.hasobject or dtype.subdtype or not dtype.itemsize:
        raise ValueError(f"an array cannot have dtype {dtype}")
    return dtype


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def refusal(place: Place, what: str) -> TypeError:
    return TypeError(
        f"Cannot save '{label(place)}': it is {what}. Convert it to tensors, NumPy arrays or "
        "built-in data, or wrap it in an object with state_dict() and load_state_dict()."
    )
