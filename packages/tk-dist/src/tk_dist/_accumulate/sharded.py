"""The part of a step that concerns DTensors."""

import warnings

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tk_dist._accumulate.fsdp import FsdpSums
from tk_dist._accumulate.plan import START, Plan
from tk_dist._meshes.dtensors import Layout, gradient_for, shard_of
from tk_dist._meshes.replicas import check_replicas
from tk_dist._sums.arithmetic import widen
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
        self._fsdp = FsdpSums(layout.units, plan)

    def start(self, index: int) -> None:
        """Runs before each micro-batch."""
        self._fsdp.start(self._plan.factors[index])

    def collect(self, index: int) -> None:
        """Runs after each micro-batch."""
        self._fsdp.collect()
        factor = self._plan.factors[index]
        for parameter, total in self._unique.items():
            grad, parameter.grad = parameter.grad, None
            if grad is not None and factor:
                grad = widen(shard_of(parameter, grad)) * factor
                self._unique[parameter] = grad if total is None else total.add_(grad)

    def finish(self) -> None:
        """Leave the step's mean in `.grad` of the parameters that are not in `summed`."""
        share = len(self._plan.indices)
        self._fsdp.finish()
        if self._fsdp.caveat and self._plan.indices[0] == 0 and self._first not in _told:
            _told[self._first] = True
            warnings.warn(
                f"The bits of this run depend on its number of ranks: {self._fsdp.caveat}. Change "
                "that, or always resume on the same mesh.",
                stacklevel=_USERS_LINE,
            )
        for parameter, total in self._unique.items():
            if total is not None:
                parameter.grad = gradient_for(parameter, total.div_(share).to(parameter.dtype))

    def drop(self) -> None:
        """Runs if the step is abandoned."""
        self._fsdp.drop()
