"""What the ranks agree on before a step: their shares, and each micro-batch's weight."""

import bisect
import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tk_dist._group import (
    Group,
    gather_counts,
    gather_objects,
    gather_rows,
    plain_tensors,
    rank_in,
    to_wire,
)
from tk_dist._sums.census import check_same_model, describe
from tk_dist._sums.tree import Bounds
from tk_dist._waiting.ranks import waiting

T = TypeVar("T")
Weight = float | Tensor

START = "the start of the accumulate loop"


@dataclass(frozen=True)
class Plan:
    """A step's gradient is the sum over all micro-batches of factor * gradient, over `count`."""

    group: Group
    bounds: Bounds
    counted: int  # Those whose weight is not 0.
    weighted: bool
    indices: range  # This rank's.
    factors: dict[int, float]  # By index: the weight over the mean weight, so 1 if all are equal.

    @property
    def size(self) -> int:
        return len(self.bounds) - 1

    @property
    def count(self) -> int:
        """The micro-batches on all ranks."""
        return self.bounds[-1]

    def require_equal_shares(self) -> None:
        shares = np.diff(self.bounds)
        if shares.min() < shares.max():
            sizes = [str(size) for size in range(1, self.count + 1) if self.count % size == 0]
            raise ValueError(
                "Each forward pass of this sharded model is a collective, so every rank needs the "
                f"same number of micro-batches, but the {self.size} ranks have {shares.tolist()}. "
                f"{self.count} micro-batches split evenly over these world sizes: "
                f"{', '.join(sizes)}."
            )


def make_plan(
    model: nn.Module, micro_batches: Sequence[T], weight: Callable[[T], Weight] | None, group: Group
) -> Plan:
    own = None if weight is None else [_one_number(weight(batch)) for batch in micro_batches]
    with waiting(START, group):
        settings = own is not None, describe(model.parameters())
        shares = gather_counts(len(micro_batches), settings, group, call=START)
        if shares is None:
            _explain(*zip(*gather_objects(settings, group, call=START), strict=True))
        if 0 in shares:
            raise ValueError(
                f"accumulate was given no micro-batches on rank {shares.index(0)}. A step needs at "
                f"least one for each of its {len(shares)} ranks, and this has {sum(shares)}."
            )
        bounds = (0, *itertools.accumulate(shares))
        count, indices = bounds[-1], range(*bounds[rank_in(group) :][:2])
        if own is None:
            return Plan(group, bounds, count, False, indices, dict.fromkeys(indices, 1.0))
        weights = _gather_weights(own, shares, group)

    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        rank = bisect.bisect(bounds, bad[0]) - 1
        raise ValueError(
            f"weight= gave {weights[bad[0]]} for micro-batch {bad[0]}, on rank {rank}. "
            "A weight must be a finite number, 0 or more, such as a count of target tokens."
        )
    total = math.fsum(weights.tolist())
    if total == 0 and indices[0] == 0:
        warnings.warn(
            "Every micro-batch of a step has weight 0, so that step has no gradients. "
            "If the batch does have targets, check weight=.",
            stacklevel=3,
        )
    factors = {i: float(weights[i]) * count / total if total else 0.0 for i in indices}
    return Plan(group, bounds, int(np.count_nonzero(weights)), True, indices, factors)


def _explain(weighted: Sequence[bool], models: Sequence[str]) -> NoReturn:
    if len(set(weighted)) > 1:
        raise ValueError(
            f"Rank {weighted.index(True)} passed weight= to accumulate, but rank "
            f"{weighted.index(False)} did not. Pass it on every rank."
        )
    check_same_model(models)
    raise AssertionError("The settings differ in neither.")


def _one_number(weight: object) -> Weight:
    if isinstance(weight, Tensor | np.ndarray) and math.prod(weight.shape) == 1:
        return torch.as_tensor(weight).detach().reshape(()).double()
    if isinstance(weight, numbers.Real):
        return float(weight)
    shape = f" of shape {list(weight.shape)}" if hasattr(weight, "shape") else ""
    raise TypeError(
        f"weight= must return one number for a micro-batch, but it returned a "
        f"{type(weight).__name__}{shape}. To count targets: (labels != -100).sum()."
    )


@plain_tensors()
def _gather_weights(own: Sequence[Weight], shares: Sequence[int], group: Group) -> np.ndarray:
    # Weights that were counted on a GPU are read together, since each read waits for it.
    tensors = [weight for weight in own if isinstance(weight, Tensor) and not weight.is_cpu]
    device = tensors[0].device if tensors else torch.device("cpu")
    values = torch.stack(
        [
            weight.to(device)
            if isinstance(weight, Tensor)
            else torch.full((), weight, dtype=torch.float64, device=device)
            for weight in [*own, *[0.0] * (max(shares) - len(own))]
        ]
    )
    rows = gather_rows(to_wire(values, group), group).cpu().numpy()
    return rows[np.arange(max(shares)) < np.array(shares)[:, None]]
