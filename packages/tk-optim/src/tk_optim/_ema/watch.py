"""Noticing cheaply that a model's tensors are no longer the ones that were paired."""

from itertools import chain
from operator import attrgetter, is_

import torch
from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._common.wrappers import is_fsdp, reshard


class Watch:
    """Notices when a tensor or submodule of some models is added, replaced, moved or cast.

    Walking the models at each update would take far longer than a GPU's arithmetic, so all of
    the loops in `changed` run in C.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._units = list(filter(is_fsdp, modules))
        self._registries = [one.values() for module in modules for one in _torch.registries(module)]
        self._contents = list(chain.from_iterable(self._registries))
        self._plain: list[Tensor] = []
        self._others: list[Tensor] = []
        for item in self._contents:
            if isinstance(item, Tensor):
                is_plain = type(item) in (Tensor, nn.Parameter) and item.layout == torch.strided
                (self._plain if is_plain else self._others).append(item)
        self._places = self._read_places()

    def changed(self) -> bool:
        reshard(self._units)
        contents = list(chain.from_iterable(self._registries))
        is_same = len(contents) == len(self._contents) and all(map(is_, contents, self._contents))
        return not is_same or self._read_places() != self._places

    def _read_places(self) -> list[object]:
        # A move or a cast changes the address, which is quicker to read than dtype and device.
        describe = attrgetter("dtype", "device", "shape")
        return [*map(Tensor.data_ptr, self._plain), *map(describe, self._others)]
