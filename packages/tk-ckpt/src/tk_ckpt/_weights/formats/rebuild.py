"""What the names in a pickle stand for. Any name not listed here gives a `Placeholder`."""

import math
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

from tk_ckpt import _torch


@dataclass(eq=False, repr=False)
class Placeholder:
    """Stands for a class, function or object that only running code could rebuild."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __repr__(self) -> str:
        return f"<{self.name}, not loaded>"


def describe(value: Any) -> str:
    kind = type(value)
    return f"an unreadable {value.name}" if kind is Placeholder else f"a {kind.__name__}"


_CONSTANTS = {
    f"torch.{k}": v for k, v in vars(torch).items() if isinstance(v, torch.dtype | torch.layout)
}
# Protocol 2 uses Python 2's names, and NumPy and pathlib have moved things into submodules.
_MODULES = {"__builtin__": "builtins", "numpy": "numpy", "pathlib": "pathlib"}
_FACTORIES = {f"builtins.{kind.__name__}": kind for kind in (dict, list, set, int, float)}
_FACTORIES["builtins.long"] = int
# What may be called, by its name and the exact types of its arguments.
_CONSTRUCTORS: dict[tuple[Any, ...], Callable[..., Any]] = {
    ("argparse.Namespace",): Namespace,
    ("builtins.bytearray",): bytearray,
    ("builtins.bytearray", bytes): bytearray,
    ("builtins.bytes",): bytes,
    ("builtins.complex", float, float): complex,
    ("builtins.range", int, int, int): range,
    ("builtins.xrange", int, int, int): range,
    ("collections.Counter", dict): Counter,
    ("collections.OrderedDict",): OrderedDict,
    ("collections.deque",): deque,
    ("collections.deque", list, int): deque,
    ("collections.deque", tuple, int): deque,
    ("easydict.EasyDict",): dict,  # Other dict subclasses are known by getting items.
    ("torch.serialization._get_layout", str): _CONSTANTS.get,
    ("torch.torch_version.TorchVersion", str): str,
    ("types.SimpleNamespace",): SimpleNamespace,
}
_MAX_NAME, _MAX_DIMENSIONS = 1000, 64
_MAX_EXPANDED = 2**28  # `expand` can describe a tensor of any size with one stored element.


def look_up(module: str, name: str) -> Any:
    """Return what a pickle's reference to a global stands for."""
    if type(module) is not str or type(name) is not str or len(module) + len(name) > _MAX_NAME:
        raise ValueError("its pickle has a malformed class name")
    name = f"{_MODULES.get(module.partition('.')[0], module)}.{name}"
    return _CONSTANTS.get(name) or Placeholder(name)


def call(name: str, arguments: tuple[Any, ...], check_keys: Callable[[Any], Any]) -> Any:
    """Return what calling `name` would have made. All that gets hashed passes `check_keys`."""
    if name == "torch._tensor._rebuild_from_type_v2":  # A subclass, or a tensor with attributes.
        name, arguments = arguments[0].name, arguments[2]
        if type(arguments) is not tuple:
            raise ValueError("its pickle has a malformed tensor")
    if name in _TENSOR_BUILDERS:
        # A sparse tensor's parts come in a tuple, after its layout.
        data = arguments[1] if name.endswith("sparse_tensor") else arguments
        if type(data[0]) is not Placeholder:
            return _TENSOR_BUILDERS[name](*arguments)
    if make := _CONSTRUCTORS.get((name, *map(type, arguments))):
        return make(*arguments)
    match name, *arguments:
        case "collections.OrderedDict", list(pairs):  # As Python 2 wrote it.
            if all(type(pair) in (list, tuple) for pair in pairs):
                check_keys([key for key, _ in pairs])
                return OrderedDict(pairs)
        case "collections.defaultdict", *factory:
            return defaultdict(_FACTORIES.get(getattr(factory and factory[0], "name", "")))
        case "builtins.set" | "builtins.frozenset", list(items):
            return (set if name == "builtins.set" else frozenset)(check_keys(items))
        case "_codecs.encode", str(text), "latin1":
            return text.encode("latin-1")
        case "pathlib.PosixPath", *_:
            return Path(*arguments)
        case "torch.Size", tuple(sizes) if all(type(size) is int for size in sizes):
            return torch.Size(sizes)
        case "torch.device", "cpu" | "cuda" | "mps" | "xpu" | "meta", *_:
            return torch.device(*arguments)
        case "numpy.scalar", np.dtype() as dtype, data:
            return _array(data, dtype, (), "C")[()]
        case "numpy._frombuffer", data, np.dtype() as dtype, tuple(shape), "C" | "F" as order:
            return _array(data, dtype, shape, order)
    return Placeholder(name, arguments)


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


