"""The part of a step that concerns DTensors."""

import warnings
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tk_dist._accumulate.fsdp import ExactUnit, Shared, StockUnit, UnitSums
from tk_dist._accumulate.plan import START, Plan
from tk_dist._group import all_reduce_in
from tk_dist._meshes.dtensors import Layout, gradient_for, shard_of
from tk_dist._meshes.replicas import check_replicas
from tk_dist._sums.arithmetic import widen
from tk_dist._torch import FsdpGroups, FsdpUnit
from tk_dist._waiting.ranks import waiting

_USERS_LINE = 5  # Frames from the warning in `finish` to the script's loop.

_told = WeakIdKeyDictionary()  # The first parameter of each model that has had its caveat.


class Sharded:
    """Averages the gradients that cannot go through the tree, and leaves it the rest, `summed`."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        layout = Layout(model, plan.group)
        if plan.size > 1:
            with waiting(START, plan.group):
                check_replicas(model, layout, plan.group, START, weighted=plan.weighted)
        if layout.units or layout.unique:
            plan.require_equal_shares()
        self._plan, self._first = plan, next(model.parameters(), None)
        self.summed = layout.replicated
        self._unique: dict[nn.Parameter, Tensor | None] = dict.fromkeys(layout.unique)
        self._shared = Shared(len(plan.indices), plan.weighted)
        self._units: list[UnitSums] = []
        for number, unit in enumerate(layout.units):
            if reason := _why_stock(unit):
                self._shared.caveat = f"FSDP2 adds this model's gradients itself, as {reason}"
            self._units.append((StockUnit if reason else ExactUnit)(self._shared, unit, number))

    def start(self, index: int) -> None:
        """Runs before each micro-batch."""
        self._shared.weight = self._plan.factors[index]
        for sums in self._units:
            sums.start()

    def collect(self) -> None:
        """Runs after each micro-batch."""
        for sums in self._units:
            sums.collect()
        for parameter, total in self._unique.items():
            grad, parameter.grad = parameter.grad, None
            if grad is not None and self._shared.weight:
                grad = widen(shard_of(parameter, grad)) * self._shared.weight
                self._unique[parameter] = grad if total is None else total.add_(grad)

    def finish(self) -> None:
        """Leave the step's mean in `.grad` of the parameters that are not in `summed`."""
        self._unhook()
        alike: dict[FsdpGroups, list[UnitSums]] = defaultdict(list)
        for sums in self._units:
            alike[sums.unit.groups].append(sums)
        for groups, units in alike.items():
            self._finish_units(groups, units)
        if self._shared.caveat and self._plan.indices[0] == 0 and self._first not in _told:
            _told[self._first] = True
            warnings.warn(
                f"The bits of this run depend on its number of ranks: {self._shared.caveat}. "
                "Change that, or always resume on the same mesh.",
                stacklevel=_USERS_LINE,
            )
        for parameter, total in self._unique.items():
            if total is not None:
                mean = total.div_(self._shared.share).to(parameter.dtype)
                parameter.grad = gradient_for(parameter, mean)

    def drop(self) -> None:
        """Runs if the step is abandoned."""
        self._unhook()
        for sums in self._units:
            sums.drop()

    def _finish_units(self, groups: FsdpGroups, units: list[UnitSums]) -> None:
        route = self._shared.routes[groups]
        used = [int(flag) for sums in units for flag in sums.used]
        votes = torch.tensor([route, -route, *used]).to(units[0].unit.device, non_blocking=True)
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

    def _unhook(self) -> None:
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
