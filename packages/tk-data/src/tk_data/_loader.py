"""The loader: its arguments, and how its position moves."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from tk_data._base.ahead import on_delivery, wait_for_caller
from tk_data._base.arguments import integer, rank_and_world_size
from tk_data._base.messages import Messages, check_unchanged
from tk_data._common.groups import place_in
from tk_data._cursor import Cursor, Kind, Loop
from tk_data._datasets.stream import Stream
from tk_data._device.transfer import Transfer, resolve_device
from tk_data._order.layout import Layout
from tk_data._sources.indexed import IndexedSource
from tk_data._sources.planner import Batches, Planner
from tk_data._sources.position import NO_BATCH, Identify, Position
from tk_data._stream.source import ENDLESS, StreamSource, reshard_state
from tk_data._workers.pool import Workers

_VERSION = 3
_KEYS_OF_VERSION_1 = ("seed", "epoch", "batch", "step", "dataset_length", "global_batch_size")

_Bookmark = tuple[Loop, Position, bool]  # Also whether that loop was under way.
_Skips = dict[int, int]  # The numbers of batches to skip, by step.


class Loader:
    """Batches of a dataset, which resume exactly on any number of workers or ranks.

    An epoch's order depends only on the seed and the epoch. Each rank gets a consecutive share of
    each global batch. Python's, NumPy's and torch's global generators, and those that the dataset
    holds, are seeded for each sample from the seed, the epoch and its index, and are put back
    afterwards. A sample is read on one torch thread. A batch is never overwritten
    while something refers to it.

    Finishing a `for batch in loader` loop moves `epoch` on. After a `break`, the next such loop
    has a new order, as with `DataLoader`; `steps` keeps the position instead. A peek before the
    restore changes nothing. No method is a collective.

    Args:
        dataset: Has `__len__`, and `__getitem__` or `__getitems__`, or is a `Stream`.
        global_batch_size: The samples in one step, over all ranks.
        shuffle: Use a new order in each epoch.
        seed: The same on all ranks. The default is 0 without `shuffle` or `weights`. With either,
            it is `torch.initial_seed()` in a single process, and several ranks must be given one.
        num_workers: Processes that read ahead. With 0, samples are read when they are asked for.
        device: Move each batch there, as `to_device` does. To a GPU, it goes through pinned memory
            on a side stream, one batch ahead.
        collate_fn: Makes a batch of a list of samples; `default_collate` by default.
        drop_last: Leave out an epoch's last global batch if it is short.
        pad: Repeat the fewest samples of a short global batch that make all shares equal. On by
            default with `shuffle`, `weights`, `batches` or `micro_batch_size`. Without it each
            sample comes exactly once, and a rank whose share is empty gets no batch.
        weights: One for each sample. An epoch is then `len(dataset)` draws with replacement.
        batches: A function of `(seed, epoch)` that returns the epoch's global batches, as lists
            of indices of any length. They are used in that order.
        micro_batch_size: Yield lists of micro-batches of this size, each of which is the same on
            any number of ranks up to their count; the ranks' lists may differ in length by one. A
            short global batch gives as many, but smaller.
        rank: Defaults to the process group's.
        world_size: Defaults to the process group's.
        group: In place of those two, the ranks that get different data, such as
            `mesh["dp"].get_group()`. Tensor- and pipeline-parallel peers then get the same batches.
        timeout: Seconds to wait for a batch from the workers, before a `TimeoutError` that names
            the sample. With or without it, a wait of over a minute is logged.

    Examples:
        >>> loader = Loader(range(5), 2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = Loader(range(5), 2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed), resumed.epoch
        ([tensor([2, 3]), tensor([4])], 1)
    """

    # A Checkpointer reads these, to refuse a model that is split over ranks with different data.
    _in_subgroup = False
    _without_group: tuple[str, ...] = ()
    _any_rank_will_do = True  # Each rank's state has the position, whatever else differs.

    def __init__(
        self,
        dataset: Any,
        global_batch_size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        num_workers: int = 0,
        device: torch.device | str | int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        pad: bool | None = None,
        weights: ArrayLike | torch.Tensor | None = None,
        batches: Batches | None = None,
        micro_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        timeout: float | None = None,
    ) -> None:
        self._device = resolve_device(device)
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
            raise ValueError(f"timeout must be above 0 seconds, not {timeout!r}; None is no limit.")
        size = integer("global_batch_size", global_batch_size, 1)
        if micro_batch_size is not None:
            micro_batch_size = integer("micro_batch_size", micro_batch_size, 1)
        all_ranks = rank is None and world_size is None and group is None
        rank, world_size = rank_and_world_size(rank, world_size, group)
        self._without_group = ("Loader()",) if all_ranks and world_size > 1 else ()
        self._in_subgroup = place_in(group) is not None
        self._messages = Messages(rank)
        num_workers = integer("num_workers", num_workers, 0)
        workers = Workers(num_workers, self._device, timeout or math.inf, self._messages)
        is_stream = isinstance(dataset, Stream)
        by_index = bool(shuffle) or weights is not None or batches is not None
        if pad is None:
            pad = by_index or is_stream or micro_batch_size is not None
        layout = Layout(size, micro_batch_size, pad, drop_last, rank, world_size)
        self._source: IndexedSource | StreamSource
        if is_stream:
            if by_index:
                raise ValueError(
                    "shuffle, weights and batches choose samples by index, which a Stream lacks. "
                    "Leave them out, and shuffle inside `make`, by its epoch."
                )
            self._source = StreamSource(dataset, collate_fn, layout, workers)
            # With this method, a checkpoint keeps every rank's state. Others need only one.
            self.reshard_state = reshard_state
        else:
            planner = Planner(layout, shuffle, weights, batches)
            self._source = IndexedSource(dataset, collate_fn, planner, workers)

        self._seed_given = seed is not None
        if seed is None and (shuffle or weights is not None):
            # Peers outside the group must get the same batches, so they count too.
            if (ranks := world_size if group is None else dist.get_world_size()) > 1:
                raise ValueError(
                    f"{ranks} ranks must agree on the order, so pass the same seed= to each."
                )
            seed = torch.initial_seed()
        start = Position(0 if seed is None else integer("seed", seed))
        self._cursor = Cursor(start, self._source.restart, self._messages)
        self._restores = 0  # Counts those that moved the position.
        self._skips: _Skips = {}  # Never changed in place, since a loop compares it with its own.
        # Reading without workers sets the thread count, which also stops MKL from choosing its
        # own. Set it for every loader, or the model's bits could depend on the number of workers.
        torch.set_num_threads(torch.get_num_threads())

    @property
    def dataset(self) -> Any:
        """The dataset. Each iteration sees it as it is when that iteration starts."""
        return self._source.dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        if _lanes(dataset) != _lanes(self.dataset):
            raise TypeError("A Stream can change places only with a Stream of as many lanes.")
        self._source.dataset = dataset

    @property
    def epoch(self) -> int:
        """The epoch that is under way or comes next, from 0."""
        wait_for_caller()
        return self._cursor.loop.position.epoch

    @property
    def step(self) -> int:
        """The number of global batches delivered to the caller, over all epochs."""
        wait_for_caller()
        return self._cursor.loop.position.step

    @property
    def batch(self) -> int:
        """The batches delivered in this epoch, so `enumerate(loader, loader.batch)` resumes."""
        wait_for_caller()
        loop = self._cursor.loop
        position = self._cursor.resume_point(loop) if loop.kind is Kind.BARE else loop.position
        return position.step - position.first_step

    @property
    def indices(self) -> list[Any] | None:
        """The dataset indices of the batch that the loop holds, on this rank, in one list.

        For a `Mix`, they are pairs of a source's name and its index. They are `None` for a
        `Stream`, and before the first batch.
        """
        wait_for_caller()
        return identify() if (identify := self._cursor.loop.identify) else None

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in the whole of the current epoch."""
        return self._source.count(self._cursor.loop.position)

    def __iter__(self) -> Iterator[Any]:
        """Return the rest of the current epoch."""
        wait_for_caller()
        loop = self._cursor.open(Kind.BARE if self._cursor.yielded_epoch is None else Kind.EPOCH)
        batches = self._iterate(loop, None)
        next(batches)  # Starts the workers.
        return batches

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epochs that are left below `n`; iterate over the loader once for each.

        A state saved at an epoch's last batch resumes with that epoch and no batches, so that the
        code after the inner loop still runs. A `break` from the inner loop moves on to the next
        epoch too.
        """
        n = integer("n", n, 0)
        if isinstance(self._source, StreamSource):
            raise TypeError(ENDLESS)
        wait_for_caller()
        self._cursor.undo_peeks()
        try:
            while (epoch := self.epoch) < n:
                restores, self._cursor.yielded_epoch = self._restores, epoch
                yield epoch
                if self.epoch == epoch and self._restores == restores:
                    self._cursor.end_epoch()
        finally:
            self._cursor.yielded_epoch = None

    def steps(self, n: int | None = None) -> Iterator[Any]:
        """Yield batches, across epochs, until `step` is `n`, or for ever if `n` is `None`.

        Leaving early keeps the position, so this is also the way to read a second loader.

        Examples:
            >>> [batch.tolist() for batch in Loader(range(3), 2).steps(3)]
            [[0, 1], [2], [0, 1]]
            >>> others = Loader(range(2), 1).steps()
            >>> [(a.item(), b.item()) for a, b in zip(Loader(range(3), 1), others)]
            [(0, 0), (1, 1), (2, 0)]
        """
        n = None if n is None else integer("n", n, 0)
        wait_for_caller()
        batches = self._iterate(self._cursor.open(Kind.ENDLESS if n is None else Kind.STEPS), n)
        next(batches)
        yield from batches

    def skip(self, count: int, *, at_step: int) -> None:
        """Leave out the `count` global batches that would come once `step` is `at_step`.

        This acts once in a run, however often it is called, so a script can call it in every
        attempt, before or after it restores. Call it on all ranks. Skipped batches are not read
        and do not count in `step`. They may reach into later epochs. It takes constant time, but
        for one call of `batches` for each epoch that it passes. A `Stream` has to read them.

        Examples:
            >>> loader = Loader(range(5), 1)
            >>> loader.skip(4, at_step=2)
            >>> [batch.item() for batch in loader.steps(4)], loader.epoch
            ([0, 1, 1, 2], 1)
        """
        wait_for_caller()
        self._skips = self._skips | {integer("at_step", at_step, 0): integer("count", count, 0)}

    def state_dict(self) -> dict[str, Any]:
        """Return the position and the settings, as a few numbers that all ranks share.

        With a `Stream`, it also has the positions of this rank's lanes. Only then does the loader
        have `reshard_state(states, rank, world_size)`, which joins the states of all ranks.
        """
        wait_for_caller()
        position = self._cursor.resume_point(self._cursor.loop)
        return {
            "version": _VERSION,
            **{name: getattr(position, name) for name in Position._fields[:-1]},
            "skips": [[at, n] for at, n in self._open_skips(position) if at >= position.step],
            **self._source.save(position),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with its seed, and read none of the samples before it.

        The number of workers and ranks may differ. With another global batch size, it logs a
        warning and goes on at the same sample of the same epoch. It also warns if an argument that
        decides the batches has changed. A loop that is under way continues from the new position.

        Raises:
            ValueError: If the dataset's length or files differ. The loader is then unchanged.
                Another split of the data is refused when the next loop begins.
        """
        wait_for_caller()
        position, skips = _parse(state)
        kind = "a Stream" if "taken" in state else "a Mix" if "mix" in state else "another dataset"
        check_unchanged("{}", kind, self._source.kind)
        position = self._source.load(position, state)
        before = self._cursor.loop.position
        if self._seed_given and position.seed != before.seed:
            self._messages.log(
                f"The loader goes on with the saved seed {position.seed}, not {before.seed}."
            )
        self._skips = skips | self._skips  # What this script has asked for stays.
        self._restores += position != before
        self._cursor.move_to(position)

    def _on_checkpoint(self, name: str, event: str, step: int) -> None:
        """A Checkpointer calls this and the next three methods."""
        if event in ("start", "resume", "fork"):
            self._cursor.undo_peeks()
        else:
            self._cursor.note_step(step, is_save=event == "save")

    def _bookmark(self) -> _Bookmark:
        loop = self._cursor.loop
        return loop, self._cursor.resume_point(loop), loop.is_partial and loop.is_open

    def _has_left_epoch(self, bookmark: _Bookmark) -> bool:
        """Tell whether a `for batch in loader` that was under way then has ended its epoch."""
        loop, position, was_open = bookmark
        has_ended = loop.outcome.finished or self._cursor.resume_point(loop) is not loop.position
        return was_open and position.batch > 0 and has_ended

    @contextlib.contextmanager
    def _rewound_to(self, bookmark: _Bookmark) -> Iterator[None]:
        """Make `state_dict` that of a bookmark, or of the end of the loop that was open then."""
        (loop, position, _), cursor, current = bookmark, self._cursor, self._cursor.loop
        try:
            cursor.move_to(
                cursor.resume_point(loop) if self._has_left_epoch(bookmark) else position
            )
            yield
        finally:
            cursor.loop = current

    def _iterate(self, loop: Loop, last_step: int | None) -> Generator[Any, None, None]:
        """Yield `None` once reading has begun, and then the loop's batches.

        The source is started again for each epoch, and after each restore and each skip.
        """
        here, restores, begun = loop.start, self._restores, False
        one_epoch = loop.is_partial
        try:
            while True:
                if restores != self._restores:
                    here = loop.start = loop.undo_to = self._cursor.loop.position
                start, restores, skips = here, self._restores, self._skips
                skip_step, skip_count = self._next_skip(here, last_step)
                deliver = functools.partial(self._deliver, loop, restores, skips)
                with (
                    self._source.read(here, skip_step if skip_count else last_step) as items,
                    contextlib.closing(Transfer(self._device).deliver(items)) as batches,
                ):
                    if not begun:
                        begun = True
                        yield None
                    while (restores, skips) == (self._restores, self._skips):
                        batch, (after, identify) = next(batches)
                        if batch is NO_BATCH:
                            break
                        here = after
                        on_delivery(functools.partial(deliver, here, identify))
                        yield batch
                        del batch  # Frees its shared memory for the batch that is requested next.
                wait_for_caller()
                if (restores, skips) != (self._restores, self._skips):
                    continue
                here = after
                is_last = one_epoch or (last_step is not None and here.step >= last_step)
                if not (is_last or start.batch) and here == start.next_epoch():
                    raise ValueError(f"Epoch {start.epoch} has no batches for `steps` to yield.")
                if skip_count and here.epoch == start.epoch:
                    here = self._source.skip(here, skip_count)._replace(skipped_at=here.step)
                    if here.epoch == start.epoch:
                        continue
                self._cursor.advance(loop, here, loop.identify)
                if is_last:
                    loop.outcome.finished = True
                    return
        finally:
            self._cursor.close(loop)

    def _open_skips(self, position: Position) -> list[tuple[int, int]]:
        """Return the steps and counts of the skips that have not been applied, in order."""
        return [(at, n) for at, n in sorted(self._skips.items()) if n and at > position.skipped_at]

    def _next_skip(self, position: Position, last_step: int | None) -> tuple[int, int]:
        """Return the step and count of the next skip before `last_step`; the count may be 0."""
        for step, count in self._open_skips(position):
            if step < position.step:
                self._messages.log(
                    f"skip({count}, at_step={step}) has no effect: the loader passed that step "
                    f"without skipping. Roll the run back to a checkpoint at or before step {step}."
                )
            elif last_step is None or step < last_step:
                return step, count
        return 0, 0

    def _deliver(
        self, loop: Loop, restores: int, skips: _Skips, position: Position, identify: Identify
    ) -> None:
        """Adopt the position of a batch that the caller gets. `prefetch` may have read it early."""
        is_skipped = skips != self._skips and any(
            loop.position.step <= step < position.step for step, _ in self._open_skips(position)
        )
        if is_skipped or restores != self._restores:
            raise RuntimeError(
                f"The loader was {'told to skip' if is_skipped else 'restored'} after prefetch had "
                "read ahead; call prefetch again."
            )
        self._cursor.advance(loop, position, identify)


def _lanes(dataset: Any) -> int:
    return dataset._lanes if isinstance(dataset, Stream) else 0


def _parse(state: Mapping[str, Any]) -> tuple[Position, _Skips]:
    """Return the position in a state, less the source's part, and the skips still to come."""
    if state.get("version", _VERSION) not in (1, 2, _VERSION):
        raise ValueError(
            f"This Loader state has version {state['version']}, but this release of tk-data "
            f"reads versions 1 to {_VERSION}; use the release that saved it."
        )
    if missing := [name for name in ("version", *_KEYS_OF_VERSION_1) if name not in state]:
        raise ValueError(f"This is not the state of a Loader: it lacks {missing}.")
    seed = integer("seed", state["seed"])
    epoch, batch, step = (integer(name, state[name], 0) for name in ("epoch", "batch", "step"))
    saved = {"skipped_at": -1, "first_step": step - batch, "left_at": 0, "skips": [], **state}
    skipped_at, first, left_at = (integer(name, saved[name]) for name in Position._fields[4:7])
    skips = {integer("skips", at, 0): integer("skips", count, 0) for at, count in saved["skips"]}
    return Position(seed, epoch, batch, step, skipped_at, min(max(first, 0), step), left_at), skips
