"""The loader: its arguments, and how its position moves."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from numpy.typing import ArrayLike

from tk_data._base.ahead import on_delivery, wait_for_caller
from tk_data._base.arguments import dataset_length, integer, rank_and_world_size
from tk_data._device.transfer import Transfer, resolve_device
from tk_data._order.plan import Layout, Plan
from tk_data._reading.reader import Reader
from tk_data._sources.planner import Batches, Planner
from tk_data._sources.position import Position, from_state, to_state
from tk_data._workers.pool import Workers

logger = logging.getLogger("tk.data")


class Loader:
    """Batches of a map-style dataset, which resume exactly on any number of workers or ranks.

    An epoch's order depends only on the seed and the epoch. Each global batch is cut into
    consecutive shares, in rank order. While a sample is read, Python's, NumPy's and torch's CPU
    generators follow the seed, the epoch and its index, and torch has one thread. The caller's own
    generators are left as they were. A batch is never overwritten while something refers to it.

    Finishing an iteration moves `epoch` on. After an abandoned one, the next starts where that one
    started. No method is a collective call.

    Args:
        dataset: Has `__len__`, and `__getitem__` or `__getitems__`.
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
            any number of ranks. A short global batch gives as many, but smaller.
        rank: Defaults to the process group's.
        world_size: Defaults to the process group's.

    Attributes:
        dataset: The dataset. Each `iter()` sees it as it is then.

    Examples:
        >>> loader = Loader(range(5), 2)
        >>> next(iter(loader))
        tensor([0, 1])
        >>> resumed = Loader(range(5), 2)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> list(resumed), resumed.epoch
        ([tensor([2, 3]), tensor([4])], 1)
    """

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
    ) -> None:
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._device = resolve_device(device)
        num_workers = integer("num_workers", num_workers, 0)
        self._workers = Workers(num_workers, self._device) if num_workers else None

        size = integer("global_batch_size", global_batch_size, 1)
        if micro_batch_size is not None:
            micro_batch_size = integer("micro_batch_size", micro_batch_size, 1)
        rank, world_size = rank_and_world_size(rank, world_size)
        self._random = bool(shuffle) or weights is not None or batches is not None
        if pad is None:
            pad = self._random or micro_batch_size is not None
        layout = Layout(size, micro_batch_size, pad, drop_last, rank, world_size)
        self._planner = Planner(layout, shuffle, weights, batches)
        self._planner.check_length(length := dataset_length(dataset))
        if drop_last and batches is None and length < size:
            warnings.warn(
                f"drop_last leaves no batch of global_batch_size={size} from {length} samples.",
                stacklevel=2,
            )

        self._seed_given = seed is not None
        if seed is None and (shuffle or weights is not None):
            if world_size > 1:
                raise ValueError(
                    f"{world_size} ranks must agree on the order, so pass the same seed= to each."
                )
            seed = torch.initial_seed()
        # What a save records, and where the next iteration starts.
        self._handed = self._start = Position(0 if seed is None else integer("seed", seed))
        self._jumps = 0  # Counts the restores that moved the position.
        # Setting the count, as reading without workers does, also stops MKL from choosing its own.
        # Do it for every loader, or the model's bits could depend on the number of workers.
        torch.set_num_threads(torch.get_num_threads())

    @property
    def epoch(self) -> int:
        """The epoch that is under way or comes next, from 0."""
        wait_for_caller()
        return self._handed.epoch

    @property
    def step(self) -> int:
        """The number of global batches handed to the caller, over all epochs."""
        wait_for_caller()
        return self._handed.step

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in the whole of the current epoch."""
        return self._plan(self._handed).count_shares()

    def __iter__(self) -> Iterator[Any]:
        """Return the rest of the current epoch."""
        self._rewind()
        batches = self._iterate(None)
        next(batches)  # Starts the workers.
        return batches

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epochs that are left below `n`; iterate over the loader once for each.

        It moves on after a `break` from the inner loop too. A state saved at an epoch's last batch
        resumes with that epoch and no batches, so that what follows the inner loop still runs.
        """
        n = integer("n", n, 0)
        while (epoch := self.epoch) < n:
            jumps = self._jumps
            yield epoch
            if self.epoch == epoch and self._jumps == jumps:
                self._handed = self._start = self._handed.next_epoch()

    def steps(self, n: int) -> Iterator[Any]:
        """Yield batches, across epochs, until `step` is `n`. Leaving early keeps the position.

        Examples:
            >>> [batch.tolist() for batch in Loader(range(3), 2).steps(3)]
            [[0, 1], [2], [0, 1]]
        """
        n = integer("n", n, 0)
        self._rewind()
        while True:
            if self.step < n and not self._plan(self._start).count:
                raise ValueError(f"Epoch {self.epoch} has no batches, so step {n} never comes.")
            batches = self._iterate(n)
            next(batches)
            yield from batches
            if self.step >= n:
                return

    def state_dict(self) -> dict[str, Any]:
        """Return the position, as a few integers that are the same on all ranks."""
        wait_for_caller()
        return to_state(self._handed, len(self.dataset), self._planner.layout.batch_size)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with its seed, and read none of the samples before it.

        The number of workers and ranks may differ. An iteration that is under way follows.

        Raises:
            ValueError: If the dataset's length or the global batch size differs.
        """
        wait_for_caller()
        position = from_state(state, len(self.dataset), self._planner.layout.batch_size)
        if position.batch and position.batch > (count := self._plan(position).count):
            raise ValueError(
                f"The state is {position.batch} batches into epoch {position.epoch}, which has "
                f"only {count} here; use the drop_last and batches that it was saved with."
            )
        if self._seed_given and position.seed != self._handed.seed:
            logger.warning(
                "The loader goes on with the saved seed %d, not %d.",
                position.seed,
                self._handed.seed,
            )
        self._jumps += position != self._handed
        self._handed = self._start = position

    def _plan(self, position: Position) -> Plan:
        return self._planner.plan(position.seed, position.epoch, dataset_length(self.dataset))

    def _rewind(self) -> None:
        wait_for_caller()
        if self._random and (replayed := self._handed.batch - self._start.batch) > 1:
            warnings.warn(
                f"An iteration was left after {replayed} batches of epoch {self._start.epoch}, so "
                "they now come again. Loop over loader.epochs(n) to move on after a break, or "
                "over loader.steps(n) to keep the position.",
                stacklevel=3,
            )
        self._handed = self._start

    def _iterate(self, last_step: int | None) -> Generator[Any, None, None]:
        """Yield `None` once reading has begun, then batches to the epoch's end or `last_step`."""
        begun = False
        while True:
            start, jumps = self._start, self._jumps
            plan = self._plan(start)
            stop = max(start.batch, plan.count)
            if last_step is not None:
                stop = min(stop, start.batch + max(0, last_step - start.step))
            numbers = range(start.batch, stop)
            with (
                contextlib.closing(self._read(plan, numbers)) as shares,
                contextlib.closing(Transfer(self._device).deliver(shares)) as batches,
            ):
                if not begun:
                    begun = True
                    yield None
                for number in filter(plan.has_share, numbers):
                    if self._jumps != jumps:
                        break
                    batch, handed = next(batches), start.at(number + 1)
                    again = start if last_step is None else handed
                    on_delivery(functools.partial(self._hand_over, handed, again, jumps))
                    yield batch
                    del batch  # Or its slot would stay lent while the next is ordered.
                wait_for_caller()
                if self._jumps == jumps:
                    end = start.at(stop)
                    self._handed = self._start = end.next_epoch() if stop >= plan.count else end
                    return

    def _hand_over(self, handed: Position, start: Position, jumps: int) -> None:
        if jumps != self._jumps:
            raise RuntimeError(
                "The loader was restored after prefetch had read ahead; call prefetch again."
            )
        self._handed, self._start = handed, start

    def _read(self, plan: Plan, numbers: range) -> Generator[Any, None, None]:
        if self._workers:
            return self._workers.read(self.dataset, self._collate_fn, plan, numbers)
        reader = Reader(self.dataset, self._collate_fn, plan)
        return (reader.read_here(number) for number in filter(plan.has_share, numbers))
