"""Reads some lanes' part of each global batch, in a worker or in the training process."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tk_data._order.hashing import text_key
from tk_data._order.layout import Layout
from tk_data._reading.collate import Allocate, Collator
from tk_data._reading.global_generators import GlobalSeeder
from tk_data._reading.own_generators import Generators
from tk_data._reading.reader import add_context
from tk_data._stream.lane import OPENING, Lane, Mark
from tk_data._stream.maker import Maker


@dataclass(frozen=True, eq=False)
class Parts:
    """Which of each lane's samples make up each global batch, from `first_batch` on."""

    layout: Layout
    first_batch: int
    taken: tuple[int, ...]  # From each lane, before that batch.

    @functools.cached_property
    def pieces(self) -> list[tuple[int, int]]:
        return self.layout.own_pieces(self.layout.batch_size)

    def start(self, lane: int) -> int:
        """Return the first place of a lane's part in a global batch."""
        return lane * self.layout.batch_size // len(self.taken)

    def taken_before(self, lane: int, batch: int) -> int:
        size = self.start(lane + 1) - self.start(lane)
        return self.taken[lane] + (batch - self.first_batch) * size

    def own_lanes(self) -> list[int]:
        first, last = self.pieces[0][0], self.pieces[-1][1]
        lanes = range(len(self.taken))
        return [lane for lane in lanes if self.start(lane) < last and first < self.start(lane + 1)]


class LaneBatch(NamedTuple):
    """What one reader has for a batch. Pieces are named by their first place."""

    collated: dict[int, Any]
    loose: dict[int, list[Any]]  # The samples of pieces to which other readers add.
    marks: dict[int, Mark]
    same_snapshots: list[int]  # Lanes whose mark leaves out snapshots that were sent before.
    openings: dict[int, bytes]  # Digests of the first samples of lanes.
    notices: set[str]


class SeededCollate:
    def __init__(self, collate_fn: Callable[[Any], Any] | None, seed: int) -> None:
        self._collate_fn, self._seed = collate_fn, seed
        self._globals, self._generators = GlobalSeeder(), Generators(collate_fn, "collate_fn")

    def __call__(self, samples: list[Any], batch: int, start: int, allocate: Allocate) -> Any:
        """With a `collate_fn`, this reseeds the global generators."""
        try:
            if self._collate_fn is None:
                return Collator(len(samples), allocate).collate(samples)
            self._globals.seed(key := text_key("collate", self._seed, 0, batch, start))
            with self._generators.preserved():
                self._generators.seed(key)
                return self._collate_fn(samples)
        except Exception as error:
            add_context(error, f"collating batch {batch} of the Stream")
            raise


class StreamReader:
    """`marks` has an entry for each lane to read, and those are consecutive."""

    def __init__(
        self,
        make: Callable[[int, int, int], Iterable[Any]],
        collate_fn: Callable[[Any], Any] | None,
        parts: Parts,
        seed: int,
        marks: dict[int, Mark],
    ) -> None:
        self.dataset, self.collate_fn = make, collate_fn
        self._parts, self._seed, self._marks = parts, seed, marks
        self._needs_other = len(parts.own_lanes()) == 1 < len(parts.taken)

    @functools.cached_property
    def _tools(self) -> tuple[Maker, dict[int, Lane], SeededCollate]:
        """Made in the process that reads."""
        maker = Maker(self.dataset, len(self._parts.taken))
        lanes = {n: Lane(maker, n, self._seed, mark) for n, mark in self._marks.items()}
        return maker, lanes, SeededCollate(self.collate_fn, self._seed)

    def read(self, batch: int, allocate: Allocate, progress: Any) -> LaneBatch:
        """This reseeds the generators. `progress[0]` is the lane that it is at, plus 1."""
        (maker, lanes, collate), parts = self._tools, self._parts
        result = LaneBatch({}, {}, {}, [], {}, set())
        samples: list[Any] = []
        with maker.reading():
            for number, lane in lanes.items():
                progress[0], before = number + 1, lane.mark.snapshots
                samples += lane.take(*(parts.taken_before(number, b) for b in (batch, batch + 1)))
                result.marks[number] = lane.mark
                if before and before is lane.mark.snapshots:
                    result.marks[number] = lane.mark._replace(snapshots=())
                    result.same_snapshots.append(number)
                result.notices.update(lane.notices)
            checked = dict(lanes)
            if 0 in lane.openings and self._needs_other:
                # A rank with one lane has none to compare it with, so it opens another.
                self._needs_other, other = False, (number + 1) % len(parts.taken)
                checked[other] = Lane(maker, other, self._seed, Mark())
                checked[other].take(0, OPENING)
        result.openings.update(
            {n: one.openings[0] for n, one in checked.items() if 0 in one.openings}
        )
        progress[0], first = 0, parts.start(min(lanes))
        for start, stop in parts.pieces:
            found = samples[max(start - first, 0) : max(stop - first, 0)]
            if len(found) == stop - start:
                result.collated[start] = collate(found, batch, start, allocate)
            elif found:
                result.loose[start] = found
        return result

    def describe(self, batch: int, progress: int) -> str:
        at = f" (it is at lane {progress - 1})" if progress - 1 in self._marks else ""
        return f"batch {batch} of the Stream{at}"
