"""The snapshot: this rank's safetensors file, laid out in one reused buffer and then written."""

import contextlib
import ctypes
import json
import logging
import mmap
import sys
from typing import Any

import torch

from tk_ckpt._base.threads import cores, run_all
from tk_ckpt._format import shards
from tk_ckpt._format.manifest import checksum
from tk_ckpt._format.tensor_info import BLOCK
from tk_ckpt._save.sharing import Part
from tk_ckpt._storage import Draft, Store

logger = logging.getLogger("tk.ckpt")

# The dtypes that every supported safetensors reads. Others are stored as their bytes.
_CODES = {
    **{torch.bool: "BOOL", torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
    **{torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64"},
    **{torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64"},
    **{torch.uint8: "U8", torch.uint16: "U16", torch.uint32: "U32", torch.uint64: "U64"},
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
        self._header_size = self._size = 0
        self._pieces: dict[str, dict[str, Any]] = {}
        self._shards: list[tuple[int, int, list[str]]] = []  # See `shards.file_fields`.
        self._spans: list[tuple[int, int, list[str]]] = []

    def take(self, parts: dict[str, Part]) -> None:
        """Copy the parts. A GPU's copies are only queued, ahead of the next training step."""
        self._wait_for_gpus()  # After a save that failed, copies may still be on their way.
        ordered = sorted(parts.items(), key=lambda item: _position(item[1]))
        header = _header([part for _, part in ordered])
        self._header_size = offset = len(header)
        self._size = offset + sum(part.data.nbytes for part in parts.values())
        if self._buffer is None or len(self._buffer.map) < self._size:
            self.release()
            self._buffer = _Buffer((self._size + self._size // 64 + BLOCK) // BLOCK * BLOCK)
        self._buffer.map[:offset] = header
        self._pieces, self._shards, self._spans, copies = {}, [], [], []
        for claim, part in ordered:
            nbytes = part.data.nbytes
            checksums = [""] * -(-nbytes // BLOCK)
            if part.gridded:
                self._shards.append((part.data.itemsize, offset, checksums))
            else:
                self._pieces[claim] = {
                    "file": None,
                    "key": part.key,
                    "offset": offset,
                    "start": part.box.start,
                    "shape": part.box.shape,
                    "checksums": checksums,
                }
            self._spans.append((offset, offset + nbytes, checksums))
            copies.append((offset, part.data))
            offset += nbytes
        self._copy(self._buffer, copies)

    def _copy(self, buffer: _Buffer, copies: list[tuple[int, torch.Tensor]]) -> None:
        gpus = {data.device for _, data in copies if data.is_cuda}
        if gpus and not buffer.tried_pinning:
            buffer.pin(next(iter(gpus)))
        image = torch.frombuffer(buffer.map, dtype=torch.uint8)
        streams = {gpu: torch.cuda.current_stream(gpu) for gpu in gpus}
        moves = []
        try:
            for offset, data in copies:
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
        image = memoryview(self._buffer.map)[: self._size]

        def hash_all() -> None:
            for begin, end, checksums in self._spans:
                for index, at in enumerate(range(begin, end, BLOCK)):
                    checksums[index] = checksum(image[at : min(at + BLOCK, end)])

        name = store.write(draft, rank, image, hash_all, direct=self._buffer.private)
        file = {
            "size": self._size,
            "header_size": self._header_size,
            "header_checksum": checksum(image[: self._header_size]),
            **shards.file_fields(self._shards),
        }
        pieces, self._pieces = self._pieces, {}
        for piece in pieces.values():
            piece["file"] = name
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


def _header(parts: list[Part]) -> bytes:
    fields, end = {}, 0
    for part in parts:
        data, shape = part.data, part.box.shape
        fields[part.key] = {
            "dtype": _CODES.get(data.dtype, "U8"),
            "shape": shape if data.dtype in _CODES else (*shape, data.itemsize),
            "data_offsets": (end, end + data.nbytes),
        }
        end += data.nbytes
    text = json.dumps(fields, separators=(",", ":"), check_circular=False).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text
