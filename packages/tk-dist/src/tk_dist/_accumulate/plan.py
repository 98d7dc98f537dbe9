"""What the ranks agree on before a step: their shares, and each micro-batch's weight."""

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tk_dist._group import (
    Group,
    all_same,
    gather_objects,
    gather_rows,
    plain_tensors,
    rank_in,
    size_of,
    to_wire,
)
from tk_dist._sums.census import check_same_model, describe
from tk_dist._waiting.ranks import waiting

T = TypeVar("T")
Weight = float | Tensor

START = "the start of the accumulate loop"


@dataclass(frozen=True)
class Plan:
    """A step's gradient is the sum over all micro-batches of factor * gradient, over `count`."""

    group: Group
    size: int  # Of the group.
    count: int  # Micro-batches on all ranks.
    counted: int  # Those whose weight is not 0.
    weighted: bool
    indices: range  # This rank's.
    factors: dict[int, float]  # By index: the weight over the mean weight, so 1 if all are equal.


def make_plan(
    model: nn.Module, micro_batches: Sequence[T], weight: Callable[[T], Weight] | None, group: Group
) -> Plan:
    share, size = len(micro_batches), size_of(group)
    count, first = share * size, share * rank_in(group)
    indices = range(first, first + share)
    own = None if weight is None else [_one_number(weight(batch)) for batch in micro_batches]
    with waiting(START, group):
        settings = share, own is not None, describe(model.parameters())
        if not all_same(settings, group, call=START):
            _explain(*zip(*gather_objects(settings, group, call=START), strict=True))
        if count == 0:
            raise ValueError("accumulate was given no micro-batches.")
        if own is None:
            return Plan(group, size, count, count, False, indices, dict.fromkeys(indices, 1.0))
        weights = _gather_weights(own, group)

    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"weight= gave {weights[bad[0]]} for micro-batch {bad[0]}, on rank {bad[0] // share}. "
            "A weight must be a finite number, 0 or more, such as a count of target tokens."
        )
    total = math.fsum(weights.tolist())
    if total == 0 and first == 0:
        warnings.warn(
            "Every micro-batch of a step has weight 0, so that step has no gradients. "
            "If the batch does have targets, check weight=.",
            stacklevel=3,
        )
    factors = {i: float(weights[i]) * count / total if total else 0.0 for i in indices}
    return Plan(group, size, count, int(np.count_nonzero(weights)), True, indices, factors)


def _explain(shares: Sequence[int], weighted: Sequence[bool], models: Sequence[str]) -> None:
    if len(set(shares)) > 1:
        count = sum(shares)
        sizes = [str(size) for size in range(1, count + 1) if count % size == 0]
        raise ValueError(
            f"accumulate needs the same number of micro-batches on every rank, but the "
            f"{len(shares)} ranks have {list(shares)}. {count} micro-batches split evenly over "
            f"these world sizes: {', '.join(sizes)}."
        )
    if len(set(weighted)) > 1:
        raise ValueError(
            f"Rank {weighted.index(True)} passed weight= to accumulate, but rank "
            f"{weighted.index(False)} did not. Pass it on every rank."
        )
    check_same_model(models)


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
def _gather_weights(own: Sequence[Weight], group: Group) -> np.ndarray:
    # Weights that were counted on a GPU are read together, since each read waits for it.
    tensors = [weight for weight in own if isinstance(weight, Tensor) and not weight.is_cpu]
    device = tensors[0].device if tensors else torch.device("cpu")
    values = torch.stack(
        [
            weight.to(device)
            if isinstance(weight, Tensor)
            else torch.full((), weight, dtype=torch.float64, device=device)
            for weight in own
        ]
    )
    return gather_rows(to_wire(values, group), group).cpu().numpy().ravel()
