"""Makes each epoch's plan from a shuffle, from weights or from the user's own batches."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tk_data._base.arguments import integer
from tk_data._order.blocks import Blocks, Laned
from tk_data._order.hashing import Indices, text_key, weighted
from tk_data._order.layout import Layout
from tk_data._order.plan import Listed, Plan, Shuffled
from tk_data._reading.global_generators import borrowed_globals
from tk_data._reading.own_generators import Generators
from tk_data._reading.stored import StoredDataset
from tk_data._sources.position import Position

Batches = Callable[[int, int], Iterable[Iterable[int]]]


class Planner:
    def __init__(self, layout: Layout, shuffle: bool, weights: Any, batches: Batches | None):
        if batches is not None and not callable(batches):
            raise TypeError(
                f"batches must be a function of (seed, epoch), not a {type(batches).__name__}."
            )
        if batches is not None and weights is not None:
            raise ValueError("weights and batches each choose the samples; pass only one of them.")
        self.layout, self.batches = layout, batches
        self._cumulative = None if weights is None else _cumulative(weights)
        self.is_listed = batches is not None or weights is not None
        self.shuffle = bool(shuffle) and not self.is_listed
        self.settings = {
            "global_batch_size": layout.batch_size,
            "shuffle": self.shuffle,
            "weights": 0 if self._cumulative is None else _checksum(self._cumulative),
            "batches": batches is not None,
            "drop_last": bool(layout.drop_last),
            "pad": bool(layout.pad),
            "micro_batch_size": layout.micro_batch_size or 0,
        }
        self.is_old_run = False  # It began with a state below version 3, and keeps its orders.
        self._listed: dict[tuple[int, int, int], Plan] = {}  # The latest, as these are costly.
        self._blocks: Blocks | None = None
        # A shuffle by blocks depends on the batch size with which its epoch began.
        self._periods: dict[tuple[int, int], int] = {}

    def outline(self, seed: int, epoch: int, length: int) -> Plan:
        """Return a plan for counting batches. It has an order only if `batches` gives one."""
        if self._cumulative is not None and len(self._cumulative) != length:
            raise ValueError(
                f"There are {len(self._cumulative)} weights for {length} samples; "
                "give one for each sample."
            )
        if self.batches is None:
            return Plan(self.layout, seed, epoch, length)
        if (key := (seed, epoch, length)) not in self._listed:
            # Seeded, so that a function that shuffles agrees on all ranks, and after a restart.
            generators = Generators(None if self.is_old_run else self.batches, "batches")
            with borrowed_globals():
                generators.seed(text_key("batches", seed, epoch))
                indices, edges = _flatten(self.batches(seed, epoch), length)
            checksum = _checksum(indices, edges)
            self._listed = {key: Plan(self.layout, *key, Listed(indices), edges, checksum)}
        return self._listed[key]

    def with_order(self, plan: Plan, dataset: Any) -> Plan:
        key = seed, epoch, length = plan.seed, plan.epoch, plan.length
        if self._cumulative is not None:
            if key not in self._listed:
                draws = weighted(self._cumulative, seed, epoch)
                self._listed = {key: replace(plan, order=Listed(draws))}
            return replace(plan, order=self._listed[key].order)
        if (blocks := self.blocks(dataset)) and blocks.lanes and blocks.counts.sum() == length:
            return replace(plan, order=Laned(blocks, self._period(seed, epoch), seed, epoch))
        return replace(plan, order=Shuffled(length, seed, epoch)) if self.shuffle else plan

    def forget(self) -> None:
        """Call `batches` again for the next plan, even if that is of the same epoch."""
        if self.batches is not None:
            self._listed = {}

    def blocks(self, dataset: Any) -> Blocks | None:
        """Return how a dataset is shuffled by blocks. Data that is opened again stays as it was."""
        if not (self.shuffle and isinstance(dataset, StoredDataset) and (own := dataset._blocks)):
            return None
        if not (self._blocks and np.array_equal(own.counts, self._blocks.counts)):
            self._blocks = own.as_released() if self.is_old_run else own
        return self._blocks

    def save_blocks(self, dataset: Any, position: Position) -> dict[str, int]:
        period = self._period(position.seed, position.epoch)
        return blocks.save() | {"lane_period": period} if (blocks := self.blocks(dataset)) else {}

    def load_blocks(self, blocks: Blocks, position: Position, state: Mapping[str, Any]) -> None:
        period = integer("lane_period", state["lane_period"], 1)
        self._blocks, has_begun = blocks.as_saved(state), position.batch or state.get("samples")
        self._periods = {(position.seed, position.epoch): period} if has_begun else {}

    def _period(self, seed: int, epoch: int) -> int:
        return self._periods.get((seed, epoch), self.layout.batch_size)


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
        is_list = array.ndim == 1 and len(array) and array.dtype.kind in "iu"
        if not (is_list and 0 <= array.min() <= array.max() < length):
            raise ValueError(
                f"batches must return non-empty lists of indices from 0 to {length - 1}, but batch "
                f"{number} is {batch!r}."
            )
        arrays.append(array.astype(np.int64))
    return np.concatenate([np.arange(0), *arrays]), np.cumsum([0, *map(len, arrays)])