@dataclass(eq=False)
class Storage:
    """A block of a file's bytes, which tensors are views of."""

    data: torch.Tensor
    dtype: torch.dtype


def _strided(
    storage: Any, offset: Any, size: Any, stride: Any, dtype: Any = None, flags: Any = None
) -> torch.Tensor:
    """Return a view of `storage`. Its bounds are checked here, before torch sees them."""
    if not (
        type(storage) is Storage
        and isinstance(dtype := dtype or storage.dtype, torch.dtype)
        and not str(dtype).startswith(("torch.qint", "torch.quint"))
        and len(size) == len(stride) <= _MAX_DIMENSIONS
        and all(type(n) is int and 0 <= n < 2**63 for n in (offset, *size, *stride))
    ):
        raise ValueError("its pickle has a malformed tensor")
    count, available = math.prod(size), storage.data.nbytes // dtype.itemsize
    if count == 0:
        return torch.empty(tuple(size), dtype=dtype, device="cpu")
    last = offset + sum([(n - 1) * step for n, step in zip(size, stride, strict=True)])
    if last >= available or count > max(available, _MAX_EXPANDED):
        raise ValueError(f"a tensor of shape {tuple(size)} has only {available} stored elements")
    tensor: torch.Tensor = storage.data.view(dtype).as_strided(size, stride, offset)
    tensor = tensor.conj() if flags and flags.get("conj") else tensor
    return _torch.negated_view(tensor) if flags and flags.get("neg") else tensor


def _tensor_v2(*arguments: Any) -> torch.Tensor:
    # Here and in v3, the fifth and sixth are requires_grad and the backward hooks.
    storage, offset, size, stride, _, _, *flags = arguments
    return _strided(storage, offset, size, stride, None, *flags)


def _wrapped(data: Any, *_: Any) -> torch.Tensor:
    if not isinstance(data, torch.Tensor | np.ndarray):
        raise ValueError("its pickle has a malformed tensor")
    return torch.as_tensor(data, device="cpu")


def _sparse(layout: Any, parts: Any) -> torch.Tensor:
    *tensors, size = parts[: 3 if layout is torch.sparse_coo else 4]
    if not all(type(tensor) is torch.Tensor for tensor in tensors):
        raise ValueError("its pickle has a malformed sparse tensor")
    # Copied, so that the indices stay as they were when torch checked them.
    data: Any = [*(tensor.clone() for tensor in tensors), size]
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*data, device="cpu", check_invariants=True)
    return torch.sparse_compressed_tensor(*data, layout=layout, device="cpu", check_invariants=True)


_TENSOR_BUILDERS: dict[str, Callable[..., torch.Tensor]] = {
    "torch._utils._rebuild_tensor": _strided,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": lambda *given: _strided(*given[:4], *given[6:]),
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": _wrapped,
    "torch._utils._rebuild_parameter_with_state": _wrapped,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _wrapped,
    "torch._utils._rebuild_device_tensor_from_numpy": _wrapped,
    "torch._utils._rebuild_xla_tensor": _wrapped,
    "torch.nn.parameter.Parameter": _wrapped,
}
