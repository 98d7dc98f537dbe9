"""A run in a bucket. Every change is one conditional write of its head; no other key is reused.

There is no lease. A job becomes the writer by naming itself in the head, so a killed job blocks
nobody, and the next write of a job that has been replaced fails its condition.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from tk_ckpt._base.url import Url
from tk_ckpt._common import logger
from tk_ckpt._common.lock import LockedError
from tk_ckpt._format.head import HEAD, BucketHead, Writer, by_step
from tk_ckpt._format.manifest import MANIFEST
from tk_ckpt._storage.names import FINGERPRINTS, MAX_FINGERPRINT_BYTES, folder_name
from tk_ckpt._storage.protocol import Draft, Folder, Store
from tk_ckpt._storage.s3.folder import S3Folder
from tk_ckpt._storage.s3.index import SUPERSEDED, Version, listed_folders, read_head, read_run
from tk_ckpt._storage.s3.probe import if_match, probe
from tk_ckpt._storage.s3.requests import Requests
from tk_ckpt._storage.s3.tidy import delete_folders, delete_leftovers
from tk_ckpt._storage.s3.upload import upload


class S3Store(Store):
    """While it is the writer it knows the head, so starting a save takes no request."""

    path: Url
    newer_job_wins = True

    def __init__(self, path: Url) -> None:
        self.path, self._requests = path, Requests()
        self._started = time.time_ns()
        self._seen: Version | None = None  # The head, as last read or written.
        self._predecessor: Writer | None = None  # The writer when this job first looked.
        self._writer: Writer | None = None  # This job, while it is the writer.
        self._replaced = False
        self._quote: str | None = None  # Around an ETag. None until the store has been probed.
        self._saves = 0
        self._uncommitted = 0  # Saves, of this job or of earlier ones, that may have left files.
        self._deleted: set[str] = set()  # Which of the head's dropped folders are gone.

    def check(self, timeout: float, *, quiet: bool) -> None:
        self._requests.patience = timeout
        head = self._read().head
        try:
            self._quote = probe(self._requests, self.path)
        except PermissionError as error:
            if not head.checkpoints:
                raise
            if not quiet:
                logger.warning("%s This job can restore, but its first save will fail.", error)

    def steps(self) -> list[int]:
        known = self._seen if self._writer and self._seen else self._read()
        return list(by_step(known.head.checkpoints))

    def folder(self, step: int) -> Folder:
        known = by_step(self._seen.head.checkpoints) if self._writer and self._seen else {}
        files = self.path / known[step] if step in known else None
        return S3Folder(self._requests, self.path / folder_name(step), step, files)

    def checkpoints(self) -> list[Folder]:
        listed = by_step(self._read().head.checkpoints)
        folders = {step: self.path / name for step, name in listed.items()}
        if not folders and SUPERSEDED.fullmatch(self.path.name):
            folders = listed_folders(self._requests, self.path)
        if not folders:
            itself = S3Folder(self._requests, self.path, None)
            return [itself] if itself.exists() and itself.has_data() else []
        return [
            S3Folder(self._requests, self.path / folder_name(step), step, files)
            for step, files in folders.items()
        ]

    def lock(self, *, wait: bool) -> bool:
        if self._replaced:
            raise self._replaced_error()
        if self._writer is not None:
            return False
        if self._quote is None:
            self._quote = probe(self._requests, self.path)
        identity, version = secrets.token_hex(8), self._seen or self._read()
        while (writer := version.head.writer).id != identity:  # A lost reply ends here, too.
            if writer != self._predecessor and writer.started > self._started:
                self._replaced = True
                raise self._replaced_error()
            claim = Writer(writer.number + 1, identity, self._started)
            version = self._swap(version, replace(version.head, writer=claim)) or self._read()
        self._writer, self._uncommitted = writer, 1
        return True

    def unlock(self) -> None:
        if self._writer is not None:  # If it is used again, it counts as a new job.
            self._writer = self._predecessor = self._seen = None
            self._started = time.time_ns()

    def begin(self, step: int) -> Draft:
        assert self._writer is not None
        assert self._seen is not None
        self._saves += 1
        self._uncommitted += 1
        token = f"save-{self._writer.number:06d}-{self._saves:06d}-{secrets.token_hex(4)}"
        # With new file names, two saves of one step never have the same manifest.
        return Draft(step, token, self._seen.head.serial)

    def write(
        self, draft: Draft, rank: int, data: memoryview, meanwhile: Callable[[], None], direct: bool
    ) -> str:
        name = draft.file_name(rank)
        upload(self._requests, self.path / _folder(draft) / name, data, meanwhile)
        return name

    def commit(
        self, draft: Draft, manifest: bytes, files: Sequence[str], supersede: Sequence[int]
    ) -> Url | None:
        def edit(head: BucketHead) -> BucketHead:
            head = _without(_without(head, supersede, supersede=True), [draft.step])
            return replace(head, checkpoints=[*head.checkpoints, _folder(draft)])

        self._requests.put(self.path / _folder(draft) / MANIFEST, manifest)
        head = self._change(edit)
        self._uncommitted -= 1
        try:
            self._tidy(head)
        except OSError as error:  # The next commit tries again.
            logger.warning("Cannot delete what earlier saves have left: %s", error)
        return self.path / f"superseded-{len(head.superseded)}" if supersede else None

    def discard_drafts(self) -> None:
        # After any other failure a commit may still be on its way, so the next one tidies up.
        ours, seen = self._writer, self._seen
        if ours and seen and seen.head.writer.number > ours.number:
            head = replace(seen.head, writer=ours)  # Spare the newer job's drafts.
            with contextlib.suppress(OSError):
                delete_leftovers(self._requests, self.path, head)

    def supersede(self, steps: Sequence[int]) -> Url:
        head = self._change(lambda head: _without(head, steps, supersede=True))
        return self.path / f"superseded-{len(head.superseded)}"

    def delete(self, steps: Sequence[int]) -> None:
        self._tidy(self._change(lambda head: _without(head, steps)))

    def read_fingerprints(self) -> bytes | None:
        found = Requests(patience=0).get(self.path / FINGERPRINTS, MAX_FINGERPRINT_BYTES)
        return None if found is None else found[0]

    def write_fingerprints(self, data: bytes) -> None:
        Requests(patience=0).put(self.path / FINGERPRINTS, data)

    def _read(self) -> Version:
        version = self._seen = read_run(self._requests, self.path)
        self._predecessor = self._predecessor or version.head.writer
        self._replaced |= self._writer not in (None, version.head.writer)
        return version

    def _swap(self, old: Version, head: BucketHead) -> Version | None:
        """Write the head if it is still `old`."""
        head = replace(head, serial=old.head.serial + 1)
        condition = if_match(old.etag, self._quote or "") if old.etag else {"IfNoneMatch": "*"}
        if etag := self._requests.put(self.path / HEAD, head.to_bytes(), **condition):
            self._seen = Version(head, etag)
            return self._seen
        found = read_head(self._requests, self.path)
        if found is not None and found.etag == old.etag:  # Trying again would never end.
            raise OSError(f"The store refuses to replace {self.path / HEAD} by its right ETag.")
        if found is not None and found.head == head:  # The reply was lost, and the retry refused.
            self._seen = found
            return found
        return None

    def _change(self, edit: Callable[[BucketHead], BucketHead]) -> BucketHead:
        while not self._replaced:
            assert self._seen is not None
            head = self._seen.head
            head = replace(head, dropped=[f for f in head.dropped if f not in self._deleted])
            if written := self._swap(self._seen, edit(head)):
                return written.head
            # Either a newer job is here, or a write that this job had given up on has arrived.
            self._read()
        raise self._replaced_error()

    def _tidy(self, head: BucketHead) -> None:
        dropped = [folder for folder in head.dropped if folder not in self._deleted]
        delete_folders(self._requests, [self.path / folder for folder in dropped])
        self._deleted = set(head.dropped)
        if self._uncommitted:
            delete_leftovers(self._requests, self.path, head)
            self._uncommitted = 0

    def _replaced_error(self) -> LockedError:
        if self._seen is not None and self._seen.etag is None:
            return LockedError(f"{self.path} has been deleted while this job wrote to it.")
        return LockedError(
            f"A newer job, or `tk-ckpt rollback`, has taken over {self.path}, so this job must "
            "stop. Nothing is lost. If two runs were meant, give each its own prefix."
        )


def _folder(draft: Draft) -> str:
    return f"{draft.token}/{folder_name(draft.step)}"


def _without(head: BucketHead, steps: Sequence[int], *, supersede: bool = False) -> BucketHead:
    """Take those steps out of the list, to be deleted or else to be kept aside."""
    folders = by_step(head.checkpoints)
    chosen = [folders.pop(step) for step in sorted(steps) if step in folders]
    head = replace(head, checkpoints=list(folders.values()))
    if supersede and chosen:
        return replace(head, superseded=[*head.superseded, chosen])
    return replace(head, dropped=[*head.dropped, *chosen])
