"""Noticing cheaply that a model's tensors are no longer the ones that were paired."""

from itertools import chain
from operator import attrgetter

from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._common.wrappers import is_fsdp, reshard

_describe = attrgetter("dtype", "device", "shape")


class Watch:
    """Notices when a tensor or submodule of some models is added, replaced, moved or cast.

    Walking the models at each update would take far longer than a GPU's arithmetic.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._units = list(filter(is_fsdp, modules))
        self._registries = [one.values() for module in modules for one in _torch.registries(module)]
        self._contents = list(chain(*self._registries))  # Kept, so that no id is used again.
        self._tensors = [item for item in self._contents if isinstance(item, Tensor)]
        self._seen = self._look()

    def changed(self) -> bool:
        reshard(self._units)
        return self._look() != self._seen

    def _look(self) -> list[object]:
        return [*map(id, chain(*self._registries)), *map(_describe, self._tensors)]
