"""Finding the newest checkpoint that is sound on every rank, and loading it."""

import logging
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tk_ckpt._base.threads import deferring_ctrl_c
from tk_ckpt._base.tree import listing
from tk_ckpt._base.url import Address
from tk_ckpt._base.waiting import Wait
from tk_ckpt._foreign.file_kind import refuse_dcp
from tk_ckpt._format.manifest import DamagedError, Manifest, checksum
from tk_ckpt._job.letters import Sections
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._job.setting import changes, current_setting
from tk_ckpt._reader import Reader
from tk_ckpt._restore.neighbours import SharedReading, form_teams
from tk_ckpt._restore.plan import Plan, Purpose
from tk_ckpt._restore.sources import CheckpointSource, Source, TorchFileSource
from tk_ckpt._restore.stages import keys_of_all_stages
from tk_ckpt._state.baseline import Baseline
from tk_ckpt._storage import Folder, Store, exists, find_checkpoints, is_file, open_folder, resolve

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


class _Search:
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
            _check_fork(store.path, fallbacks[0])
        if folders := store.checkpoints():
            return 0, folders
        for index, path in enumerate(fallbacks, 1):
            if self._request.fork or exists(path):
                if isinstance(path, Path):
                    refuse_dcp(path)
                return index, [] if is_file(path) else find_checkpoints(path)
        if self._step is not None:
            raise FileNotFoundError(f"{store.path} has no step {self._step}: it has no checkpoint.")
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
        if self._stale_view.elapsed > _NFS_CACHE_SECONDS:
            raise OSError(
                f"Rank 0 can open {folder.path}, but rank {rank} cannot. "
                "All ranks need one shared folder."
            )
        self._stale_view.check()
        time.sleep(0.5)
        return False


def _check_fork(directory: Address, source: Address) -> None:
    """Refuse a fork that would write to its own source."""
    own, given = resolve(directory), resolve(source)
    try:
        folders = find_checkpoints(source)
    except (OSError, ValueError):  # A file, or a source that has been deleted since the fork.
        folders = []
    homes = {given, *(resolve(folder.path).parent for folder in folders[-1:])}
    if given.name.startswith("step-"):  # It may have been pruned.
        homes.add(given.parent)
    inside = (own.is_relative_to(home / folder.path.name) for home in homes for folder in folders)
    if own in homes or any(inside):
        raise ValueError(
            f"Cannot fork {source} into {directory}, which is the source's own folder. Give the "
            "Checkpointer a new folder. To go back within one run, use `tk-ckpt rollback`."
        )


def _manifest(folder: Folder, choice: dict[str, Any]) -> Manifest:
    """Return the manifest that rank 0 has chosen and checked."""
    sent = choice["manifest"]
    raw = folder.read_manifest() if sent is None else sent.encode("latin-1")
    if checksum(raw) != choice["checksum"]:
        raise DamagedError(folder.path, "its manifest is not the one that rank 0 has read")
    return Manifest(folder.path, raw, lazy=True)


def _coverage(reader: Reader, ranks: Ranks) -> dict[str, Any]:
    """Say which records this rank reads, in words that are the same for most ranks."""
    if ranks.size == 1:
        return {"own": [], "others": []}
    own, others = [], []
    for name, index in sorted(reader.requested):
        if index == ranks.rank and reader.manifest.tensor_varies(name):
            own.append(name)
        else:
            others.append((name, index))
    return {"own": own, "others": others}


def _unread(reader: Reader, reports: list[Any]) -> list[tuple[str, int]]:
    """On rank 0: return the records that no rank reads, given each rank's `_coverage`."""
    read = {(name, rank) for rank, report in enumerate(reports) for name in report["own"]}
    for others in {id(report["others"]): report["others"] for report in reports}.values():
        read.update(map(tuple, others))
    return [record for record in reader.unread() if record not in read]


