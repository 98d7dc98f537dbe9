"""Noticing cheaply that a model's tensors are no longer the ones that were paired."""

from itertools import chain
from operator import attrgetter, is_

import torch
from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._modules import is_fsdp, reshard

_describe = attrgetter("dtype", "device", "shape")


class Watch:
    """Notices when a tensor or submodule of some models is added, replaced, moved or cast.

    Walking both models at each update would take far longer than a GPU's arithmetic. `changed`
    runs no Python code for each module or tensor: all its loops are in C.
    """

    def __init__(self, *models: nn.Module) -> None:
        modules = [module for model in models for module in model.modules()]
        self._units = list(filter(is_fsdp, modules))
        registries = [
            own(module)
            for module in modules
            for own in (_torch.own_parameters, _torch.own_buffers, _torch.own_modules)
        ]
        # Most are empty, and testing those is quicker than iterating over them.
        self._empty = [registry for registry in registries if not registry]
        self._filled = [registry.values() for registry in registries if registry]
        self._contents = self._read()
        tensors = [item for item in self._contents if isinstance(item, Tensor)]
        self._plain = [tensor for tensor in tensors if _has_address(tensor)]
        self._others = [tensor for tensor in tensors if not _has_address(tensor)]
        # A move or a cast changes the address, which is quicker to read than dtype and device.
        self._addresses = list(map(Tensor.data_ptr, self._plain))
        self._descriptions = list(map(_describe, self._others))

    def changed(self) -> bool:
        reshard(self._units)
        contents = self._read()
        return (
            any(self._empty)
            or len(contents) != len(self._contents)
            or not all(map(is_, contents, self._contents))
            or list(map(Tensor.data_ptr, self._plain)) != self._addresses
            or list(map(_describe, self._others)) != self._descriptions
        )

    def _read(self) -> list[object]:
        return list(chain.from_iterable(self._filled))


def _has_address(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
