"""A folder of checkpoints, changed by atomic renames. See docs/formats.md."""

import contextlib
import errno
import functools
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from tk_ckpt._common.files import is_folder, make_folder, rename, retry, status, sync_folder
from tk_ckpt._common.lock import Lock, LockedError
from tk_ckpt._format.manifest import DATA_FILE, MANIFEST
from tk_ckpt._storage.names import FINGERPRINTS, MAX_FINGERPRINT_BYTES, folder_name, step_of
from tk_ckpt._storage.posix.downloaded import adopt, downloaded_folders
from tk_ckpt._storage.posix.files import list_folder, write_file
from tk_ckpt._storage.posix.folder import PosixFolder
from tk_ckpt._storage.protocol import Draft, Folder, Store

_TEMPORARY = re.compile(r"\.(writing|deleting)-[0-9a-f]{16}")


def _temporary_name(purpose: str) -> str:
    # A new name each time: no NFS client has cached it, and no rank of a killed job writes to it.
    return f".{purpose}-{secrets.token_hex(8)}"


class PosixStore(Store):
    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = Lock(path, ".lock", 0)
        self._probed = False

    def check(self, timeout: float, *, quiet: bool) -> None:
        if quiet or (is_folder(self.path) and self.checkpoints()):
            return
        # The folder is not made yet, so that a script that only restores leaves none behind.
        self._probe(next(filter(is_folder, [self.path, *self.path.parents])))

    def steps(self) -> list[int]:
        steps = map(step_of, list_folder(self.path, only_folders=True))
        return sorted(step for step in steps if step is not None)

    def folder(self, step: int) -> PosixFolder:
        return PosixFolder(self.path / folder_name(step), step)

    def checkpoints(self) -> list[Folder]:
        if downloaded := downloaded_folders(self.path):
            return [PosixFolder(path, step) for step, path in downloaded.items()]
        # One listing can miss both the checkpoint that a writer adds and the one that it deletes.
        if steps := self.steps() or self.steps():
            return [self.folder(step) for step in steps]
        itself = PosixFolder(self.path, None)
        named = step_of(self.path.name) is not None and status(self.path / MANIFEST) is not None
        return [itself] if named or itself.has_data() else []

    def lock(self, *, wait: bool) -> bool:
        make_folder(self.path)
        if not self._probed:
            self._probe(self.path)
        try:
            is_new = self._lock.acquire(wait and not self._lock.rivals())
        except LockedError:
            if not self._lock.rivals():
                raise
            raise LockedError(
                f"Another live job (process {os.getpid()}, this one) holds the lock on "
                f"{self.path}. Leave the `with` block of the earlier Checkpointer first."
            ) from None
        if is_new:
            adopt(self.path)
        return is_new

    def unlock(self) -> None:
        self._lock.release()

    def begin(self, step: int) -> Draft:
        staging = self.path / _temporary_name("writing")
        retry(staging, lambda: staging.mkdir(exist_ok=True))
        return Draft(step, staging.name, max(_generations(self.folder(step).path), default=-1) + 1)

    def write(
        self, draft: Draft, rank: int, data: memoryview, meanwhile: Callable[[], None], direct: bool
    ) -> str:
        staging, name = self.path / draft.token, draft.file_name(rank)
        if rank:
            _check_shared(staging)
        write_file(staging / name, data, meanwhile, direct)
        if rank:  # Rank 0 flushes the folder at the commit, but only its own node's view of it.
            sync_folder(staging)
        return name

    def commit(
        self, draft: Draft, manifest: bytes, files: Sequence[str], supersede: Sequence[int]
    ) -> Path | None:
        staging, folder = self.path / draft.token, self.folder(draft.step).path
        write_file(staging / MANIFEST, memoryview(manifest))
        sync_folder(staging)
        aside = self.supersede(supersede) if supersede else None
        if status(folder) is None:
            rename(staging, folder)
            sync_folder(self.path)
            return aside
        # A rename cannot replace a folder that has files. So the new data files join the old
        # ones, and replacing the manifest is the atomic step.
        for name in files:
            rename(staging / name, folder / name)
        sync_folder(folder)
        rename(staging / MANIFEST, folder / MANIFEST)
        sync_folder(folder)
        shutil.rmtree(staging, ignore_errors=True)
        _remove_unlisted(folder, files)
        return aside

    def discard_drafts(self) -> None:
        for name in list_folder(self.path):
            if _TEMPORARY.fullmatch(name):
                shutil.rmtree(self.path / name, ignore_errors=True)
        for step in self.steps()[-1:]:  # Only the newest step can have been saved again.
            folder = self.folder(step)
            with contextlib.suppress(OSError, ValueError):
                if len(_generations(folder.path)) > 1:
                    files = list(folder.manifest().files)
                    sync_folder(folder.path)  # Or a crash could bring back the older manifest.
                    _remove_unlisted(folder.path, files)

    def supersede(self, steps: Sequence[int]) -> Path:
        names = (self.path / f"superseded-{number}" for number in itertools.count(1))
        aside = next(path for path in names if not list_folder(path))
        retry(aside, lambda: aside.mkdir(exist_ok=True))
        # The newest goes last, so that after a kill the run does not resume from the middle.
        for step in sorted(steps):
            rename(self.folder(step).path, aside / folder_name(step))
        sync_folder(aside)
        sync_folder(self.path)
        return aside

    def delete(self, steps: Sequence[int]) -> None:
        for step in steps:
            folder = self.folder(step).path
            if folder.is_symlink():  # The user has put it there.
                continue
            # It is renamed first, so that nobody finds half a checkpoint.
            doomed = folder.with_name(_temporary_name("deleting"))
            rename(folder, doomed)
            sync_folder(self.path)
            shutil.rmtree(doomed, ignore_errors=True)  # NFS keeps a file that a reader has open.

    def read_fingerprints(self) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), (self.path / FINGERPRINTS).open("rb") as file:
            return file.read(MAX_FINGERPRINT_BYTES)
        return None

    def write_fingerprints(self, data: bytes) -> None:
        (partial := self.path / f".{FINGERPRINTS}.partial").write_bytes(data)
        partial.replace(self.path / FINGERPRINTS)

    def _probe(self, folder: Path) -> None:
        """Write a file and rename its folder, as a commit does."""
        first, second = folder / _temporary_name("writing"), folder / _temporary_name("writing")
        written = False
        try:
            retry(first, lambda: first.mkdir(exist_ok=True))
            written = bool(retry(first, lambda: (first / "probe").write_bytes(b"tk-ckpt")))
            rename(first, second)
        except FileNotFoundError:  # A live job has tidied it away.
            return
        except OSError as error:
            problem = f"{error.strerror}. Mend that, or use another folder."
            if written and error.errno != errno.ENOSPC:  # gcsfuse says "Too many open files".
                problem = (
                    "its file system cannot rename a folder, which is how a save is committed. In "
                    "place of a mounted bucket, use an s3:// URL, a disk or a network file system."
                )
            raise OSError(error.errno, f"{self.path} cannot hold checkpoints: {problem}") from None
        finally:
            for path in (first, second):
                shutil.rmtree(path, ignore_errors=True)
        self._probed = True


def _generations(folder: Path) -> set[int]:
    return {int(found[1]) for found in map(DATA_FILE.fullmatch, list_folder(folder)) if found}


def _remove_unlisted(folder: Path, files: Sequence[str]) -> None:
    for name in list_folder(folder):
        if DATA_FILE.fullmatch(name) and name not in files:
            retry(folder, functools.partial((folder / name).unlink, missing_ok=True))


def _check_shared(staging: Path) -> None:
    """Check that this rank sees rank 0's folder. NFS caches look-ups, but never `mkdir`."""
    try:
        retry(staging, lambda: staging.mkdir(parents=True))
    except FileExistsError:
        return
    staging.rmdir()
    raise OSError("this rank does not see rank 0's folder. All ranks need one shared folder")
