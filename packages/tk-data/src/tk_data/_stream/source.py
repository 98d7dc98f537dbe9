"""The source for a `Stream`. It has one endless epoch, and each rank knows only its own lanes."""

import contextlib
import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import default_collate

from tk_data._base.arguments import integer
from tk_data._base.messages import check_unchanged
from tk_data._order.layout import Layout
from tk_data._reading.reader import Collate
from tk_data._sources.position import NO_BATCH, Items, Position, State, report_changes
from tk_data._stream.lane import SAME_EPOCHS, Mark, Marks, Snapshot
from tk_data._stream.reader import OpenLanes, Parts
from tk_data._workers.pool import Workers

ENDLESS = (
    "A Loader over a Stream never ends, so it has no length and no epochs; use loader.steps(n)."
)


class StreamSource:
    """A position's detail is its `Parts` and its lanes' marks, which lag behind after a skip."""

    kind = "a Stream"

    def __init__(self, stream: Any, collate_fn: Collate, layout: Layout, workers: Workers) -> None:
        if stream._lanes > (size := layout.batch_size):
            raise ValueError(
                f"lanes={stream._lanes} is more than global_batch_size={size}, but each lane must "
                "fill a part of every batch; use fewer lanes."
            )
        if layout.world_size > size:
            raise ValueError(f"global_batch_size={size} leaves some of the ranks without a sample.")
        self.dataset, self._layout = stream, layout
        self._collate_fn = None if collate_fn is default_collate else collate_fn
        self._workers, self._messages = workers, workers.messages
        self._kept: OpenLanes | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}

    @contextlib.contextmanager
    def read(self, start: Position, last_step: int | None) -> Iterator[Items]:
        parts, marks = self._detail(start)
        stop = math.inf if last_step is None else start.batch + last_step - start.step
        make, kept, self._kept = self.dataset._make, self._kept, None
        if kept and not kept.continues(make, parts, start.batch):
            kept.close()
            kept = None
        lanes = kept or OpenLanes(make, self._collate_fn, self._workers, parts, marks)
        is_intact = False  # A read that is cut short leaves the lanes at unknown places.

        def items(position: Position) -> Items:
            nonlocal is_intact
            while (batch := position.batch) < stop:
                is_intact = False
                held = [lanes.get(batch, stop)]
                is_intact, detail = True, (parts, lanes.marks)
                for notice in lanes.notices:
                    self._messages.log(notice, on_any_rank=notice != SAME_EPOCHS)
                position = position._replace(batch=batch + 1, step=position.step + 1, detail=detail)
                yield held.pop(), (position, None)
            yield NO_BATCH, (position, None)

        try:
            lanes.request(start.batch, stop)
            is_intact = True
            yield items(start)
        finally:
            # Kept open, or each `steps` loop would read the lanes' epochs again.
            is_stateful = all(mark.stateful for mark in lanes.marks.values())
            would_replay = lanes.notices - {SAME_EPOCHS} or not is_stateful
            if is_intact and would_replay and self._kept is None:
                self._kept = lanes
            else:
                lanes.close()

    def skip(self, position: Position, count: int) -> Position:
        return position._replace(batch=position.batch + count)

    def restart(self, position: Position) -> Position:
        return position

    def count(self, position: Position) -> int:
        raise TypeError(ENDLESS)

    def save(self, position: Position) -> dict[str, Any]:
        parts, marks = self._detail(position)
        taken = [parts.taken_before(lane, position.batch) for lane in range(len(parts.taken))]
        return {
            "dataset_length": 0,
            **self._settings(),
            "taken": taken,
            "marks": {str(lane): _encode(mark) for lane, mark in marks.items()},
        }

    def load(self, position: Position, state: State) -> Position:
        taken = tuple(integer("taken", count, 0) for count in state["taken"])
        check_unchanged("lanes={}", len(taken), self.dataset._lanes, "Use the same lanes.")
        parts, saved = Parts(self._layout, position.seed, position.batch, taken), state["marks"]
        own = parts.own_lanes()
        marks = {lane: _decode(saved[str(lane)]) for lane in own if str(lane) in saved}
        report_changes(self._messages, state, self._settings(), "at each lane's next sample")
        replayed = sum(taken[lane] for lane in own if lane not in marks)
        if replayed := replayed + sum(mark.samples for mark in marks.values() if not mark.stateful):
            self._messages.log(
                f"The Stream resumes by replay: this rank reads {replayed:,} samples again. To "
                "resume quickly, give its iterable state_dict and load_state_dict and, without a "
                "Checkpointer, join the states of all ranks with `loader.reshard_state`.",
                on_any_rank=len(marks) < len(own),
            )
        return position._replace(detail=(parts, marks))

    def _detail(self, position: Position) -> tuple[Parts, Marks]:
        first = Parts(self._layout, position.seed, 0, (0,) * self.dataset._lanes)
        return position.detail or (first, {})

    def _settings(self) -> dict[str, int]:
        size, micro = self._layout.batch_size, self._layout.micro_batch_size
        return {"global_batch_size": size, "micro_batch_size": micro or 0}


def reshard_state(states: Sequence[State], rank: int, world_size: int) -> dict[str, Any]:
    """Join the states of all ranks into one, which loads on any rank of any world size."""
    marks = {lane: mark for state in states for lane, mark in state.get("marks", {}).items()}
    return {**states[0], "marks": marks}


def _encode(mark: Mark) -> dict[str, Any]:
    snapshots = [
        snapshot._asdict() | {"sums": list(snapshot.sums), "state": pickle.loads(snapshot.state)}
        for snapshot in mark.snapshots
    ]
    return mark._asdict() | {"sums": list(mark.sums), "snapshots": snapshots}


def _decode(saved: State) -> Mark:
    snapshots = tuple(
        Snapshot(one["samples"], tuple(one["sums"]), one["due"], pickle.dumps(one["state"]))
        for one in saved["snapshots"]
    )
    taken, epoch, samples = (integer(name, saved[name], 0) for name in Mark._fields[:3])
    return Mark(taken, epoch, samples, tuple(saved["sums"]), bool(saved["stateful"]), snapshots)
