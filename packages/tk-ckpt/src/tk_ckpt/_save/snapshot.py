"""The snapshot: this rank's safetensors file, laid out in one reused buffer and then written."""

import contextlib
import ctypes
import itertools
import mmap
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tk_ckpt._base.tensors import Box
from tk_ckpt._base.threads import cores, run_all
from tk_ckpt._base.waiting import gpu_fence
from tk_ckpt._common import pinning
from tk_ckpt._format import safetensors, shards
from tk_ckpt._format.manifest import checksum
from tk_ckpt._format.tensor_info import BLOCK
from tk_ckpt._save.guard import worst_value
from tk_ckpt._save.sharing import Part
from tk_ckpt._storage import Draft, Store

# The dtypes that every supported safetensors reads. Others are stored as their bytes.
_NEWER = ("C64", "F4", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0")
_PORTABLE = {dtype for dtype, code in safetensors.CODES.items() if code not in _NEWER}
_MADV_WIPEONFORK = 18  # Linux 4.14 and later; Python has no name for it.
_COPY = 32 << 20
_SMALL = 256 << 10  # Bytes. Below this, a call costs more than the data does.


class _Placed(NamedTuple):
    """A part in the file."""

    claim: str
    name: str
    key: str
    box: Box
    dtype: torch.dtype
    gridded: bool


class _Buffer:
    """Page-aligned memory that forked children do not share.

    If they did, each fork would copy its page tables, the next snapshot would copy every page on
    write, and a direct write that overlaps a fork could be corrupted.
    """

    def __init__(self, size: int) -> None:
        self.map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = pinning.address_of(self.map)
        self.private = self.tried_pinning = False
        self.pinned_by: torch.device | None = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self.map.madvise(mmap.MADV_HUGEPAGE)
            with contextlib.suppress(OSError):
                self.map.madvise(_MADV_WIPEONFORK)
                self.private = True


class Snapshot:
    def __init__(self) -> None:
        self._buffer: _Buffer | None = None
        self._fence: Callable[[], None] | None = None  # Waits for the copies from GPUs.
        self._layout: list[_Placed] = []
        self._offsets = [0]  # Where each part begins, and where the last one ends.

    def take(self, parts: dict[str, Part]) -> None:
        """Copy the parts. A GPU's copies are only queued, ahead of the next training step."""
        self._wait_for_gpus()  # After a save that failed, copies may still be on their way.
        ordered = sorted(parts.items(), key=lambda item: _position(item[1]))
        self._layout = [
            _Placed(claim, part.name, part.key, part.box, part.data.dtype, part.gridded)
            for claim, part in ordered
        ]
        header = safetensors.header(map(_as_stored, self._layout))
        tensors = [part.data for _, part in ordered]
        self._offsets = list(itertools.accumulate((t.nbytes for t in tensors), initial=len(header)))
        size = self._offsets[-1]
        if self._buffer is None or len(self._buffer.map) < size:
            self.release()
            self._buffer = _Buffer((size + size // 64 + BLOCK) // BLOCK * BLOCK)
        self._buffer.map[: len(header)] = header
        self._copy(self._buffer, tensors)

    def _copy(self, buffer: _Buffer, tensors: list[torch.Tensor]) -> None:
        gpus = {data.device for data in tensors if data.is_cuda}
        if gpus and not buffer.tried_pinning:
            buffer.tried_pinning, gpu = True, next(iter(gpus))
            buffer.pinned_by = gpu if pinning.pin(buffer.map, gpu, "the snapshot") else None
        image = torch.frombuffer(buffer.map, dtype=torch.uint8)
        streams = {gpu: torch.cuda.current_stream(gpu) for gpu in gpus}
        moves = []
        try:
            for offset, data in zip(self._offsets, tensors, strict=False):
                size = data.nbytes
                if not data.is_cpu or not data.is_contiguous():
                    target = image[offset : offset + size].view(data.dtype).view(data.shape)
                    target.copy_(data, non_blocking=data.is_cuda)
                    if data.is_cuda:  # If it is freed, another stream must not reuse it too soon.
                        data.record_stream(streams[data.device])
                elif size < _SMALL:
                    ctypes.memmove(buffer.address + offset, data.data_ptr(), size)
                else:
                    to, source = buffer.address + offset, data.data_ptr()
                    for at in range(0, size, _COPY):
                        moves.append((to + at, source + at, min(_COPY, size - at)))
        finally:
            self._fence = gpu_fence(gpus)
        # torch's own copy would use one thread, as torchrun sets OMP_NUM_THREADS=1.
        run_all(lambda move: ctypes.memmove(*move), moves, cores())

    def write(self, store: Store, draft: Draft, rank: int) -> tuple[dict[str, Any], dict[str, int]]:
        """Write the file durably. Return its description, and each tensor's `worst_value`."""
        assert self._buffer is not None
        self._wait_for_gpus()
        layout, offsets = self._layout, self._offsets
        image = memoryview(self._buffer.map)[: offsets[-1]]
        checksums: dict[str, list[str]] = {}
        worst: dict[str, int] = {}

        def hash_and_scan() -> None:
            placed = zip(layout, offsets, offsets[1:], strict=False)
            runs = itertools.groupby(placed, lambda p: p[0].dtype if p[2] - p[1] < _SMALL else None)
            for dtype, group in runs:
                run = list(group)
                # One scan clears a whole run of small parts.
                suspect = dtype is None or worst_value(image[run[0][1] : run[-1][2]], dtype)
                for part, begin, end in run:
                    sums = checksums[part.claim] = []
                    for at in range(begin, end, BLOCK):
                        sums.append(checksum(block := image[at : min(at + BLOCK, end)]))
                        if suspect and (found := worst_value(block, part.dtype)):  # In the cache.
                            worst[part.name] = max(found, worst.get(part.name, found))

        name = store.write(draft, rank, image, hash_and_scan, direct=self._buffer.private)
        pieces, gridded = {}, []
        for part, offset, sums in zip(layout, offsets, checksums.values(), strict=False):
            if part.gridded:
                gridded.append((part.dtype.itemsize, offset, sums))
            else:
                place = {"file": name, "key": part.key, "offset": offset}
                pieces[part.claim] = place | part.box._asdict() | {"checksums": sums}
        file = {
            "size": len(image),
            "header_size": offsets[0],
            "header_checksum": checksum(image[: offsets[0]]),
            **shards.file_fields(gridded),
        }
        return {"file": [name, file], "pieces": pieces}, worst

    @property
    def waits_for_gpu(self) -> bool:
        return self._fence is not None

    def release(self) -> None:
        self._wait_for_gpus()
        buffer, self._buffer = self._buffer, None
        if buffer is not None and buffer.pinned_by is not None:
            pinning.unpin(buffer.map, buffer.pinned_by)

    def _wait_for_gpus(self) -> None:
        if (fence := self._fence) is not None:
            fence()
        self._fence = None


def _position(part: Part) -> tuple[int, bool, str]:
    """Widest dtypes first: that aligns each tensor without padding, which safetensors forbids.

    Gridded shards of one width follow each other by name, so that a reader can find them.
    """
    return -part.data.itemsize, part.gridded, part.name if part.gridded else ""


def _as_stored(part: _Placed) -> tuple[str, torch.dtype, tuple[int, ...]]:
    if part.dtype in _PORTABLE:
        return part.key, part.dtype, part.box.shape
    return part.key, torch.uint8, (*part.box.shape, part.dtype.itemsize)
