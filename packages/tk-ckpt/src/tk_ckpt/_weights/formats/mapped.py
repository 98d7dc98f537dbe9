"""Files as mapped tensors, whose pages are given back once they have been copied.

Mapped tensors cost nothing until they are read, so a whole load can be checked before it
starts, and load hooks get real tensors. But pages that were read stay in the process's memory,
and would add up to a second model.
"""

import mmap
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.parameter import is_lazy

_PIECE_BYTES = 2**24
# Linux's MAP_NORESERVE, named in Python 3.13. Without it, a file larger than RAM cannot be mapped.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def is_plain(value: Any) -> bool:
    """Tell whether `value` is a dense tensor that keeps its own bytes."""
    kind = type(value)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        dispatch = getattr(kind, "__torch_dispatch__", None)
        if dispatch is not torch.Tensor.__torch_dispatch__ or is_lazy(value):
            return False
    return value.layout is torch.strided and not (
        value.is_meta or value.is_quantized or value.is_nested
    )


class MappedFiles:
    """The files that one load has mapped. They are unmapped when no tensor refers to them."""

    def __init__(self) -> None:
        self._maps: list[tuple[int, mmap.mmap]] = []
        self._unreleased = 0
        # Set once a hook may have edited tensors: how many of them start at each address.
        self._edited: Counter[int] | None = None

    def __bool__(self) -> bool:
        return bool(self._maps)

    def map(self, path: Path) -> Callable[..., torch.Tensor]:
        """Map `path`, and return a function from a range of its bytes to a flat tensor."""
        with path.open("rb") as file:
            return self.map_open(file.fileno())

    def map_open(self, descriptor: int) -> Callable[..., torch.Tensor]:
        # Private, so that a hook that edits a tensor in place does not edit the file.
        mapping = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | _NO_RESERVE)

        def fetch(start: int, size: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
            if size == 0:
                return torch.empty(0, dtype=dtype, device="cpu")
            count = size // dtype.itemsize
            return torch.frombuffer(mapping, dtype=dtype, count=count, offset=start)

        self._maps.append((fetch(0, 1).data_ptr(), mapping))
        return fetch

    def expect_edits(self, values: Iterable[Any]) -> None:
        """Prepare for load hooks that may write to `values`.

        Releasing a page would discard such a write. So from now on, only the pages of a tensor
        that has just been copied are released.
        """
        self._edited = Counter(value.data_ptr() for value in values if is_plain(value))

    def holds(self, value: Any) -> bool:
        return is_plain(value) and self._find(value) is not None

    def pieces(
        self, source: torch.Tensor, other: torch.Tensor, *, last_use: bool = True
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield matching pieces of two tensors of one shape, and release each after its use."""
        if source.nbytes > _PIECE_BYTES and self._maps and self._edited is None:
            rows = max(1, len(source) * _PIECE_BYTES // source.nbytes)
            pairs = list(zip(source.split(rows), other.split(rows), strict=True))
        else:
            pairs = [(source, other)]
        for pair in pairs:
            yield pair
            if last_use or self._edited is None:
                self._release(pair[0])

    def _find(self, tensor: torch.Tensor) -> tuple[int, mmap.mmap] | None:
        address = tensor.data_ptr()
        for base, mapping in self._maps:
            if 0 <= address - base < len(mapping):
                return address - base, mapping
        return None

    def _release(self, tensor: torch.Tensor) -> None:
        if self._edited is None:
            # Release whole files, since the kernel maps the neighbours of a page with it.
            self._unreleased += tensor.nbytes
            if self._unreleased > _PIECE_BYTES // 2:
                self._unreleased = 0
                for _, mapping in self._maps:
                    mapping.madvise(mmap.MADV_DONTNEED)
        elif self._edited[tensor.data_ptr()] < 2 and (found := self._find(tensor)):
            start, mapping = found
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            first_page = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
            size = (start + tensor.nbytes - first_page) // mmap.PAGESIZE * mmap.PAGESIZE
            if size > 0 and last + 1 == tensor.numel():  # A strided view spans other tensors.
                mapping.madvise(mmap.MADV_DONTNEED, first_page, size)
