"""The part of a step that concerns DTensors."""

import sys

from torch import Tensor, nn

from tk_dist._accumulate.plan import Plan
from tk_dist._group import Group
from tk_dist._sums.gradients import is_sharded


def data_group(model: nn.Module, group: Group) -> Group:
    """Return the group of ranks that hold different data, given the caller's or DDP's."""
    return group


class Sharded:
    """Averages the gradients that FSDP2 reduces, and leaves the rest, `summed`, to the tree."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        if fsdp := sys.modules.get("torch.distributed.fsdp"):
            for module in model.modules():
                if isinstance(module, fsdp.FSDPModule):
                    module.reshard()  # After an evaluation its parameters are still unsharded.
        self._plan = plan
        self.summed = [parameter for parameter in model.parameters() if not is_sharded(parameter)]
        self._own = [parameter for parameter in model.parameters() if is_sharded(parameter)]
        if self._own and set(plan.factors.values()) != {1}:
            raise NotImplementedError("weight= does not work with FSDP2.")

    def local(self, tensor: Tensor) -> Tensor:
        """Return this rank's part of a parameter in `summed`, or of its gradient."""
        return tensor

    def like(self, parameter: Tensor, mean: Tensor) -> Tensor:
        """Return `mean`, the result for this rank's part, as a gradient for `parameter`."""
        return mean

    def start(self, index: int) -> None:
        """Runs before each micro-batch."""

    def collect(self, index: int) -> None:
        """Runs after each micro-batch."""

    def finish(self) -> None:
        """Leave the step's mean in `.grad` of the parameters that are not in `summed`."""
        for parameter in self._own:
            if parameter.grad is not None:
                # FSDP2 has added up this many means over the ranks.
                parameter.grad.div_(len(self._plan.indices))

    def drop(self) -> None:
        """Runs if the step is abandoned."""
