"""The part of a step that concerns DTensors."""

from torch import Tensor, nn

from tk_dist._accumulate.fsdp import FsdpSums
from tk_dist._accumulate.plan import START, Plan
from tk_dist._accumulate.replicas import check_once
from tk_dist._sums.dtensors import Layout, gradient_for, shard_of
from tk_dist._sums.ordered import widen
from tk_dist._waiting.ranks import waiting


class Sharded:
    """Averages the gradients that cannot go through the tree, and leaves it the rest, `summed`."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        layout = Layout(model, plan.group)
        if plan.size > 1:
            with waiting(START, plan.group):
                check_once(model, layout.units, plan.group)
        self._plan = plan
        self.summed = layout.replicated
        self._unique: dict[nn.Parameter, Tensor | None] = dict.fromkeys(layout.unique)
        self._fsdp = FsdpSums(layout.units, plan.weighted)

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
        self._fsdp.finish(share)
        for parameter, total in self._unique.items():
            if total is not None:
                parameter.grad = gradient_for(parameter, total.div_(share).to(parameter.dtype))

    def drop(self) -> None:
        """Runs if the step is abandoned."""
        self._fsdp.drop()
