"""Reading a checkpoint's tensors, whole or in part. Every byte is checked against its checksum."""

import contextlib
import copy
import functools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch

from tk_ckpt._base.tensors import Box, memory, with_order
from tk_ckpt._base.threads import cores, run_all
from tk_ckpt._base.tree import Place, leaves, map_leaves
from tk_ckpt._common.waiting import Wait
from tk_ckpt._format.manifest import DamagedError, Manifest, checksum
from tk_ckpt._format.shards import pieces_in, pieces_near
from tk_ckpt._format.tensor_info import BLOCK, Piece, Stored
from tk_ckpt._storage import File, Folder, Location, find_checkpoints

Result = TypeVar("Result")

_JOB = 8 * BLOCK  # The bytes that a thread reads at a time.
_KEPT_OPEN = 128  # Further files are opened for each read, to spare descriptors.
_PATIENCE = 3600.0  # Seconds to go on starting again, as the job deletes what is being read.
# One request to a bucket covers this many bytes, and reads through gaps up to the last figure.
_SMALLEST_REQUEST, _LARGEST_REQUEST, _LARGEST_GAP = 8 << 20, 64 << 20, 2 << 20


class _Job(NamedTuple):
    """Work that reads one range of a file, in rising order."""

    file: str
    begin: int
    end: int
    work: Callable[[File], None]


