"""Files as mapped tensors, whose pages are given back once they have been copied.

Mapped tensors cost nothing until they are read, so a whole load can be checked before it
starts, and load hooks get real tensors. But pages that were read stay in the process's memory,
and would add up to a second model.
"""

import mmap
import sys
from collections.abc import Iterator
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


def tensor_at(data: Any, start: int, size: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """Return `size` bytes of a buffer as a flat tensor."""
    if not 0 <= start <= start + size <= len(data):
        raise ValueError("it ends within a tensor")
    if size == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype, count=size // dtype.itemsize, offset=start)


class MappedFiles:
    """The files that one load has mapped. They are unmapped when no tensor refers to them."""

    def __init__(self) -> None:
        self.maps: list[tuple[int, mmap.mmap]] = []  # Each with its address.
        self._unreleased = 0
        self.may_be_edited = False  # By a load hook. Releasing a page would discard the edit.

    def map(self, descriptor: int) -> mmap.mmap:
        # Private, so that a hook that edits a tensor in place does not edit the file.
        mapping = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE | _NO_RESERVE)
        self.maps.append((tensor_at(mapping, 0, 1).data_ptr(), mapping))
        return mapping

    def holds(self, value: Any) -> bool:
        address = value.data_ptr() if is_plain(value) else 0
        return any(0 <= address - base < len(mapping) for base, mapping in self.maps)

    def pieces(self, source: torch.Tensor, other: torch.Tensor) -> Iterator[tuple[Any, Any]]:
        """Yield matching pieces of two tensors of one shape, and release each after its use."""
        pairs = [(source, other)]
        nbytes = source.nbytes if self.maps and is_plain(source) and is_plain(other) else 0
        if nbytes > _PIECE_BYTES:
            rows = max(1, len(source) * _PIECE_BYTES // nbytes)
            pairs = list(zip(source.split(rows), other.split(rows), strict=True))
        for pair in pairs:
            yield pair
            self._unreleased += nbytes // len(pairs)
            if self._unreleased > _PIECE_BYTES // 2 and not self.may_be_edited:
                self._unreleased = 0
                for _, mapping in self.maps:  # Whole files: a page is mapped with its neighbours.
                    mapping.madvise(mmap.MADV_DONTNEED)
