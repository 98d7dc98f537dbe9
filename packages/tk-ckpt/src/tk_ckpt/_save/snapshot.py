"""The snapshot: this rank's safetensors file, laid out in one reused buffer and then written."""

import contextlib
import ctypes
import itertools
import logging
import mmap
import sys
from typing import Any

import torch

from tk_ckpt._base.threads import cores, run_all
from tk_ckpt._format import safetensors, shards
from tk_ckpt._format.manifest import checksum
from tk_ckpt._format.tensor_info import BLOCK
from tk_ckpt._save.sharing import Part
from tk_ckpt._storage import Draft, Store

logger = logging.getLogger("tk.ckpt")

# The dtypes that every supported safetensors reads. Others are stored as their bytes.
_PORTABLE = {
    dtype
    for dtype, code in safetensors.CODES.items()
    if code not in ("C64", "F4", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0")
}
_MADV_WIPEONFORK = 18  # Linux 4.14 and later; Python has no name for it.
_COPY = 32 << 20
_SMALL_COPY = 256 << 10


class _Buffer:
    """Page-aligned memory that forked children do not share.

    If they did, each fork would copy its page tables, the next snapshot would copy every page on
    write, and a direct write that overlaps a fork could be corrupted.
    """

    def __init__(self, size: int) -> None:
        self.map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.map))
        self.private = self.tried_pinning = False
        self._pinned_by: torch.device | None = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self.map.madvise(mmap.MADV_HUGEPAGE)
            with contextlib.suppress(OSError):
                self.map.madvise(_MADV_WIPEONFORK)
                self.private = True

    def pin(self, device: torch.device) -> None:
        """Allow asynchronous copies into it. torch's pinned allocator would round its size up."""
        self.tried_pinning = True
        with torch.cuda.device(device):
            portable = 1
            status = torch.cuda.cudart().cudaHostRegister(self.address, len(self.map), portable)
            if int(status) == 0:
                self._pinned_by = device
            else:
                logger.warning("CUDA cannot pin the snapshot (%s), so saves are slower.", status)
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=device)  # Or the next kernel would report this error.

    def unpin(self) -> None:
        device, self._pinned_by = self._pinned_by, None
        if device is not None:
            with torch.cuda.device(device):
                torch.cuda.cudart().cudaHostUnregister(self.address)


class Snapshot:
    def __init__(self) -> None:
        self._buffer: _Buffer | None = None
        self._copied: dict[torch.device, Any] = {}  # Events that pass when the copies are done.
        # For each part in the file: its claim, key, start, shape, item size and `gridded`.
        self._layout: list[tuple[str, str, Any, Any, int, bool]] = []
        self._offsets = [0]  # Where each part begins, and where the last one ends.

    def take(self, parts: dict[str, Part]) -> None:
        """Copy the parts. A GPU's copies are only queued, ahead of the next training step."""
        self._wait_for_gpus()  # After a save that failed, copies may still be on their way.
        claims = sorted(parts, key=lambda claim: _position(parts[claim]))
        ordered = [parts[claim] for claim in claims]
        self._layout = [
            (claim, part.key, *part.box, part.data.itemsize, part.gridded)
            for claim, part in zip(claims, ordered, strict=True)
        ]
        header = safetensors.header(map(_as_stored, ordered))
        sizes = (part.data.nbytes for part in ordered)
        self._offsets = list(itertools.accumulate(sizes, initial=len(header)))
        size = self._offsets[-1]
        if self._buffer is None or len(self._buffer.map) < size:
            self.release()
            self._buffer = _Buffer((size + size // 64 + BLOCK) // BLOCK * BLOCK)
        self._buffer.map[: len(header)] = header
        self._copy(self._buffer, [part.data for part in ordered])

    def _copy(self, buffer: _Buffer, tensors: list[torch.Tensor]) -> None:
        gpus = {data.device for data in tensors if data.is_cuda}
        if gpus and not buffer.tried_pinning:
            buffer.pin(next(iter(gpus)))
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
                elif size < _SMALL_COPY:
                    ctypes.memmove(buffer.address + offset, data.data_ptr(), size)
                else:
                    to, source = buffer.address + offset, data.data_ptr()
                    for at in range(0, size, _COPY):
                        moves.append((to + at, source + at, min(_COPY, size - at)))
        finally:
            for gpu, stream in streams.items():
                event = torch.cuda.Event(blocking=True)  # The writer sleeps on it, and never spins.
                event.record(stream)
                self._copied[gpu] = event
        # torch's own copy would use one thread, as torchrun sets OMP_NUM_THREADS=1.
        run_all(lambda move: ctypes.memmove(*move), moves, cores())

    def write(self, store: Store, draft: Draft, rank: int) -> dict[str, Any]:
        """Write the file durably. Return its name and description, and its pieces by claim."""
        assert self._buffer is not None
        self._wait_for_gpus()
        layout, offsets = self._layout, self._offsets
        image = memoryview(self._buffer.map)[: offsets[-1]]
        checksums: list[tuple[str, ...]] = [()] * len(layout)

        def hash_all() -> None:
            for index, (begin, end) in enumerate(itertools.pairwise(offsets)):
                blocks = (image[at : min(at + BLOCK, end)] for at in range(begin, end, BLOCK))
                checksums[index] = tuple(map(checksum, blocks))

        name = store.write(draft, rank, image, hash_all, direct=self._buffer.private)
        pieces, gridded = {}, []
        for index, (claim, key, start, shape, itemsize, is_gridded) in enumerate(layout):
            if is_gridded:
                gridded.append((itemsize, offsets[index], checksums[index]))
            else:
                pieces[claim] = {
                    "file": name,
                    "key": key,
                    "offset": offsets[index],
                    "start": start,
                    "shape": shape,
                    "checksums": checksums[index],
                }
        file = {
            "size": len(image),
            "header_size": offsets[0],
            "header_checksum": checksum(image[: offsets[0]]),
            **shards.file_fields(gridded),
        }
        return {"file": [name, file], "pieces": pieces}

    @property
    def waits_for_gpu(self) -> bool:
        return bool(self._copied)

    def release(self) -> None:
        self._wait_for_gpus()
        if self._buffer is not None:
            self._buffer.unpin()
            self._buffer = None

    def _wait_for_gpus(self) -> None:
        for gpu, event in list(self._copied.items()):
            with torch.cuda.device(gpu):  # A new thread would otherwise open a context on GPU 0.
                event.synchronize()
        self._copied.clear()


def _position(part: Part) -> tuple[int, bool, str]:
    """Widest dtypes first: that aligns each tensor without padding, which safetensors forbids.

    Gridded shards of one width follow each other by name, so that a reader can find them.
    """
    return -part.data.itemsize, part.gridded, part.name if part.gridded else ""


def _as_stored(part: Part) -> tuple[str, torch.dtype, tuple[int, ...]]:
    dtype, shape = part.data.dtype, part.box.shape
    if dtype in _PORTABLE:
        return part.key, dtype, shape
    return part.key, torch.uint8, (*shape, dtype.itemsize)
