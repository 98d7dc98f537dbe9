"""Finding the newest checkpoint that is sound on every rank, and loading it."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tk_ckpt._base.tree import listing
from tk_ckpt._format.manifest import MANIFEST, DamagedError, Manifest
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._reader import Reader, is_replaced, open_manifest
from tk_ckpt._restore.match import Plan
from tk_ckpt._restore.sources import CheckpointSource, Source, TorchFileSource
from tk_ckpt._save.writer import setting
from tk_ckpt._storage.posix import find_checkpoints, folder_name, list_steps, step_of

logger = logging.getLogger("tk.ckpt")

_NFS_CACHE_SECONDS = 90  # A client remembers for up to a minute that a file was not there.


class Restored(NamedTuple):
    step: int
    later: list[int] | None  # The folder's steps after it; None if it came from a fallback.


class _Search:
    """Rank 0's walk from the newest checkpoint down. The other ranks list nothing."""

    def __init__(self, roots: list[Path], step: int | None) -> None:
        self._roots, self._step = roots, step
        self._damage: dict[Path, str] = {}
        self._deadline: float | None = None
        self.manifest: Manifest | None = None

    def choose(self) -> dict[str, Any] | None:
        """Return what to try next, or None if there is nothing to restore."""
        while True:
            index, folders = self._candidates()
            if index is None:
                return None
            root = self._roots[index]
            if not folders:
                return {"root": index, "file": True}
            folder = self._newest_untried(root, folders)
            self.manifest = None
            try:
                self.manifest = open_manifest(folder, listed=folder != root)
            except DamagedError as error:
                if folder.exists():
                    self._damage[folder] = str(error)
                continue
            later = [step_of(other.name) for other in folders[folders.index(folder) + 1 :]]
            return {
                "root": index,
                "folder": str(folder.relative_to(root)),
                "manifest": self.manifest.raw.decode("latin-1"),
                "later": later if index == 0 else None,
                "damage": list(self._damage.values()),
            }

    def _candidates(self) -> tuple[int | None, list[Path]]:
        directory, *fallback = self._roots
        # A listing can miss both the checkpoint that a writer adds and the one that it removes.
        if steps := list_steps(directory) or list_steps(directory):
            return 0, [directory / folder_name(step) for step in steps]
        if step_of(directory.name) is not None and (directory / MANIFEST).exists():
            return 0, [directory]
        for index, path in enumerate(fallback, 1):
            if path.exists():
                return index, find_checkpoints(path) if path.is_dir() else []
        if self._step is not None:
            raise FileNotFoundError(f"{directory} has no step {self._step}: it has no checkpoint.")
        return None, []

    def _newest_untried(self, root: Path, folders: list[Path]) -> Path:
        if self._step is not None and folders != [root]:
            wanted = root / folder_name(self._step)
            if wanted not in folders:
                steps = listing((step_of(folder.name) for folder in reversed(folders)), 10)
                raise FileNotFoundError(f"{root} has no step {self._step}. It has {steps}.")
            folders = [wanted]
        if untried := [folder for folder in folders if folder not in self._damage]:
            return untried[-1]
        reasons = " ".join(self._damage.values())
        if self._step is not None:
            raise ValueError(reasons)
        raise ValueError(
            f"No checkpoint in {root} is sound, so nothing was restored. {reasons} "
            "To start afresh, move them out of the folder."
        )

    def judge(self, reports: list[Any]) -> bool:
        """Tell whether all ranks could read their part. If not, note why."""
        problems = [report for report in reports if "damage" in report]
        manifest = self.manifest
        if not problems or manifest is None:
            return True
        if is_replaced(manifest.folder, manifest.raw):
            return False
        if "damage" in reports[0] or not all(problem["opening"] for problem in problems):
            self._damage[manifest.folder] = problems[0]["damage"]
            return False
        # Rank 0 found all files in order, so another rank's view is stale.
        self._deadline = self._deadline or time.monotonic() + _NFS_CACHE_SECONDS
        if time.monotonic() > self._deadline:
            raise OSError(
                f"Rank 0 can open {manifest.folder}, but rank {reports.index(problems[0])} cannot. "
                "All ranks need one shared folder."
            )
        time.sleep(0.5)
        return False


