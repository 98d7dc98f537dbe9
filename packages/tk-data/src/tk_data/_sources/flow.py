"""A rank's lanes of a stream while they are open, in its workers or in its own process."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tk_data._base.waiting import watched
from tk_data._reading.collate import allocate_private
from tk_data._reading.global_generators import borrowed_globals
from tk_data._reading.stream.checksums import Sums
from tk_data._reading.stream.lane import Mark
from tk_data._reading.stream.reader import Harvest, Parts, SeededCollate, StreamReader
from tk_data._workers.pool import AHEAD, Team, Workers


class Flow:
    """Reads forwards only. Each lane stays with one worker, which holds its iterator."""

    def __init__(
        self,
        make: Callable[[int, int, int], Iterable[Any]],
        collate_fn: Callable[[Any], Any] | None,
        workers: Workers | None,
        parts: Parts,
        seed: int,
        marks: dict[int, Mark],
    ) -> None:
        lanes = parts.own_lanes()
        self.marks = {lane: marks.get(lane, Mark()) for lane in lanes}
        self.openings: dict[int, Sums] = {}
        self.findings: set[str] = set()
        self._identity = make, parts, seed, os.getpid()
        self._parts, self._collate = parts, SeededCollate(collate_fn, seed)
        self._collate_draws = collate_fn is not None
        count = min(workers.count if workers else 1, len(lanes))
        cuts = itertools.pairwise(n * len(lanes) // count for n in range(count + 1))
        self._readers = [
            StreamReader(make, collate_fn, parts, seed, {n: self.marks[n] for n in lanes[a:b]})
            for a, b in cuts
        ]
        self._team = Team(workers) if workers else None
        self._ordered: deque[int] = deque()
        self._next = parts.first_batch  # The first batch that can still be had.
        self._reading: int | None = None
        self._progress = [0]

    @property
    def is_slow_to_reopen(self) -> bool:
        return bool(self.findings) or not all(mark.stateful for mark in self.marks.values())

    def continues(self, make: object, parts: Parts, seed: int, batch: int) -> bool:
        return self._identity == (make, parts, seed, os.getpid()) and batch >= self._next

    @contextlib.contextmanager
    def reading(self, first: int, stop: float) -> Iterator[None]:
        """Let the workers begin, or without any, watch for a read that takes long."""
        if self._team:
            self._order(first, stop)
            yield
            return

        def describe(batch: int) -> str:
            return f"the loader to read {self._readers[0].describe(batch, self._progress[0])}"

        with watched(lambda: self._reading, describe):
            yield

    def get(self, batch: int, stop: float) -> Any:
        """Return this rank's share of a global batch, and read ahead, but not to `stop`."""
        if self._team is None:
            with borrowed_globals():
                self._reading = batch
                harvests = [self._readers[0].read(batch, allocate_private, self._progress)]
                self._reading = None
            self._note(harvests)
        else:
            while True:  # A skip may have passed over batches that were ordered.
                harvests = self._team.collect(number := self._ordered.popleft())
                self._note(harvests)
                self._order(max(batch, number + 1), stop)
                if number == batch:
                    break
        self._next = batch + 1
        pieces = [self._piece(harvests, batch, start) for start, _ in self._parts.pieces]
        return pieces if self._parts.layout.micro_batch_size else pieces[0]

    def close(self) -> None:
        if self._team:
            self._team.stop()

    def _order(self, first: int, stop: float) -> None:
        assert self._team is not None
        batch = max(first, self._ordered[-1] + 1) if self._ordered else first
        while len(self._ordered) < AHEAD and batch < stop:
            self._team.request(self._readers, batch)
            self._ordered.append(batch)
            batch += 1

    def _note(self, harvests: list[Harvest]) -> None:
        marks = {}
        for harvest in harvests:
            marks.update(harvest.marks)
            for lane in harvest.same_snapshots:
                marks[lane] = marks[lane]._replace(snapshots=self.marks[lane].snapshots)
            self.openings.update(harvest.openings)
            self.findings |= harvest.findings
        self.marks = marks  # A new dict, since positions refer to the old one.

    def _piece(self, harvests: list[Harvest], batch: int, start: int) -> Any:
        for harvest in harvests:
            if start in harvest.collated:
                return harvest.collated[start]
        samples = [sample for harvest in harvests for sample in harvest.loose.get(start, ())]
        with borrowed_globals() if self._collate_draws else contextlib.nullcontext():
            return self._collate(samples, batch, start, allocate_private)
