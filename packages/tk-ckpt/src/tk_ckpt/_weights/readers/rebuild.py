"""What the names in a pickle stand for. Any name not listed here gives a `Placeholder`."""

import re
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tk_ckpt._weights.readers.rebuild_tensor import TENSOR_BUILDERS


@dataclass(eq=False, repr=False)
class Placeholder:
    """Stands for a class, function or object that only running code could rebuild."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}, not loaded>"


_DTYPES = {f"torch.{k}": v for k, v in vars(torch).items() if isinstance(v, torch.dtype)}
# Protocol 2 uses Python 2's names, and NumPy 2 has moved its functions.
_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy",
    "numpy._core.multiarray": "numpy",
    "numpy.core.numeric": "numpy",
    "numpy._core.numeric": "numpy",
    "pathlib._local": "pathlib",
}
_FACTORIES = {
    **{f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float)},
    "builtins.long": int,
}
_MAX_NAME = 1000


def look_up(module: str, name: str) -> Any:
    """Return what a pickle's reference to a global stands for."""
    if type(module) is not str or type(name) is not str or len(module) + len(name) > _MAX_NAME:
        raise ValueError("its pickle has a malformed class name")
    name = f"{_MODULES.get(module, module)}.{name}"
    return _DTYPES.get(name) or Placeholder(name)


def call(name: str, arguments: tuple[Any, ...], check_keys: Callable[[Any], Any]) -> Any:
    """Return what calling `name` would have made. All that gets hashed passes `check_keys`."""
    if name == "torch._tensor._rebuild_from_type_v2":  # A subclass, or a tensor with attributes.
        name, arguments = arguments[0].name, arguments[2]
        if type(arguments) is not tuple:
            raise ValueError("its pickle has a malformed tensor")
    if name in TENSOR_BUILDERS:
        # A sparse tensor's parts come in a tuple, after its layout.
        data = arguments[1] if name.endswith("sparse_tensor") else arguments
        if type(data[0]) is not Placeholder:
            return TENSOR_BUILDERS[name](*arguments)
    elif (result := _plain_data(name, arguments, check_keys)) is not None:
        return result
    return Placeholder(name, arguments)


def _plain_data(name: str, arguments: tuple[Any, ...], check_keys: Callable[[Any], Any]) -> Any:
    match name, *arguments[:5]:
        case ("collections.OrderedDict",):
            return OrderedDict()
        case "collections.OrderedDict", list(pairs):  # As Python 2 wrote it.
            if all(type(pair) in (list, tuple) for pair in pairs):
                check_keys([key for key, _ in pairs])
                return OrderedDict(pairs)
        case "collections.Counter", dict(counts):
            return Counter(counts)
        case "collections.defaultdict", *factory:
            return defaultdict(_FACTORIES.get(getattr(factory and factory[0], "name", "")))
        case ("collections.deque",):
            return deque()
        case "collections.deque", tuple(items) | list(items), int(limit):
            return deque(items, limit)
        case ("easydict.EasyDict",):  # Other dict subclasses are known by getting items.
            return {}
        case ("argparse.Namespace",):
            return Namespace()
        case ("types.SimpleNamespace",):
            return SimpleNamespace()
        case "builtins.set", list(items):
            return set(check_keys(items))
        case "builtins.frozenset", list(items):
            return frozenset(check_keys(items))
        case "builtins.complex", float(real), float(imaginary):
            return complex(real, imaginary)
        case "builtins.range" | "builtins.xrange", int(start), int(stop), int(step):
            return range(start, stop, step)
        case "_codecs.encode", str(text), "latin1":
            return text.encode("latin-1")
        case ("builtins.bytes",):
            return b""
        case ("builtins.bytearray",):
            return bytearray()
        case "builtins.bytearray", bytes(data):
            return bytearray(data)
        case "pathlib.PosixPath", *_:
            return Path(*arguments)
        case "torch.Size", tuple(sizes) if all(type(size) is int for size in sizes):
            return torch.Size(sizes)
        case "torch.device", "cpu" | "cuda" | "mps" | "xpu" | "meta", *_:
            return torch.device(*arguments)
        case "torch.torch_version.TorchVersion" | "torch.serialization._get_layout", str(text):
            return text
        case "numpy.scalar", np.dtype() as dtype, data:
            return _array(data, dtype, (), "C")[()]
        case "numpy._frombuffer", data, np.dtype() as dtype, tuple(shape), "C" | "F" as order:
            return _array(data, dtype, shape, order)
    return None


def set_state(target: Placeholder, state: Any) -> Any:
    """Return `target` with its state, or the NumPy object that the two describe."""
    # NumPy's own __setstate__ methods trust their input, and can be made to forge pointers.
    match target.name, target.arguments, state:
        case "numpy.dtype", (str(code), *_), (3, "<" | ">" | "|" as order, None, None, None, *_):
            if re.fullmatch(r"[biufcSU][1-9]\d{0,5}", code):
                return np.dtype(order + code)
        case "numpy._reconstruct", _, (1, tuple(shape), np.dtype() as dtype, int(fortran), data):
            return _array(data, dtype, shape, "F" if fortran else "C")
    target.state = state
    return target


def _array(data: Any, dtype: "np.dtype[Any]", shape: tuple[int, ...], order: Any) -> Any:
    if type(data) is str:  # Python 2's bytes.
        data = data.encode("latin-1")
    if type(data) not in (bytes, bytearray):
        raise ValueError("its pickle has a malformed NumPy value")
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy(order)
