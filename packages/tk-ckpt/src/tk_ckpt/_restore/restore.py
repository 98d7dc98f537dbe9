"""One restore, in which the ranks read a checkpoint together, and load it if all of it is sound."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from tk_ckpt._common.signals import handlers_deferred
from tk_ckpt._format.manifest import DamagedError
from tk_ckpt._job.messages import Sections
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._job.setting import changes, current_setting
from tk_ckpt._read.reader import Reader
from tk_ckpt._restore.matching.context import Context, Purpose
from tk_ckpt._restore.matching.plan import Plan
from tk_ckpt._restore.matching.stages import keys_of_all_stages
from tk_ckpt._restore.reading.neighbours import SharedReading, form_teams
from tk_ckpt._restore.reading.sources import CheckpointSource, Source, TorchFileSource
from tk_ckpt._restore.search import Request, Restored, Search, chosen_manifest
from tk_ckpt._state.capture import Inventory, check
from tk_ckpt._state.implicit import generators
from tk_ckpt._storage import open_folder

logger = logging.getLogger("tk.ckpt")


def restore(state: Mapping[str, Any], request: Request, ranks: Ranks) -> Restored | None:
    """Load the newest sound source into `state`. All ranks must call it."""
    return _Restore(Inventory(state, late=False, restoring=True), request, ranks).run()


class _Restore:
    """One call of `restore` or `fork`, on one rank."""

    def __init__(self, inventory: Inventory, request: Request, ranks: Ranks) -> None:
        self._inventory, self._request, self._ranks = inventory, request, ranks
        self._search = Search(request)
        self._reader: Reader | None = None

    def _begin(self) -> dict[str, str]:
        check(self._inventory, self._request.skip)
        return generators.Generators().streams()

    def run(self) -> Restored | None:
        ranks = self._ranks
        self._streams = ranks.meet(self._begin, generators.places)
        while choice := ranks.meet(decide=lambda _: [self._search.choose()] * ranks.size):
            self._live_keys = keys_of_all_stages(self._inventory, ranks)
            if self._read(choice):
                break
        else:
            return None
        source = self._plan.source
        for damage in choice.get("damage", ()):
            logger.warning("%s Falling back to step %d.", damage, source.step)
        try:
            ranks.meet(self._plan.load_what_can_fail, _warn_once)
        except BaseException:
            self._plan.loading.undo()
            raise
        with handlers_deferred():  # All of the state changes, or none.
            self._plan.loading.load_the_rest()
        if self._reader is None:
            return Restored(source.step, source.path, None, None)
        manifest = self._reader.manifest
        now = current_setting(self._plan.devices())
        if ranks.rank == 0 and (changed := "; ".join(changes(manifest.setting, now))):
            fix = "For the same bits, start the job again as it was."
            logger.warning("The run may not repeat bit for bit: %s. %s", changed, fix)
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
                manifest = chosen_manifest(folder, choice)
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
            for name in ("_plan", "_reading"):  # Free the tensors before the next try.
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
        purpose: Purpose = "resume" if own else "fork" if request.fork else "fallback"
        job = Context(self._inventory, source, self._ranks, purpose)
        self._plan = Plan(job, skip, self._live_keys, self._streams)


def _warn_once(by_rank: list[list[str]]) -> list[None]:
    for text in dict.fromkeys(text for texts in by_rank for text in texts):
        logger.warning("%s", text)
    return [None] * len(by_rank)


def _coverage(reader: Reader, ranks: Ranks) -> dict[str, Any]:
    """Return the records that this rank reads, in a form that most ranks share."""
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