class Restore:
    """One call of `restore`, on one rank. `roots` are the folder and then the fallbacks."""

    def __init__(
        self,
        state: Mapping[str, Any],
        skip: Collection[str],
        roots: list[Path],
        step: int | None,
        ranks: Ranks,
    ) -> None:
        self._state, self._skip, self._roots, self._step = state, skip, roots, step
        self._ranks = ranks
        self._search = _Search(roots, step)
        self._reader: Reader | None = None

    def run(self) -> Restored | None:
        ranks = self._ranks
        while choice := ranks.meet(decide=lambda _: [self._search.choose()] * ranks.size):
            if self._read(choice):
                break
        else:
            return None
        for damage in choice.get("damage", ()):
            logger.warning("%s Falling back to step %d.", damage, self._source.step)
        try:
            ranks.meet(self._plan.load_what_can_fail)
        except BaseException:
            self._plan.undo()
            raise
        self._plan.load_the_rest()
        logger.info("Restored step %d from %s.", self._source.step, self._source.path)
        if self._reader is not None and ranks.rank == 0:
            self._compare_setting(self._reader.manifest)
        return Restored(self._source.step, choice.get("later"))

    def _read(self, choice: dict[str, Any]) -> bool:
        """Read this rank's part of a source, and tell whether all of the source is sound."""
        root, ranks, search = self._roots[choice["root"]], self._ranks, self._search
        self._reader = None
        if "file" in choice:
            ranks.meet(lambda: self._make_plan(TorchFileSource(root)))
            return True

        def read() -> dict[str, Any]:
            folder, raw = root / choice["folder"], choice["manifest"].encode("latin-1")
            self._reader = reader = Reader(search.manifest or Manifest(folder, raw))
            self._make_plan(CheckpointSource(reader))
            reader.read()
            return {"unread": reader.unread()}

        def share_rest(reports: list[Any]) -> list[Any]:
            if not search.judge(reports):
                return [None] * ranks.size
            unread = sorted(set.intersection(*(set(map(tuple, r["unread"])) for r in reports)))
            return [unread[rank :: ranks.size] for rank in range(ranks.size)]

        def verify_rest() -> dict[str, Any]:
            assert self._reader is not None
            files = list(self._reader.manifest.files)
            self._reader.verify(rest, files[ranks.rank :: ranks.size])
            return {}

        try:
            rest = ranks.meet(lambda: self._reporting(read), share_rest)
            # Skipped entries count too, so that "sound" means here what it means to `verify`.
            return rest is not None and ranks.meet(
                lambda: self._reporting(verify_rest),
                lambda reports: [search.judge(reports)] * ranks.size,
            )
        finally:
            if self._reader is not None:
                self._reader.close()

    def _reporting(self, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        try:
            return work()
        except DamagedError as error:
            self.__dict__.pop("_plan", None)  # Free its tensors before the next try.
            return {"damage": str(error), "opening": self._reader is None}

    def _make_plan(self, source: Source) -> None:
        if self._step not in (None, source.step):
            raise FileNotFoundError(f"{source.path} holds step {source.step}, not {self._step}.")
        self._source = source
        self._plan = Plan(self._state, self._skip, source, self._ranks)

    def _compare_setting(self, manifest: Manifest) -> None:
        now = setting(self._plan.devices())
        if changes := [
            f"{key} was {manifest.setting[key]} and is {value}"
            for key, value in now.items()
            if manifest.setting[key] != value
        ]:
            logger.warning("The run may not repeat bit for bit: %s.", "; ".join(changes))