class Restore:
    """One call of `restore` or `fork`, on one rank."""

    def __init__(
        self, state: Mapping[str, Any], request: Request, ranks: Ranks, baseline: Baseline
    ) -> None:
        self._state, self._request, self._ranks = state, request, ranks
        self._baseline = baseline
        self._search = _Search(request)
        self._reader: Reader | None = None

    def run(self) -> Restored | None:
        ranks = self._ranks
        while choice := ranks.meet(decide=lambda _: [self._search.choose()] * ranks.size):
            self._live_keys = keys_of_all_stages(self._state, ranks)
            if self._read(choice):
                break
        else:
            return None
        source = self._source
        for damage in choice.get("damage", ()):
            logger.warning("%s Falling back to step %d.", damage, source.step)
        try:
            ranks.meet(self._plan.load_what_can_fail, Plan.warn)
        except BaseException:
            self._plan.undo()
            raise
        with deferring_ctrl_c():  # All of the state changes, or none.
            self._plan.load_the_rest()
        logger.info("Restored step %d from %s.", source.step, source.path)
        if self._reader is None:
            return Restored(source.step, source.path, None, None)
        manifest = self._reader.manifest
        now = current_setting(self._plan.devices())
        if ranks.rank == 0 and (changed := changes(manifest.setting, now)):
            logger.warning(
                "The run may not repeat bit for bit: %s. For the same bits, start the job again "
                "as it was.",
                "; ".join(changed),
            )
        return Restored(source.step, source.path, choice["later"], manifest.forked_from)

    def _read(self, choice: dict[str, Any]) -> bool:
        """Read this rank's part of a source, and tell whether all of the source is sound."""
        ranks, search, own = self._ranks, self._search, choice["root"] == 0
        root = [self._request.store.path, *self._request.fallbacks][choice["root"]]
        self._reader = None
        if "file" in choice:
            ranks.meet(lambda: self._make_plan(TorchFileSource(root), own))
            return True

        def plan() -> Sections:
            if search.chosen is None:
                folder = open_folder(root / choice["folder"])
                manifest = _manifest(folder, choice)
            else:
                folder, manifest = search.chosen
            self._reader = reader = Reader(folder, manifest, lazy=ranks.size > 1)
            self._reading = SharedReading(reader, ranks)
            self._make_plan(CheckpointSource(manifest, self._reading), own)
            return Sections(self._reading.report() | _coverage(reader, ranks))

        def share(reports: list[Any]) -> list[Any]:
            if not search.judge(reports):
                return [None] * ranks.size
            assert self._reader is not None
            unread, teams = _unread(self._reader, reports), form_teams(reports)
            passing = any(common for _, common in teams)
            return [Sections(unread=unread, team=t, common=c, passing=passing) for t, c in teams]

        def read() -> dict[str, Any]:
            assert self._reader is not None
            self._reading.read(task["team"], task["common"])
            # Skipped entries are verified too, so that `tk-ckpt verify` and a restore agree.
            files = list(self._reader.manifest.files)[ranks.rank :: ranks.size]
            self._reader.verify(task["unread"], files, only_there=True)
            return {}

        try:
            task = ranks.meet(lambda: self._reporting(plan), share)
            sound = task is not None and ranks.meet(
                lambda: self._reporting(read),
                lambda reports: [search.judge(reports)] * ranks.size,
            )
        finally:
            if self._reader is not None:
                self._reader.close()
        if not sound:
            for name in ("_plan", "_source", "_reading"):  # Free the tensors before the next try.
                self.__dict__.pop(name, None)
        elif task["passing"]:
            ranks.meet(self._reading.pass_on)
        return bool(sound)

    def _reporting(self, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        try:
            return work()
        except DamagedError as error:
            opening = self._reader is None or self._reader.failed_to_open
            return {"damage": str(error), "opening": opening}

    def _make_plan(self, source: Source, own: bool) -> None:
        request = self._request
        if request.step not in (None, source.step):
            raise FileNotFoundError(f"{source.path} holds step {source.step}, not {request.step}.")
        skip = () if request.fork and own else request.skip
        self._source = source
        purpose: Purpose = "resume" if own else "fork" if request.fork else "fallback"
        self._plan = Plan(
            self._state,
            skip,
            source,
            self._ranks,
            baseline=self._baseline,
            purpose=purpose,
            live_keys=self._live_keys,
        )
