"""Makes each epoch's plan from a shuffle, from weights or from the user's own batches."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tk_data._base.messages import Messages
from tk_data._order.blocks import Laned
from tk_data._order.hashing import Indices, count_repeats, text_key, weighted
from tk_data._order.layout import Layout
from tk_data._order.orders import Listed, Order, Sequential, Shuffled
from tk_data._order.plan import Plan
from tk_data._reading.global_generators import GlobalSeeder, borrowed_globals
from tk_data._reading.own_generators import Generators
from tk_data._reading.stored import MixedDataset, StoredDataset
from tk_data._sources.lanes import Lanes
from tk_data._sources.mixture import Mixture, check_hidden_mixes

Batches = Callable[[int, int], Iterable[Iterable[int]]]


class Planner:
    def __init__(
        self,
        layout: Layout,
        shuffle: bool,
        weights: Any,
        batches: Batches | None,
        messages: Messages,
    ) -> None:
        if batches is not None and not callable(batches):
            raise TypeError(
                f"batches must be a function of (seed, epoch), not a {type(batches).__name__}."
            )
        if batches is not None and weights is not None:
            raise ValueError("weights and batches each choose the samples; pass only one of them.")
        self.layout, self.batches = layout, batches
        self._cumulative = None if weights is None else _cumulative(weights)
        self.shuffle = bool(shuffle) and weights is None and batches is None
        self.weights_checksum = 0 if self._cumulative is None else _checksum(self._cumulative)
        self.lanes = Lanes(layout.batch_size)
        self.mix: MixedDataset | None = None  # The dataset, if its sources are drawn from here.
        self.mixture = Mixture(layout, messages)
        self._searched: Any = None
        self._latest: Plan | None = None
        self._messages, self._checked = messages, False

    def check_length(self, length: int) -> None:
        if self._cumulative is not None and len(self._cumulative) != length:
            raise ValueError(
                f"There are {len(self._cumulative)} weights for {length} samples; "
                "give one for each sample."
            )

    def plan(self, seed: int, epoch: int, length: int) -> Plan:
        plan = self._latest
        if plan is None or (plan.seed, plan.epoch, plan.length) != (seed, epoch, length):
            plan = self._latest = self._make(seed, epoch, length)
        return plan

    def outline(self, seed: int, epoch: int, length: int) -> Plan:
        """Return a plan for counting batches only. Its order, which may be costly, is left out."""
        if self.batches is not None:
            return self.plan(seed, epoch, length)
        self.check_length(length)
        return Plan(self.layout, seed, epoch, length, Sequential())

    def forget(self) -> None:
        """Call `batches` again for the next plan, even if that is of the same epoch."""
        if self.batches is not None or self.lanes.blocks or self.mix is not None:
            self._latest = None

    def use(self, dataset: Any) -> None:
        if self.shuffle and self.lanes.use(dataset):
            self._latest = None
        is_free = self.batches is None and self._cumulative is None
        is_mix = is_free and isinstance(dataset, MixedDataset) and dataset._is_plain
        if (mix := dataset if is_mix else None) is not self.mix:
            self.mix, self._latest = mix, None

    def begin(self, dataset: Any, epoch: int, place: int) -> Any:
        """Prepare to read from a place of an epoch. Return the dataset that the plan indexes."""
        if self.mix is not None and self.mixture.follow(self.mix, epoch, place):
            self._latest = None
        indexed = dataset if self.mix is None else self.mix._joined
        if isinstance(indexed, StoredDataset):
            indexed._check()
        is_random = self.shuffle or self.batches is not None or self._cumulative is not None
        if is_random and dataset is not self._searched:
            self._searched = dataset
            check_hidden_mixes(indexed, self._messages)
        return indexed

    def _make(self, seed: int, epoch: int, length: int) -> Plan:
        self.check_length(length)
        if self.batches is not None:
            indices, edges = _call(self.batches, seed, epoch, length)
            checksum = _checksum(indices, edges)
            if not self._checked:
                self._checked = True
                self._check_repeatable(self.batches, seed, epoch, length, checksum)
            listed = Listed(indices, count_repeats(indices))
            return Plan(self.layout, seed, epoch, length, listed, edges, checksum)
        order: Order
        if self._cumulative is not None:
            order = Listed(*weighted(self._cumulative, seed, epoch))
        elif self.mix is not None:
            order = self.mixture.order(seed if self.shuffle else None, epoch)
        elif (blocks := self.lanes.blocks) and blocks.lanes and blocks.counts.sum() == length:
            order = Laned(blocks, self.lanes.period(seed, epoch), seed, epoch)
        else:
            order = Shuffled(length, seed, epoch) if self.shuffle else Sequential()
        return Plan(self.layout, seed, epoch, length, order)

    def _check_repeatable(
        self, batches: Batches, seed: int, epoch: int, length: int, checksum: int
    ) -> None:
        """Warn if `batches` draws from a generator of its own that it does not seed first."""
        generators = Generators(batches, "batches")
        if not generators.members:
            return
        with generators.preserved():
            again = _checksum(*_call(batches, seed, epoch, length))
        if again != checksum:
            paths = ", ".join(f"`{path.decode()}`" for path, _ in generators.members.values())
            self._messages.log(
                f"`batches` returned other lists when it was called again for epoch {epoch}, so "
                f"a resumed run would get other batches. It holds a random generator: {paths}. "
                "Seed that from the function's seed and epoch, or use the global generators.",
            )


def _call(batches: Batches, seed: int, epoch: int, length: int) -> tuple[Indices, Indices]:
    # Seeded, so that a function that shuffles with the global generators agrees on all ranks.
    with borrowed_globals():
        GlobalSeeder().seed(text_key("batches", seed, epoch))
        return _flatten(batches(seed, epoch), length)


def _checksum(*arrays: NDArray[Any]) -> int:
    """Return a positive number, so that 0 can stand for none."""
    crc = 0
    for array in arrays:
        crc = zlib.crc32(array.data, crc)
    return crc + 1


def _cumulative(weights: Any) -> NDArray[np.float64]:
    if isinstance(weights, torch.Tensor):
        weights = weights.detach().to("cpu", torch.float64).numpy()
    values = np.asarray(weights, np.float64)
    if values.ndim != 1:
        raise ValueError(f"weights must hold one number a sample, but has shape {values.shape}.")
    if len(values) >= 2**32:
        raise ValueError(f"There are {len(values)} weights; for 2**32 samples or more, use Mix.")
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(
            f"weights must be finite and not negative, but weights[{bad[0]}] is {values[bad[0]]}."
        )
    if not values.any():
        raise ValueError(f"All {len(values)} weights are zero; at least one must be positive.")
    scaled: NDArray[np.float64] = values / values.max()  # So that their sum cannot overflow.
    return np.cumsum(scaled, out=scaled)


def _flatten(batches: Iterable[Iterable[int]], length: int) -> tuple[Indices, Indices]:
    """Return the indices of the user's batches in one array, and the edges between batches."""
    arrays = []
    for number, batch in enumerate(batches):
        # A copy, since a generator may refill the list or array that it has just yielded.
        array = np.array(batch.tolist() if isinstance(batch, torch.Tensor) else batch)
        if array.ndim != 1 or not len(array) or array.dtype.kind not in "iu":
            raise ValueError(
                f"batches must return non-empty lists of integers, but batch {number} is {batch!r}."
            )
        if len(bad := array[(array < 0) | (array >= length)]):
            raise ValueError(
                f"Batch {number} from batches holds the index {bad[0]}, "
                f"but the dataset has {length} samples."
            )
        arrays.append(array.astype(np.int64))
    return np.concatenate([np.arange(0), *arrays]), np.cumsum([0, *map(len, arrays)])
