"""Keeps the memory of CPU gradients in the process from one step to the next.

A step frees several whole sets of gradients. glibc then returns the top of its heap to the kernel,
and the next step pays a page fault for every 4 KB of them, which can add a tenth to its time. One
live tensor near the top prevents that. The memory below it stays free for any other use.
"""

import weakref
from collections.abc import Iterable

from torch import Tensor, UntypedStorage, nn

_LARGEST = 2**25  # Bytes. glibc maps larger blocks one by one, outside the heap.

_kept: weakref.WeakKeyDictionary[nn.Module, UntypedStorage] = weakref.WeakKeyDictionary()


class HeapTop:
    """Finds a step's gradient at the highest address, and keeps it until the next step ends."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._highest: list[UntypedStorage] = []

    def see(self, gradients: Iterable[Tensor]) -> None:
        blocks = [
            grad.untyped_storage() for grad in gradients if grad.is_cpu and not grad.is_sparse
        ]
        if on_heap := [block for block in blocks if block.nbytes() < _LARGEST]:
            self._highest = [max(on_heap + self._highest, key=UntypedStorage.data_ptr)]

    def keep(self) -> None:
        if self._highest:
            _kept[self._model] = self._highest[0]
