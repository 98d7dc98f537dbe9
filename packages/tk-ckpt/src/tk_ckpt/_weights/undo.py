"""Restores a model that a failed load has partly written."""

import contextlib
import copy
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tk_ckpt import _torch
from tk_ckpt._base.tensors import local, memory
from tk_ckpt._weights.formats.mapped import is_plain
from tk_ckpt._weights.model import has_extra_state, own_tensors

# Old values beyond this go to a temporary file, or they could add up to a second model.
_MEMORY_BYTES = 2**24


class Undo(contextlib.ExitStack):
    """A context manager that runs the steps it was given, last first, only after an error."""

    def __init__(self) -> None:
        super().__init__()
        self._file = self.enter_context(tempfile.SpooledTemporaryFile(_MEMORY_BYTES))  # noqa: SIM115

    def on_error(self, step: Callable[..., Any], *arguments: Any) -> None:
        def run(error: type[BaseException] | None, *_: Any) -> None:
            if error is not None:
                step(*arguments)

        self.push(run)

    def keep_module(self, module: nn.Module) -> None:
        """Back up the module's attributes, extra state and own tensors."""
        registries = _torch.parameter_slots, _torch.buffer_slots, _torch.submodules, vars
        for attributes in (registry(module) for registry in registries):
            if isinstance(attributes, dict):  # Those of a scripted module cannot change.
                self.on_error(attributes.update, dict(attributes))
                self.on_error(attributes.clear)
        for tensor in own_tensors(module).values():
            self.keep_values(tensor)
        if has_extra_state(module) and type(module).get_extra_state != nn.Module.get_extra_state:
            self.on_error(module.set_extra_state, copy.deepcopy(module.get_extra_state()))

    def keep_values(self, tensor: torch.Tensor) -> None:
        if is_lazy(tensor):  # Giving it a shape changes its class and its data in place.
            self.on_error(setattr, tensor, "__class__", type(tensor))
            self.on_error(setattr, tensor, "data", tensor.data)
        elif not is_plain(data := local(tensor)):
            self.on_error(data.copy_, data.clone())
        else:
            data = data.data  # Keeps the shape and the storage, which a loader may change.
            if is_plain(tensor):
                self.on_error(setattr, tensor, "data", data)
            for dim, stride in enumerate(data.stride()):  # An expanded tensor cannot be written.
                data = data.narrow(dim, 0, 1) if stride == 0 and data.shape[dim] else data
            start, values = self._file.tell(), data.resolve_conj().cpu().contiguous()
            self._file.write(memory(values))
            self.on_error(self._read_back, start, data)

    def _read_back(self, start: int, tensor: torch.Tensor) -> None:
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._file.seek(start)
        self._file.readinto(memory(values))
        tensor.copy_(values)
