"""Reads a rank's lanes of a stream, in its workers or in its own process."""

import functools
import itertools
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from tk_data._base.messages import error_context
from tk_data._order.hashing import text_key
from tk_data._order.layout import Layout
from tk_data._reading.collate import Allocate, Collator, allocate_private
from tk_data._reading.global_generators import borrowed_globals
from tk_data._reading.own_generators import Generators
from tk_data._reading.reader import Collate, read_in_this_process
from tk_data._stream.lane import OPENING, Lane, Mark, Marks
from tk_data._stream.maker import Make, Maker
from tk_data._workers.pool import AHEAD, WorkerGroup, Workers


class Parts(NamedTuple):
    """Which of each lane's samples make up each global batch, from `first_batch` on."""

    layout: Layout
    seed: int
    first_batch: int
    taken: tuple[int, ...]  # From each lane, before that batch.

    def pieces(self) -> list[tuple[int, int]]:
        return self.layout.own_pieces(self.layout.batch_size)

    def start(self, lane: int) -> int:
        """Return the first place of a lane's part in a global batch."""
        return lane * self.layout.batch_size // len(self.taken)

    def taken_before(self, lane: int, batch: int) -> int:
        size = self.start(lane + 1) - self.start(lane)
        return self.taken[lane] + (batch - self.first_batch) * size

    def own_lanes(self) -> list[int]:
        first, last = self.pieces()[0][0], self.pieces()[-1][1]
        lanes = range(len(self.taken))
        return [lane for lane in lanes if self.start(lane) < last and first < self.start(lane + 1)]


class _Result(NamedTuple):
    """What one reader has for a batch. Pieces are named by their first place."""

    collated: dict[int, Any]
    loose: dict[int, list[Any]]  # The samples of pieces to which other readers add.
    marks: dict[int, dict[str, Any]]  # The fields that have changed. Snapshots may be large.
    openings: dict[int, bytes]
    notices: set[str]


@dataclass(eq=False)
class _Reader:
    dataset: Make  # The stream's `make`.
    collate_fn: Collate
    parts: Parts
    marks: Marks  # For each lane to read. Those are consecutive.

    @functools.cached_property
    def _lanes(self) -> tuple[Maker, dict[int, Lane]]:
        """Made in the process that reads."""
        maker = Maker(self.dataset, len(self.parts.taken), self.parts.seed)
        self._lacks_peer = len(self.parts.own_lanes()) == 1 < maker.lanes
        return maker, {number: Lane(maker, number, mark) for number, mark in self.marks.items()}

    @functools.cached_property
    def _generators(self) -> Generators:
        return Generators(self.collate_fn, "collate_fn")

    def read(self, batch: int, allocate: Allocate, progress: Any) -> _Result:
        """This reseeds the generators. `progress[0]` is the lane that it is at, plus 1."""
        (maker, lanes), parts = self._lanes, self.parts
        result = _Result({}, {}, {}, maker.openings, maker.notices)
        samples: list[Any] = []
        maker.watch()
        for number, lane in lanes.items():
            progress[0], before = number + 1, lane.mark
            samples += lane.take(*(parts.taken_before(number, b) for b in (batch, batch + 1)))
            fields = zip(Mark._fields, before, lane.mark, strict=True)
            result.marks[number] = {name: new for name, old, new in fields if new is not old}
        if maker.openings and self._lacks_peer:
            # A rank with one lane has none to compare it with, so it opens another.
            self._lacks_peer = False
            Lane(maker, (number + 1) % maker.lanes, Mark()).take(0, OPENING)
        progress[0], first = 0, parts.start(min(lanes))
        for start, stop in parts.pieces():
            found = samples[max(start - first, 0) : max(stop - first, 0)]
            if len(found) == stop - start:
                result.collated[start] = self.collate(found, batch, start, allocate)
            else:
                result.loose[start] = found
        return result

    def collate(self, samples: list[Any], batch: int, start: int, allocate: Allocate) -> Any:
        with error_context(lambda: f"collating batch {batch} of the Stream"):
            if self.collate_fn is None:
                return Collator(len(samples), allocate).collate(samples)
            with borrowed_globals():
                self._generators.seed(text_key("collate", self.parts.seed, 0, batch, start))
                return self.collate_fn(samples)

    def describe(self, batch: int, progress: int) -> str:
        at = f" (it is at lane {progress - 1})" if progress - 1 in self.marks else ""
        return f"batch {batch} of the Stream{at}"


class OpenLanes:
    """Reads forwards only. Each lane stays with one worker, which holds its iterator."""

    def __init__(
        self, make: Make, collate_fn: Collate, workers: Workers, parts: Parts, marks: Marks
    ) -> None:
        lanes = parts.own_lanes()
        self.marks = {lane: marks.get(lane, Mark()) for lane in lanes}
        self.notices: set[str] = set()
        self._openings: dict[int, bytes] = {}
        self._parts, self._identity = parts, (make, parts, os.getpid())
        count = min(workers.count or 1, len(lanes))
        cuts = itertools.pairwise(n * len(lanes) // count for n in range(count + 1))
        shares = [{lane: self.marks[lane] for lane in lanes[a:b]} for a, b in cuts]
        self._readers = [_Reader(make, collate_fn, parts, share) for share in shares]
        self._group = WorkerGroup(workers, self._readers) if workers.count else None
        self._next = self._requested = parts.first_batch  # The first not delivered, or asked for.

    def continues(self, make: object, parts: Parts, batch: int) -> bool:
        return self._identity == (make, parts, os.getpid()) and batch >= self._next

    def request(self, first: int, stop: float) -> None:
        """Ask the workers for the next batches from `first` on, but not for `stop`."""
        group, count, batch = self._group, len(self._readers), max(first, self._requested)
        while group and len(group.due) < AHEAD * count and batch < stop:
            for number in range(count):
                group.request(number, batch)
            self._requested = batch = batch + 1

    def get(self, batch: int, stop: float) -> Any:
        """Return this rank's share of a global batch, and read ahead."""
        if self._group is None:
            self._note(results := [read_in_this_process(self._readers[0], batch)])
        # A skip may have passed over batches that were requested.
        while self._group and self._group.due and self._group.due[0][1] <= batch:
            self._note(results := [self._group.collect() for _ in self._readers])
            self.request(batch, stop)
        self._next = batch + 1
        pieces = [self._piece(results, batch, start) for start, _ in self._parts.pieces()]
        return pieces if self._parts.layout.micro_batch_size else pieces[0]

    def close(self) -> None:
        if self._group:
            self._group.stop()

    def _note(self, results: list[_Result]) -> None:
        changes = {lane: fields for result in results for lane, fields in result.marks.items()}
        # A new dict, since positions refer to the old one.
        self.marks = {lane: mark._replace(**changes[lane]) for lane, mark in self.marks.items()}
        for result in results:
            self._openings |= result.openings
            self.notices |= result.notices
        if len(set(self._openings.values())) < len(self._openings):
            raise ValueError(
                "Two lanes of the Stream give the same samples, so batches would hold duplicates. "
                "`make(lane, lanes, epoch)` must return only that lane's part of the data, such as "
                "`files[lane::lanes]`."
            )

    def _piece(self, results: list[_Result], batch: int, start: int) -> Any:
        for result in results:
            if start in result.collated:
                return result.collated[start]
        samples = [sample for result in results for sample in result.loose[start]]
        return self._readers[0].collate(samples, batch, start, allocate_private)
