"""A rank's lanes of a stream while they are open, in its workers or in its own process."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tk_data._reading.collate import allocate_private
from tk_data._reading.global_generators import borrowed_globals
from tk_data._reading.reader import read_watched
from tk_data._stream.lane import Mark
from tk_data._stream.reader import LaneBatch, Parts, SeededCollate, StreamReader
from tk_data._workers.pool import AHEAD, WorkerGroup, Workers


class OpenLanes:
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
        self._openings: dict[int, bytes] = {}
        self.notices: set[str] = set()
        self._identity = make, parts, seed, os.getpid()
        self._parts, self._collate = parts, SeededCollate(collate_fn, seed)
        self._collate_draws = collate_fn is not None
        count = min(workers.count if workers else 1, len(lanes))
        cuts = itertools.pairwise(n * len(lanes) // count for n in range(count + 1))
        self._readers = [
            StreamReader(make, collate_fn, parts, seed, {n: self.marks[n] for n in lanes[a:b]})
            for a, b in cuts
        ]
        self._group = WorkerGroup(workers, self._readers) if workers else None
        self._requested: deque[int] = deque()
        self._next = parts.first_batch  # The first batch that can still be had.

    @property
    def is_slow_to_reopen(self) -> bool:
        return bool(self.notices - {"same epochs"}) or not all(
            mark.stateful for mark in self.marks.values()
        )

    def continues(self, make: object, parts: Parts, seed: int, batch: int) -> bool:
        return self._identity == (make, parts, seed, os.getpid()) and batch >= self._next

    def get(self, batch: int, stop: float) -> Any:
        """Return this rank's share of a global batch, and read ahead, but not to `stop`."""
        if self._group is None:
            with borrowed_globals():
                results = [read_watched(self._readers[0], batch)]
            self._note(results)
        else:
            while True:  # A skip may have passed over batches that were requested.
                number = self._requested.popleft()
                results = [self._group.collect(n, number) for n in range(len(self._readers))]
                self._note(results)
                self.request(max(batch, number + 1), stop)
                if number == batch:
                    break
        self._next = batch + 1
        pieces = [self._piece(results, batch, start) for start, _ in self._parts.pieces]
        return pieces if self._parts.layout.micro_batch_size else pieces[0]

    def close(self) -> None:
        if self._group:
            self._group.stop()

    def request(self, first: int, stop: float) -> None:
        """Ask the workers for the next batches."""
        batch = max(first, self._requested[-1] + 1) if self._requested else first
        while self._group and len(self._requested) < AHEAD and batch < stop:
            for number in range(len(self._readers)):
                self._group.request(number, batch)
            self._requested.append(batch)
            batch += 1

    def _note(self, results: list[LaneBatch]) -> None:
        marks = {}
        for result in results:
            marks.update(result.marks)
            for lane in result.same_snapshots:
                marks[lane] = marks[lane]._replace(snapshots=self.marks[lane].snapshots)
            self._openings.update(result.openings)
            self.notices |= result.notices
        self.marks = marks  # A new dict, since positions refer to the old one.
        if len(set(self._openings.values())) < len(self._openings):
            raise ValueError(
                "Two lanes of the Stream give the same samples, so batches would hold duplicates. "
                "`make(lane, lanes, epoch)` must return only that lane's part of the data, such as "
                "`files[lane::lanes]`."
            )

    def _piece(self, results: list[LaneBatch], batch: int, start: int) -> Any:
        for result in results:
            if start in result.collated:
                return result.collated[start]
        samples = [sample for result in results for sample in result.loose.get(start, ())]
        with borrowed_globals() if self._collate_draws else contextlib.nullcontext():
            return self._collate(samples, batch, start, allocate_private)
