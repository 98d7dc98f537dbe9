"""Finding the newest checkpoint that is sound on every rank."""

import logging
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tk_ckpt._base.tree import listing
from tk_ckpt._base.url import Address
from tk_ckpt._common.waiting import Wait
from tk_ckpt._format.manifest import DamagedError, Manifest, checksum
from tk_ckpt._read.reader import Reader
from tk_ckpt._restore import origin
from tk_ckpt._storage import Folder, Store, exists, find_checkpoints, is_file
from tk_ckpt._weights.formats.files import refuse_dcp

logger = logging.getLogger("tk.ckpt")

_NFS_CACHE_SECONDS = 90  # A client remembers for up to a minute that a file was not there.
_LARGEST_SENT = 512 << 10  # Each rank reads a larger manifest itself, to spare rank 0's network.


class Request(NamedTuple):
    """The arguments of `restore` or `fork`."""

    store: Store
    fallbacks: list[Address]
    step: int | None
    skip: Collection[str]
    fork: bool = False  # Then the one fallback must exist, and `skip` applies only to it.


class Restored(NamedTuple):
    step: int
    path: Address
    later: list[int] | None  # The store's steps after it; None if it came from a fallback.
    forked_from: dict[str, Any] | None  # As its manifest says.


class Search:
    """Rank 0's walk from the newest checkpoint down. The other ranks list nothing."""

    def __init__(self, request: Request) -> None:
        self._request, self._step = request, request.step
        self._roots = [request.store.path, *request.fallbacks]
        self._damage: dict[Address, str] = {}
        self._stale_view: Wait | None = None
        self.chosen: tuple[Folder, Manifest] | None = None

    def choose(self) -> dict[str, Any] | None:
        """Return what to try next, or None if there is nothing to restore."""
        while True:
            index, folders = self._candidates()
            if index is None:
                return None
            if not folders:
                return {"root": index, "file": True}
            root = self._roots[index]
            folder = self._newest_untried(root, folders)
            self.chosen = None
            try:
                manifest = folder.manifest()
            except DamagedError as error:
                if folder.exists():
                    self._damage[folder.path] = str(error)
                continue
            if self._request.fork and index == 0:
                origin.check_origin(root, self._roots[1], manifest.forked_from)
            self.chosen = folder, manifest
            sent = len(manifest.raw) <= _LARGEST_SENT
            later = [other.listed_step for other in folders[folders.index(folder) + 1 :]]
            return {
                "root": index,
                "folder": str(folder.path.relative_to(root)),
                "manifest": manifest.raw.decode("latin-1") if sent else None,
                "checksum": checksum(manifest.raw),
                "later": later if index == 0 else None,
                "damage": list(self._damage.values()),
            }

    def _candidates(self) -> tuple[int | None, list[Folder]]:
        """Return the index of the first root that has something, and its checkpoints."""
        store, fallbacks = self._request.store, self._request.fallbacks
        if self._request.fork:
            origin.check_folder(store.path, fallbacks[0])
        if folders := store.checkpoints():
            return 0, folders
        for index, path in enumerate(fallbacks, 1):
            if self._request.fork or exists(path):
                if isinstance(path, Path):
                    refuse_dcp(path)
                return index, [] if is_file(path) else find_checkpoints(path)
        if self._step is not None:
            raise FileNotFoundError(f"{store.path} has no step {self._step}: it has no checkpoint.")
        if fallbacks:
            logger.warning(
                "%s has no checkpoint, and the fallback %s does not exist, so this run starts from "
                "scratch. If it should not, correct the path, or use fork(source).",
                store.path,
                listing(fallbacks),
            )
        return None, []

    def _newest_untried(self, root: Address, folders: list[Folder]) -> Folder:
        if self._step is not None and folders[0].listed_step is not None:
            steps = listing((folder.listed_step for folder in reversed(folders)), 10)
            folders = [folder for folder in folders if folder.listed_step == self._step]
            if not folders:
                raise FileNotFoundError(f"{root} has no step {self._step}. It has {steps}.")
        if untried := [folder for folder in folders if folder.path not in self._damage]:
            return untried[-1]
        reasons = " ".join(self._damage.values())
        if self._step is not None:
            raise ValueError(reasons)
        own = root == self._request.store.path
        raise ValueError(
            f"No checkpoint in {root} is sound, so nothing was restored. {reasons} "
            + ("To start afresh, move them out of the folder." if own else "Name another source.")
        )

    def judge(self, reports: list[Any]) -> bool:
        """Tell whether all ranks could read their part. If not, note why."""
        problems = [report for report in reports if "damage" in report]
        if not problems or self.chosen is None:
            return True
        folder, manifest = self.chosen
        if folder.is_replaced(manifest.raw):
            return False
        if "damage" in reports[0] or not all(problem["opening"] for problem in problems):
            self._damage[folder.path] = problems[0]["damage"]
            return False
        try:
            Reader(folder, manifest).close()
        except DamagedError as error:
            self._damage[folder.path] = str(error)
            return False
        # Rank 0 found all files in order, so another rank's view of the folder is out of date.
        rank = reports.index(problems[0])
        self._stale_view = self._stale_view or Wait(lambda: f"rank {rank} to see {folder.path}")
        if self._stale_view.seconds > _NFS_CACHE_SECONDS:
            raise OSError(
                f"Rank 0 can open {folder.path}, but rank {rank} cannot. "
                "All ranks need one shared folder."
            )
        self._stale_view.tick()
        time.sleep(0.5)
        return False


def chosen_manifest(folder: Folder, choice: dict[str, Any]) -> Manifest:
    """Return the manifest that rank 0 has chosen and checked."""
    sent = choice["manifest"]
    raw = folder.read_manifest() if sent is None else sent.encode("latin-1")
    if checksum(raw) != choice["checksum"]:
        raise DamagedError(folder.path, "its manifest is not the one that rank 0 has read")
    return Manifest(folder.path, raw, lazy=True)
