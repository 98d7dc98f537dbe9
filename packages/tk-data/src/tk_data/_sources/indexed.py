"""The source for map-style datasets, whose samples are read by index."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tk_data._base.arguments import dataset_length, integer
from tk_data._base.messages import check_unchanged
from tk_data._base.search import Scanned
from tk_data._order.plan import Plan
from tk_data._reading.reader import Collate, Reader, identify
from tk_data._reading.stored import MixedDataset, StoredDataset
from tk_data._sources.contents import Contents
from tk_data._sources.mixture import Mixture, report_wrapped
from tk_data._sources.planner import Planner
from tk_data._sources.position import NO_BATCH, Items, Position, State, report_changes
from tk_data._sources.split import Split
from tk_data._workers.pool import Workers

_NO_MATCH = -1  # Equals no plan's checksum.
_READ_WRONGLY = (
    " If the files are as they were: release 0.2.0 read some layouts wrongly, as the changelog "
    "lists. To go on exactly, list only the files that it read, or finish the run with 0.2.0."
)


class _Detail(NamedTuple):
    """What a position in mid-epoch records of the epoch's plan. Each field is a key of a state."""

    epoch_length: int = 0  # The dataset's length when the plan was made; 0 if none was.
    iterating: int = 0  # An iteration is under way, and keeps that length if the dataset grows.
    samples: int = 0  # Of the epoch's order, delivered or skipped.
    offset: int = 0  # See `Plan`.
    batches_checksum: int = 0


