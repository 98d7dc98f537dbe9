"""The source for map-style datasets, whose samples are read by index."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from tk_data._base.arguments import dataset_length, integer
from tk_data._base.messages import NEW_RUN, Messages
from tk_data._base.search import Scanned
from tk_data._order.plan import Plan
from tk_data._reading.reader import Reader
from tk_data._reading.stored import StoredDataset
from tk_data._sources.contents import Contents
from tk_data._sources.planner import Planner
from tk_data._sources.source import NO_BATCH, Items, Position, report_changes
from tk_data._sources.split import Split
from tk_data._workers.pool import Workers

_NO_MATCH = -1  # Equals no plan's checksum.
_READ_WRONGLY = (
    " If the files are as they were: release 0.2.0 read some layouts wrongly, as its successor's "
    "changelog lists, so its position means other samples now. Finish the run with 0.2.0, or fork."
)


class _Detail(NamedTuple):
    """What a position in mid-epoch records of the epoch's plan. Each field is a key of a state."""

    epoch_length: int = 0  # The dataset's length when the plan was made; 0 if none was.
    iterating: int = 0  # An iteration is under way, and keeps that length if the dataset grows.
    samples: int = 0  # Of the epoch's order, delivered or skipped.
    offset: int = 0  # See `Plan`.
    batches_checksum: int = 0


