"""FSDP2's gradients during one step of `accumulate`."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

from tk_dist._accumulate.fsdp_units import ExactUnit, Shared, StockUnit, UnitSums
from tk_dist._accumulate.plan import Plan
from tk_dist._group import all_reduce_in
from tk_dist._torch import FsdpUnit


class FsdpSums:
    """The gradient sums of all of a model's units."""

    def __init__(self, units: list[FsdpUnit], plan: Plan) -> None:
        self._shared = shared = Shared(len(plan.indices), plan.weighted)
        self._units: list[UnitSums] = []
        self._alike: dict[Any, list[UnitSums]] = defaultdict(list)  # By their process groups.
        for number, unit in enumerate(units):
            if reason := _why_stock(unit):
                shared.caveat = f"FSDP2 adds this model's gradients itself, as {reason}"
            self._units.append((StockUnit if reason else ExactUnit)(shared, unit, number))
            self._alike[unit.groups].append(self._units[-1])

    @property
    def caveat(self) -> str:
        """Why this step's bits depend on the number of ranks, if they do."""
        return self._shared.caveat

    def start(self, weight: float) -> None:
        """Start a micro-batch whose gradient counts `weight` times."""
        self._shared.weight = weight
        for sums in self._units:
            sums.start()

    def collect(self) -> None:
        for sums in self._units:
            sums.collect()

    def finish(self) -> None:
        """Set each sharded gradient to its mean over the micro-batches of its unit's ranks."""
        self._stop()
        for groups, units in self._alike.items():
            route, device = self._shared.routes[groups], units[0].unit.device
            used = [int(flag) for sums in units for flag in sums.used]
            votes = torch.tensor([route, -route, *used]).to(device, non_blocking=True)
            for group in filter(None, groups):
                all_reduce_in(group, votes, dist.ReduceOp.MAX)
            highest, lowest, *used = votes.tolist()
            if highest != -lowest:
                raise RuntimeError(
                    "The ranks ran different FSDP2 modules, or ran them in another order, so FSDP2 "
                    "has mixed their weights. Experts that only some ranks use need one unit: call "
                    "fully_shard on the layer that holds them, and not on each."
                )
            flags = iter(used)
            for sums in units:
                sums.finish([bool(next(flags)) for _ in sums.used])

    def drop(self) -> None:
        self._stop()
        for sums in self._units:
            sums.drop()

    def _stop(self) -> None:
        for sums in self._units:
            sums.unit.unhook()
        self._shared.wait_for_exchange()


def _why_stock(unit: FsdpUnit) -> str | None:
    """Return why a unit's sums must be left to FSDP2, if they must."""
    if unit.has_all_reduce_hook:
        return "it has an all-reduce hook"
    if any(one.sharded.is_complex() for one in unit.parameters):
        return "it has complex weights"
    if any(one.has_unreduced_gradient for one in unit.parameters):
        return "it has unreduced gradients from before the loop"
    return None