class IndexedSource:
    def __init__(self, data: Any, collate_fn: Collate, planner: Planner, workers: Workers) -> None:
        self.dataset, self._collate_fn = data, collate_fn
        self._planner, self._workers, self._messages = planner, workers, workers.messages
        self._restored_length = 0  # The dataset's, from a restore in mid-loop until reading begins.
        self._scanned: Scanned = {}
        self._first_version = 3  # Of the run's states.
        length = dataset_length(data)
        if planner.batches is None:
            _check_drop_last(planner.outline(0, 0, length))
        self._mixture = Mixture(planner.layout)
        self._contents, self._split = Contents(), Split(data)

    @property
    def kind(self) -> str:
        return "another dataset" if self._mix is None else "a Mix"

    @contextlib.contextmanager
    def read(self, start: Position, last_step: int | None) -> Iterator[Items]:
        """Start reading, up to the epoch's end or `last_step`, whichever comes first."""
        self._split.check(self.dataset)
        self._check_growth()
        plan, start = self._outline(start)
        _check_drop_last(plan)
        dataset, plan = self._order(plan, (start.detail or _Detail()).samples)
        stop = max(start.batch, plan.count)
        if last_step is not None:
            stop = min(stop, start.batch + max(0, last_step - start.step))
        numbers = range(start.batch, stop)

        def before(batch: int, iterating: bool = True) -> Position:
            step, detail = start.step + batch - start.batch, _detail(plan, batch, iterating)
            return start._replace(batch=batch, step=step, detail=detail)

        def indices(batch: int) -> list[Any]:
            return [identify(dataset, index) for index in plan.indices(batch).tolist()]

        def items(shares: Iterator[Any]) -> Items:
            for number in filter(plan.has_share, numbers):
                yield next(shares), (before(number + 1), functools.partial(indices, number))
            if stop >= plan.count:
                yield NO_BATCH, (before(stop).next_epoch(), None)
            else:
                past = last_step is not None and start.step > last_step
                yield NO_BATCH, (start if past else before(stop, iterating=False), None)

        workers, batches = self._workers, filter(plan.has_share, numbers)
        reader = Reader(dataset, self._collate_fn, plan, workers.count, self._scanned)
        reading = workers.read(reader, batches) if workers.count else reader.read_here(batches)
        with reading as shares:
            yield items(shares)

    def skip(self, position: Position, count: int) -> Position:
        """Return the position `count` global batches later, with the same `step`."""
        plan, position = self._outline(position)
        batch = position.batch + count
        if batch <= plan.count:
            return position._replace(batch=batch, detail=_detail(plan, batch, iterating=False))
        while batch > plan.count:
            batch, position = batch - plan.count, position.next_epoch()
            plan, _ = self._outline(position)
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
        """Return where a new loop begins after one that was left at `position`."""
        if self._planner.shuffle or self._planner.is_listed:
            return position.next_epoch()
        return position._replace(batch=0, step=position.first_step, detail=None)

    def count(self, position: Position) -> int:
        """Return the number of batches that this rank gets in the whole epoch."""
        return self._outline(position)[0].count_shares()

    def save(self, position: Position) -> dict[str, Any]:
        return {
            "first_version": self._first_version,
            "dataset_length": len(self.dataset),
            "split": self._split.save(self.dataset),
            **self._planner.settings,
            **(position.detail or _Detail())._asdict(),
            **self._planner.save_blocks(self.dataset, position),
            **self._contents.save(self.dataset),
            **({} if self._mix is None else {"mix": self._mixture.save(self._mix)}),
        }

    def load(self, position: Position, state: State) -> Position:
        """Check `state` against the dataset, and return `position` with the source's part."""
        planner, length = self._planner, len(self.dataset)
        try:
            self._contents.check(self.dataset, state)
            phase = None if self._mix is None else self._mixture.parse(self._mix, state["mix"])
            fix = "Use the same data; if it grows during training, put it in the checkpoint too."
            check_unchanged("a dataset length of {}", state["dataset_length"], length, fix)
        except ValueError as error:
            if state["version"] < 3 and "files" in state:
                raise ValueError(f"{error}{_READ_WRONGLY}") from None
            raise
        first_version = integer("first_version", state.get("first_version", state["version"]))
        saved = {**planner.settings, **_Detail()._asdict(), **state}  # Version 1 lacks both.
        detail = _Detail(*(integer(name, saved[name]) for name in _Detail._fields))
        saved_size = integer("global_batch_size", saved["global_batch_size"], 1)
        if state["version"] == 1 and not saved["batches"]:
            detail = _Detail(samples=min(position.batch * saved_size, length))
        position = position._replace(detail=detail if any(detail) else None)
        is_listed = planner.batches is not None
        same_size = is_listed or saved_size == planner.layout.batch_size
        if (position.batch or detail.offset) and not (same_size and saved["batches"] == is_listed):
            position = position._replace(detail=detail._replace(batches_checksum=_NO_MATCH))
            # `batches` is called only when the loop begins, so its batch is found then.
            position = position if is_listed else self._outline(position)[1]
        self._first_version, planner.is_old_run = first_version, first_version < 3
        planner.forget()  # What `batches` depends on may be restored after the loader.
        if (blocks := planner.blocks(self.dataset)) and "lanes" in state:
            planner.load_blocks(blocks, position, state)
        elif saved["shuffle"] and planner.shuffle and (blocks or "lanes" in state):
            effect = f" The rest of epoch {position.epoch} will repeat and miss samples."
            self._messages.log(
                "Files is shuffled by blocks and other datasets by samples, and the loader's state "
                f"was saved with the other kind of order.{effect * bool(position.batch)}"
            )
        self._mixture.phase = phase
        self._split.load(self.dataset, state.get("split", {}))
        place = f"after sample {detail.samples} of epoch {position.epoch}"
        report_changes(self._messages, saved, planner.settings, place)
        self._restored_length = length if detail.iterating else 0
        return position

    @property
    def _mix(self) -> MixedDataset | None:
        """The dataset, if it is a mix whose sources the loader draws from itself."""
        is_mix = isinstance(self.dataset, MixedDataset) and self.dataset._is_plain
        return self.dataset if is_mix and not self._planner.is_listed else None

    def _order(self, plan: Plan, place: int) -> tuple[Any, Plan]:
        """Give a plan its order from a place on. Also return the dataset that the order indexes."""
        planner, mix = self._planner, self._mix
        dataset = self.dataset if mix is None else mix._joined
        if isinstance(dataset, StoredDataset):
            dataset._check()
        if planner.shuffle or planner.is_listed:
            report_wrapped(dataset, self._messages)
        if mix is None:
            return dataset, planner.with_order(plan, dataset)
        phase = self._mixture.follow(mix, plan.epoch, place, planner.is_old_run)
        order = phase.order(plan.seed if planner.shuffle else None, plan.epoch)
        return dataset, replace(plan, order=order)

    def _outline(self, position: Position) -> tuple[Plan, Position]:
        """Return the batches of the position's epoch, and the position in terms of those."""
        detail, length = position.detail or _Detail(), dataset_length(self.dataset)
        length = min(detail.epoch_length, length) if detail.iterating else length
        plan = self._planner.outline(position.seed, position.epoch, length)
        checksum = detail.batches_checksum
        changed = detail.epoch_length == length and checksum not in (0, _NO_MATCH, plan.checksum)
        if changed:
            self._messages.log(
                f"`batches` returns other lists for epoch {position.epoch} than when the loader's "
                f"state was saved. The epoch goes on after {detail.samples} samples, and repeats "
                "and misses some unless their order is the same. For an exact resume, `batches` "
                "must depend only on its seed and epoch."
            )
        if changed or checksum == _NO_MATCH:
            batch, offset = plan.locate(detail.samples)
            detail = detail._replace(offset=offset, batches_checksum=plan.checksum)
            position = position._replace(batch=batch, detail=detail)
        return replace(plan, offset=detail.offset), position

    def _check_growth(self) -> None:
        restored, self._restored_length = self._restored_length, 0
        if restored not in (0, length := len(self.dataset)):
            self._messages.log(
                f"The dataset's length went from {restored} to {length} after the loader was "
                "restored in the middle of an epoch. Code before an epoch's inner loop runs again "
                "after a resume, so change the dataset after the inner loop instead."
            )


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