class Reader:
    """An open checkpoint. `request` hands out empty tensors, and `read` fills them in parallel.

    It opens and checks all files at once, unless it is `lazy`: then each when it is first read.
    """

    def __init__(self, folder: Folder, manifest: Manifest, *, lazy: bool = False) -> None:
        self.folder, self.manifest = folder, manifest
        self.requested: set[tuple[str, int]] = set()  # Records, each as a name and an index.
        self.files: dict[str, File] = {}  # These stay readable when a writer deletes them.
        self.failed_to_open = False
        self._jobs: list[_Job] = []
        try:
            self._keep_open(() if lazy else manifest.files)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        while self.files:
            self.files.popitem()[1].close()

    def share(self) -> Self:
        """Return a reader of the same open files with a queue of its own, for another thread."""
        other = copy.copy(self)
        other._jobs = []
        return other

    def note_request(self, stored: Stored) -> None:
        varies = self.manifest.tensor_varies(stored.name)
        self.requested.add((stored.name, stored.rank if varies else 0))

    def request(
        self, stored: Stored, box: Box | None = None, into: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return a CPU tensor that will hold `box` of `stored` after the next `read`."""
        box = box or Box.whole(stored.shape)
        tensor = torch.empty(box.shape, dtype=stored.dtype, device="cpu") if into is None else into
        self.note_request(stored)
        for piece in pieces_near(stored.record, box):
            if piece.box == box and piece.nbytes <= _JOB:  # The commonest case, and any scalar.
                self._queue(self._read_rows, piece, 0, piece.nbytes, tensor, 0)
                continue
            part = box.overlap(piece.box)
            if part is None or 0 in part.shape:
                continue
            begin, end = _span(part, piece.box, tensor.itemsize)
            if part.shape[1:] != box.shape[1:] or part.shape[1:] != piece.box.shape[1:]:
                self._queue(self._read_part, piece, begin, end, part, tensor, box)
                continue
            shift = _span(part, box, tensor.itemsize)[0] - begin
            for cut in range(begin - begin % _JOB, end, _JOB):
                first, last = max(cut, begin), min(cut + _JOB, end)
                self._queue(self._read_rows, piece, first, last, tensor, shift)
        return tensor

    def read(self) -> None:
        jobs, self._jobs = self._jobs, []
        self._keep_open(dict.fromkeys(job.file for job in jobs))
        total = sum(job.end - job.begin for job in jobs)
        if connections := self.folder.connections:
            # Small enough requests to keep all connections busy.
            size = min(max(total // (2 * connections), _SMALLEST_REQUEST), _LARGEST_REQUEST)
            run_all(self._run, _join(jobs, size), connections, abandon=True)
        else:  # On small reads, threads would only pass the interpreter lock back and forth.
            run_all(self._run, _join(jobs, BLOCK), cores() if total > len(jobs) * 65536 else 1)

    def fetch(self, stored: Stored, box: Box | None = None) -> torch.Tensor:
        """Read one tensor, or a box of it, now."""
        tensor = self.request(stored, box)
        self.read()
        return tensor

    def load(self, value: Any) -> Any:
        """Return `value` with all that is `Stored` in it read, whole and on the CPU."""
        stored = {(v.rank, v.name): v for _, v in leaves(value) if isinstance(v, Stored)}
        tensors = {key: self.request(leaf) for key, leaf in stored.items()}
        self.read()
        for key, leaf in stored.items():
            tensors[key] = with_order(tensors[key], leaf.record.order)

        def fill(_: Place, leaf: Any) -> Any:
            if not isinstance(leaf, Stored):
                return leaf
            tensor = tensors[leaf.rank, leaf.name]
            return leaf.convert(tensor.contiguous()) if leaf.convert else tensor

        return map_leaves(fill, value)

    def unread(self) -> list[tuple[str, int]]:
        """Return the records that nothing was requested of, each as a name and an index."""
        return [
            (name, index)
            for name, records in self.manifest.tensors.items()
            for index, record in enumerate(records)
            if record and (name, index) not in self.requested
        ]

    def verify(
        self,
        records: Iterable[tuple[str, int]],
        files: Collection[str],
        *,
        only_there: bool = False,
    ) -> None:
        """Check the headers of these files, and these records or what the files have of them."""
        for name in files:
            size = self.manifest.files[name]["header_size"]
            self._jobs.append(_Job(name, 0, size, functools.partial(self._verify_header, name)))
        pieces: set[Piece] = set()
        names = set(files)
        for name, index in records:
            record = self.manifest.record(name, index)
            pieces.update(pieces_in(record, names) if only_there else record.pieces)
        for piece in sorted(pieces):
            for begin in range(0, piece.nbytes, _JOB):
                self._queue(self._verify_blocks, piece, begin, min(begin + _JOB, piece.nbytes))
        self.read()

    def verify_rest(self) -> None:
        """Check the checksums of all that has not been read, and that every entry decodes."""
        manifest = self.manifest
        for entry in manifest.entries:
            for rank in range(manifest.world_size if manifest.varies(entry) else 1):
                manifest.value(entry, rank)
        self.verify(self.unread(), manifest.files)

    def _keep_open(self, names: Iterable[str]) -> None:
        """Open and check these files, and keep as many open as there is room for."""
        for name in [name for name in names if name not in self.files]:
            self.files[name] = self._open(name)
            if len(self.files) > _KEPT_OPEN and not self.folder.connections:
                self.files.pop(name).close()

    def _open(self, name: str) -> File:
        try:
            return self.folder.open(name, self.manifest.files[name]["size"])
        except DamagedError:
            self.failed_to_open = True
            raise

    @contextlib.contextmanager
    def file(self, name: str) -> Iterator[File]:
        if name in self.files:
            yield self.files[name]
        else:
            with contextlib.closing(self._open(name)) as file:
                yield file

    def _read_checked(
        self, name: str, file: File, offset: int, out: memoryview, expected: str
    ) -> None:
        file.read_into(offset, out)
        if checksum(out) != expected and not file.read_again(
            offset, out, lambda: checksum(out) == expected
        ):
            reason = f"bytes {offset} to {offset + len(out)} of {name} do not match their checksum"
            raise DamagedError(self.manifest.folder, reason)

    def _queue(
        self, work: Callable[..., None], piece: Piece, begin: int, end: int, *arguments: Any
    ) -> None:
        """Queue work on bytes `begin` to `end` of a piece, which will read whole blocks."""
        first, last = begin - begin % BLOCK, min(end + -end % BLOCK, piece.nbytes)
        bound = functools.partial(work, piece, begin, end, *arguments)
        self._jobs.append(_Job(piece.file, piece.offset + first, piece.offset + last, bound))

    def _run(self, jobs: list[_Job]) -> None:
        with self.file(jobs[0].file) as file, file.stream(jobs[-1].end) as stream:
            for job in jobs:
                job.work(stream)

    def _read_range(self, piece: Piece, begin: int, out: memoryview, file: File) -> None:
        """Fill `out` from byte `begin` of a piece, hashing each block while it is in the cache."""
        end = begin + len(out)
        for first in range(begin - begin % BLOCK, end, BLOCK):
            last, expected = min(first + BLOCK, piece.nbytes), piece.checksums[first // BLOCK]
            inside = begin <= first and last <= end
            block = out[first - begin : last - begin] if inside else _scratch(last - first)
            self._read_checked(piece.file, file, piece.offset + first, block, expected)
            if not inside:
                low, high = max(first, begin), min(last, end)
                out[low - begin : high - begin] = block[low - first : high - first]

    def _read_rows(
        self, piece: Piece, begin: int, end: int, to: torch.Tensor, shift: int, file: File
    ) -> None:
        self._read_range(piece, begin, memory(to)[begin + shift : end + shift], file)

    def _read_part(
        self, piece: Piece, begin: int, end: int, part: Box, to: torch.Tensor, box: Box, file: File
    ) -> None:
        """Copy a part that is not one run of bytes on both sides, such as some columns."""
        data = _scratch(end - begin)
        self._read_range(piece, begin, data, file)
        rows = Box(part.start[:1] + piece.box.start[1:], part.shape[:1] + piece.box.shape[1:])
        element = np.dtype((np.void, to.itemsize))
        source = np.frombuffer(data, element).reshape(rows.shape)
        target = np.frombuffer(memory(to), element).reshape(box.shape)
        target[part.within(box)] = source[part.within(rows)]

    def _verify_blocks(self, piece: Piece, begin: int, end: int, file: File) -> None:
        scratch = _scratch(min(BLOCK, piece.nbytes))
        for first in range(begin, end, BLOCK):
            self._read_range(piece, first, scratch[: end - first], file)

    def _verify_header(self, name: str, file: File) -> None:
        facts = self.manifest.files[name]
        self._read_checked(name, file, 0, _scratch(facts["header_size"]), facts["header_checksum"])


def _join(jobs: list[_Job], limit: int) -> list[list[_Job]]:
    """Group neighbouring jobs into runs of about `limit` bytes: in a bucket, one request each."""
    groups: list[list[_Job]] = []
    for job in sorted(jobs, key=lambda job: job[:3]):
        group = groups[-1] if groups and groups[-1][0].file == job.file else None
        near = group is not None and 0 <= job.begin - group[-1].end <= _LARGEST_GAP
        if group and near and job.begin - group[0].begin < limit:
            group.append(job)
        else:
            groups.append([job])
    return groups


def _scratch(nbytes: int) -> memoryview:
    return np.empty(nbytes, np.uint8).data


def _span(part: Box, outer: Box, itemsize: int) -> tuple[int, int]:
    """Return where the rows of `part` begin and end among the bytes of `outer`."""
    row = math.prod(outer.shape[1:]) * itemsize
    begin = (part.start[0] - outer.start[0]) * row
    return begin, begin + part.shape[0] * row


def with_newest(
    place: Location | Folder, use: Callable[[Reader], Result], *, lazy: bool = False
) -> Result:
    """Call `use` on a checkpoint, or on the newest in a folder.

    If a running job deletes or replaces that checkpoint meanwhile, it starts again. With `lazy`,
    only those tensors' records are parsed and checked that `use` touches.
    """
    waiting = Wait(lambda: f"a checkpoint in {folder.path.parent} that lasts until it is read")
    while True:
        folder = find_checkpoints(place)[-1] if isinstance(place, str | os.PathLike) else place
        raw = None
        try:
            manifest = folder.manifest(lazy=lazy)
            raw = manifest.raw
            with Reader(folder, manifest) as reader:
                return use(reader)
        except DamagedError:
            if folder.exists() and (raw is None or not folder.is_replaced(raw)):
                raise
            if folder is place and not folder.exists():
                raise deleted_error(folder) from None
        if waiting.seconds > _PATIENCE:
            raise TimeoutError(
                f"The job deletes each checkpoint in {folder.path.parent} before it has been read. "
                "Raise the job's `keep`, or name a checkpoint that `keep_every` or `best` keeps."
            )
        waiting.tick()


def deleted_error(folder: Folder) -> FileNotFoundError:
    return FileNotFoundError(
        f"{folder.path} has been deleted or moved since it was listed. A running job keeps only "
        "its newest and best checkpoints; list them again."
    )