class IndexedSource:
    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any] | None,
        planner: Planner,
        workers: Workers | None,
        messages: Messages,
    ) -> None:
        self.dataset, self._collate_fn = dataset, collate_fn
        self._planner, self._workers, self._messages = planner, workers, messages
        self._restored: tuple[Position, int] | None = None  # With the dataset's length then.
        self._found: Contents | None = None
        self._scanned: Scanned = {}
        self._first_version = 3  # Of the run's states. Those below 3 keep their shuffle of shards.
        planner.check_length(length := dataset_length(dataset))
        if planner.batches is None:
            _check_drop_last(planner.outline(0, 0, length))
        self._split = Split(dataset)

    @contextlib.contextmanager
    def read(self, start: Position, last_step: int | None) -> Iterator[Items]:
        self._split.check(self.dataset)
        self._check_growth(start)
        self._planner.use(self.dataset)
        place = (start.detail or _Detail()).samples
        dataset = self._planner.begin(self.dataset, start.epoch, place)
        plan, start = self._plan(start, self._planner.plan)
        _check_drop_last(plan)
        stop = max(start.batch, plan.count)
        if last_step is not None:
            stop = min(stop, start.batch + max(0, last_step - start.step))
        numbers = range(start.batch, stop)

        def before(batch: int, iterating: bool = True) -> Position:
            step, detail = start.step + batch - start.batch, _detail(plan, batch, iterating)
            return start._replace(batch=batch, step=step, detail=detail)

        def items(shares: Iterator[Any]) -> Items:
            for number in filter(plan.has_share, numbers):
                identify = functools.partial(_identify, dataset, plan, number)
                yield next(shares), (before(number + 1), identify)
            if stop >= plan.count:
                yield NO_BATCH, (before(stop).next_epoch(), None)
            else:
                past = last_step is not None and start.step > last_step
                yield NO_BATCH, (start if past else before(stop, iterating=False), None)

        with self._shares(dataset, plan, numbers) as shares:
            yield items(shares)

    def skip(self, position: Position, count: int) -> Position:
        plan, position = self._plan(position, self._planner.outline)
        batch = position.batch + count
        if batch <= plan.count:
            return position._replace(batch=batch, detail=_detail(plan, batch, iterating=False))
        while batch > plan.count:
            batch, position = batch - plan.count, position.next_epoch()
            plan, _ = self._plan(position, self._planner.outline)
            if not plan.count:
                raise ValueError(f"Epoch {position.epoch} has no batches to skip.")
            if plan.edges is None:  # All epochs are equally long.
                epochs = (batch - 1) // plan.count
                batch -= epochs * plan.count
                position = position._replace(epoch=position.epoch + epochs)
        # The script may change what `batches` depends on before that epoch starts.
        self._planner.forget()
        return position._replace(batch=batch, detail=_Detail(samples=plan.samples_before(batch)))

    def restart(self, position: Position) -> Position:
        planner = self._planner
        if planner.shuffle or planner.weights_checksum or planner.batches:
            return position.next_epoch()
        return position._replace(batch=0, step=position.first_step, detail=None)

    def count(self, position: Position) -> int:
        return self._plan(position, self._planner.outline)[0].count_shares()

    def remaining(self, position: Position) -> int:
        plan, position = self._plan(position, self._planner.outline)
        return max(0, plan.count - position.batch)

    def save(self, position: Position) -> dict[str, Any]:
        self._planner.use(self.dataset)
        return {
            "first_version": self._first_version,
            "dataset_length": len(self.dataset),
            "split": self._split.save(self.dataset),
            **self._settings(),
            **(position.detail or _Detail())._asdict(),
            **self._planner.lanes.save(position),
            **self._contents().save(),
            **self._planner.mixture.save(self._planner.mix),
        }

    def load(self, position: Position, state: Mapping[str, Any]) -> Position:
        if "taken" in state:
            raise ValueError(
                f"The state was saved with a Stream, but this Loader has another dataset. {NEW_RUN}"
            )
        self._planner.use(self.dataset)
        try:
            self._contents().check(state)
            phase = self._planner.mixture.parse(self._planner.mix, state)
            if state["dataset_length"] != len(self.dataset):
                raise ValueError(
                    f"The state was saved with a dataset length of {state['dataset_length']}, but "
                    f"this Loader has {len(self.dataset)}. Use the same data; if it grows during "
                    f"training, put it in the checkpoint too. {NEW_RUN}"
                )
        except ValueError as error:
            if state["version"] < 3 and "files" in state:
                raise ValueError(f"{error}{_READ_WRONGLY}") from None
            raise
        first_version = integer("first_version", state.get("first_version", state["version"]))
        # Version 1 has no settings and no detail.
        saved = {**self._settings(), **_Detail()._asdict(), **state}
        saved_size = integer("global_batch_size", saved["global_batch_size"], 1)
        detail = _Detail(*(integer(name, saved[name]) for name in _Detail._fields))
        position = position._replace(detail=detail if any(detail) else None)

        self._planner.forget()
        try:
            if position.batch or detail.offset:
                position = self._fit(position, saved_size, bool(saved["batches"]))
            self._planner.lanes.load(position, state, first_version < 3, self._messages)
            self._planner.mixture.load(phase, first_version < 3)
        finally:
            # What `batches` depends on may be restored after the loader.
            self._planner.forget()
        place = f"after sample {(position.detail or _Detail()).samples} of epoch {position.epoch}"
        report_changes(self._messages, saved, self._settings(), place)
        self._split.load(self.dataset, state.get("split", {}))
        self._restored, self._first_version = (position, len(self.dataset)), first_version
        return position

    def _contents(self) -> Contents:
        if self._found is None or self._found.dataset is not self.dataset:
            self._found = Contents(self.dataset)
        return self._found

    def _settings(self) -> dict[str, Any]:
        planner, layout = self._planner, self._planner.layout
        return {
            "global_batch_size": layout.batch_size,
            "shuffle": planner.shuffle,
            "weights": planner.weights_checksum,
            "batches": planner.batches is not None,
            "drop_last": bool(layout.drop_last),
            "pad": bool(layout.pad),
            "micro_batch_size": layout.micro_batch_size or 0,
        }

    def _fit(self, position: Position, saved_size: int, saved_listed: bool) -> Position:
        """Express a saved position in this loader's batches, which may be of other sizes."""
        detail = position.detail or _Detail()
        listed = self._planner.batches is not None
        if saved_listed == listed and (listed or saved_size == self._planner.layout.batch_size):
            plan, fitted = self._plan(position, self._planner.outline)
            if fitted.batch > plan.count:
                raise ValueError(
                    f"The state is {position.batch} batches into epoch {position.epoch}, which has "
                    f"only {plan.count} here; use the drop_last and batches that it was saved with."
                )
            return position
        if not saved_listed:
            samples = position.batch * saved_size + detail.offset
            length = detail.epoch_length or len(self.dataset)
            detail = detail._replace(samples=min(samples, length))
        if listed:  # `_plan` finds the batch, once `batches` has been called for the loop.
            return position._replace(detail=detail._replace(batches_checksum=_NO_MATCH))
        plan = self._planner.outline(position.seed, position.epoch, self._length(detail))
        batch, offset = plan.locate(detail.samples)
        detail = detail._replace(offset=offset, batches_checksum=0)
        return position._replace(batch=batch, detail=detail)

    def _length(self, detail: _Detail) -> int:
        length = dataset_length(self.dataset)
        return min(detail.epoch_length, length) if detail.iterating else length

    def _plan(
        self, position: Position, make: Callable[[int, int, int], Plan]
    ) -> tuple[Plan, Position]:
        """Return the plan of the position's epoch, and the position in terms of that plan."""
        detail = position.detail or _Detail()
        self._planner.use(self.dataset)
        plan = make(position.seed, position.epoch, self._length(detail))
        offset, checksum = detail.offset, detail.batches_checksum
        same_data = detail.epoch_length == plan.length
        changed = same_data and checksum not in (0, _NO_MATCH, plan.checksum)
        if changed:
            self._messages.log(
                f"`batches` returns other lists for epoch {position.epoch} than when the loader's "
                f"state was saved. The epoch goes on after {detail.samples} samples, and repeats "
                "and misses some unless their order is the same. For an exact resume, `batches` "
                "must depend only on its seed and epoch."
            )
        if changed or checksum == _NO_MATCH:
            batch, offset = plan.locate(detail.samples)
            position = position._replace(batch=batch)
        return replace(plan, offset=offset), position

    def _check_growth(self, start: Position) -> None:
        restored, self._restored = self._restored, None
        if restored is None or restored[0] != start or not (start.detail or _Detail()).iterating:
            return
        if (length := len(self.dataset)) != restored[1]:
            self._messages.log(
                f"The dataset's length went from {restored[1]} to {length} after the loader was "
                f"restored in the middle of epoch {start.epoch}. Code before an epoch's inner loop "
                "runs again after a resume, so change the dataset after the inner loop instead.",
            )

    def _shares(
        self, dataset: Any, plan: Plan, numbers: range
    ) -> AbstractContextManager[Iterator[Any]]:
        if not numbers:
            return contextlib.nullcontext(iter(()))
        workers = self._workers.count if self._workers else 0
        reader = Reader(dataset, self._collate_fn, plan, workers, self._scanned)
        batches = filter(plan.has_share, numbers)
        return self._workers.read(reader, batches) if self._workers else reader.read_here(batches)


def _identify(dataset: Any, plan: Plan, batch: int) -> list[Any]:
    indices = [index for piece in plan.share(batch) for index in piece.indices.tolist()]
    return list(map(dataset._identify, indices)) if isinstance(dataset, StoredDataset) else indices


def _detail(plan: Plan, batch: int, iterating: bool) -> _Detail | None:
    if not (batch or plan.offset):
        return None
    samples = plan.samples_before(batch)
    return _Detail(plan.length, int(iterating), samples, plan.offset, plan.checksum)


def _check_drop_last(plan: Plan) -> None:
    samples = plan.length if plan.edges is None else plan.edges[-1]
    if samples and not replace(plan, offset=0).count:
        raise ValueError(
            f"drop_last leaves no batch of global_batch_size={plan.layout.batch_size} from "
            f"{samples} samples; use a smaller batch, or drop_last=False."
        )
