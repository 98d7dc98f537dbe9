"""What a storage back end provides: whole operations, since an object store has no rename.

A back end retries transient errors itself, and raises OSError when they last. It raises
DamagedError only for a file that is surely missing or has the wrong size.
"""

import contextlib
import os
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

from tk_ckpt._base.url import Address
from tk_ckpt._format.manifest import DamagedError, Manifest

Location = str | os.PathLike[str]


class Draft(NamedTuple):
    """A checkpoint that is being written. Rank 0 sends it to the other ranks as JSON."""

    step: int
    token: str  # Where its files go. No other save has used it.
    generation: int  # Keeps its files' names apart from those of an earlier save of the step.

    def file_name(self, rank: int) -> str:
        return f"rank-{rank:05d}-{self.generation}.safetensors"


class File(Protocol):
    """An open data file. Several threads may read it at once."""

    stamp: Hashable  # Differs once something has written to the file.

    def read_into(self, offset: int, out: memoryview) -> None:
        """Fill `out` with the bytes from `offset` on."""

    def read_again(self, offset: int, out: memoryview, is_right: Callable[[], bool]) -> bool:
        """Mend bytes that may have changed on their way here. False if they are stored so."""
        return False

    def stream(self, end: int) -> contextlib.AbstractContextManager["File"]:
        """Return the file for one thread that will read up to `end`, in rising order."""
        return contextlib.nullcontext(self)

    def fileno(self) -> int | None:
        """Return a descriptor for `mmap`, or None if the file is not local."""
        return None

    def close(self) -> None:
        return


class Folder(Protocol):
    """One checkpoint, to be read. Making one reads nothing."""

    path: Address
    listed_step: int | None  # The step that its store lists it as; None if named directly.
    connections: int = 0  # How many requests to make at a time; 0 if it is on a file system.

    def real_path(self) -> Address:
        """Return where other programs find its files."""
        return self.path

    def exists(self) -> bool: ...

    def has_data(self) -> bool:
        """Tell whether it has a data file, which a folder that only has such a name does not."""

    def read_manifest(self, limit: int | None = None) -> bytes:
        """Return the manifest's bytes, or at most the first `limit` of them."""

    def open(self, name: str, size: int) -> File:
        """Open a data file that should have `size` bytes."""

    def manifest(self, *, lazy: bool = False) -> Manifest:
        manifest = Manifest(self.path, self.read_manifest(), lazy=lazy)
        if self.listed_step not in (None, manifest.step):
            raise DamagedError(self.path, f"it holds step {manifest.step}, so it has been renamed")
        return manifest

    def is_replaced(self, raw: bytes) -> bool:
        """Tell whether a writer has deleted it or saved it again since its manifest was `raw`."""
        try:
            return self.read_manifest() != raw
        except DamagedError:
            return True


class Store(Protocol):
    """The checkpoints of one run.

    Anyone may list and read. Any rank may `write` its file. All else is for the holder of the
    lock, and leaves only whole checkpoints behind if the process is killed at any instant.
    """

    path: Address
    newer_job_wins: bool = False  # Whether `lock` displaces a live job, rather than yield to it.

    def check(self, timeout: float, *, quiet: bool) -> None:
        """Raise now if a save is sure to fail. Outages are then waited out for `timeout`.

        If there are checkpoints, the script may only want to read them, so `lock` raises instead.
        All ranks call it, and all but the first are `quiet`.
        """

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, sound or not, in rising order."""

    def folder(self, step: int) -> Folder: ...

    def checkpoints(self) -> list[Folder]:
        """Return the checkpoints, oldest first; or this place itself, if it is one checkpoint."""

    def lock(self, *, wait: bool) -> bool:
        """Become the only writer, or make sure of still being it; else raise LockedError.

        Returns whether the lock is newly taken, so that another writer may have been here.
        """

    def unlock(self) -> None: ...

    def begin(self, step: int) -> Draft: ...

    def write(
        self, draft: Draft, rank: int, data: memoryview, meanwhile: Callable[[], None], direct: bool
    ) -> str:
        """Store a rank's data file durably, and return its name.

        `meanwhile` is work to overlap with the write. `direct` says that `data` is page-aligned
        and not shared with forked children, as direct I/O requires.
        """

    def commit(
        self, draft: Draft, manifest: bytes, files: Sequence[str], supersede: Sequence[int]
    ) -> Address | None:
        """Supersede those steps, and atomically make the draft the checkpoint of its step.

        Returns where the superseded checkpoints went, if there are any.
        """

    def discard_drafts(self) -> None:
        """Remove what failed or killed saves have left behind."""

    def supersede(self, steps: Sequence[int]) -> Address:
        """Take checkpoints out of the list without deleting them, and return where they went."""

    def delete(self, steps: Sequence[int]) -> None: ...

    def read_fingerprints(self) -> bytes | None:
        """Try once to read what the last job recorded for the check of a restart."""

    def write_fingerprints(self, data: bytes) -> None:
        """Try once to replace that record, atomically but not durably. A save may be under way."""
