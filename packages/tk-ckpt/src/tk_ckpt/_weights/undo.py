"""Restores a model that a failed load has partly written."""

import contextlib
import copy
import tempfile
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tk_ckpt import _torch
from tk_ckpt._base.tensors import is_dtensor, local, memory
from tk_ckpt._weights.formats.mapped import is_plain
from tk_ckpt._weights.model import own_tensors

# Old values beyond this go to a temporary file, or they could add up to a second model.
_MEMORY_BYTES = 2**24


class Undo(contextlib.ExitStack):
    """A context manager that runs the steps it was given, last first, only after an error."""

    def __init__(self) -> None:
        super().__init__()
        self._in_memory = 0
        self._file: IO[bytes] | None = None

    def on_error(self, step: Callable[..., Any], *arguments: Any) -> None:
        def run(error: type[BaseException] | None, *_: Any) -> None:
            if error is not None:
                step(*arguments)

        self.push(run)

    def keep_module(self, module: nn.Module) -> None:
        """Back up the module's attributes, extra state and own tensors."""
        for attributes in (
            vars(module),
            _torch.parameter_slots(module),
            _torch.buffer_slots(module),
            _torch.submodules(module),
        ):
            if isinstance(attributes, dict):  # Those of a scripted module cannot change.
                self.on_error(_refill, attributes, dict(attributes))
        for _, tensor in own_tensors(module):
            self.keep_values(tensor)
        kind = type(module)
        if (
            kind.set_extra_state is not nn.Module.set_extra_state
            and kind.get_extra_state is not nn.Module.get_extra_state
        ):
            self.on_error(module.set_extra_state, copy.deepcopy(module.get_extra_state()))

    def keep_lazy(self, tensor: torch.Tensor) -> None:
        # Giving a lazy tensor its shape changes its class and its data in place.
        self.on_error(setattr, tensor, "__class__", type(tensor))
        self.on_error(setattr, tensor, "data", tensor.data)

    def keep_values(self, tensor: torch.Tensor) -> None:
        if is_lazy(tensor):
            self.keep_lazy(tensor)
            return
        if is_dtensor(tensor):
            tensor = local(tensor)
        if not is_plain(tensor):
            self.on_error(tensor.copy_, tensor.detach().clone())
            return
        data = tensor.data  # Keeps the shape and the storage, which a loader may change.
        self.on_error(setattr, tensor, "data", data)
        for dim, stride in enumerate(data.stride()):  # An expanded tensor cannot be written.
            if stride == 0 and data.shape[dim] > 1:
                data = data.narrow(dim, 0, 1)
        if self._in_memory + data.nbytes <= _MEMORY_BYTES or not data.numel():
            self._in_memory += data.nbytes
            self.on_error(data.copy_, data.clone())
            return
        if self._file is None:
            self._file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        start = self._file.tell()
        values = data.resolve_conj().cpu().contiguous()
        self._file.write(memory(values))
        self._file.flush()
        self.on_error(_read_back, self._file, start, data)


def _refill(mapping: dict[str, Any], items: dict[str, Any]) -> None:
    mapping.clear()
    mapping.update(items)


def _read_back(file: Any, start: int, tensor: torch.Tensor) -> None:
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    file.seek(start)
    file.readinto(memory(values))
    tensor.copy_(values)
