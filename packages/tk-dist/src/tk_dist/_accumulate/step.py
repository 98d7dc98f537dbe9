"""The sums of one step's micro-batches on this rank."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from tk_dist._accumulate.buffers import StepBuffers, Values
from tk_dist._accumulate.plan import Plan
from tk_dist._accumulate.sharded import Sharded
from tk_dist._group import plain_tensors
from tk_dist._meshes.dtensors import gradient_for, shard_of
from tk_dist._sums.arithmetic import add_any, widen
from tk_dist._sums.census import excuse, take_census
from tk_dist._sums.gradients import Gradients, mean_gradients
from tk_dist._sums.tree import Fold
from tk_dist._torch import add_each, scale_each

T = TypeVar("T")
Sums = tuple[Gradients, Values]


class Step:
    """Takes each micro-batch's gradients out of the model, and puts their mean back at the end."""

    @plain_tensors()
    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._plan = plan
        self._sharded = Sharded(model, plan)
        self._fold = Fold(plan.count, _add_sums)
        self._buffers = StepBuffers(model)
        self._before = {parameter: parameter.grad for parameter in model.parameters()}
        for parameter in self._before:
            parameter.grad = None

    def start(self, index: int) -> None:
        self._sharded.start(index)

    @plain_tensors()
    def collect(self, index: int) -> None:
        """Move a micro-batch's gradients and buffer updates from the model into the sums."""
        self._sharded.collect()
        factor = self._plan.factors[index]
        gradients, addresses = {}, set()
        for key, parameter in enumerate(self._sharded.summed):
            grad, parameter.grad = parameter.grad, None
            if grad is None or factor == 0:  # Multiplying by 0 would keep a NaN.
                continue
            grad = shard_of(parameter, grad)
            if grad.is_sparse:
                grad = grad.coalesce()
            elif grad.data_ptr() in addresses:
                grad = grad.clone()  # Autograd may hand two parameters views of one tensor.
            else:
                addresses.add(grad.data_ptr())
            gradients[key] = widen(grad)
        if factor != 1:
            _scale(gradients, factor)
        self._fold.push((index, index + 1), (gradients, self._buffers.take(keep=factor != 0)))

    @plain_tensors()
    def finish(self) -> None:
        plan, sharded = self._plan, self._sharded
        gradients, buffers = zip(*self._fold.values, strict=True)
        parameters = [shard_of(parameter, parameter) for parameter in sharded.summed]
        census = take_census(parameters, gradients, plan.group, flag=self._buffers.changed)
        if census.excused:
            raise RuntimeError(
                f"Ranks {census.excused} left the accumulate loop early, by a break or an "
                "exception, so this step has no gradients. Every rank must run the loop to its end."
            )
        means = mean_gradients(sharded.summed, gradients, census, plan.bounds, plan.group)
        if census.flag:
            self._buffers.finish(buffers, plan)
        sharded.finish()
        for key, mean in means.items():
            parameter = sharded.summed[key]
            parameter.grad = gradient_for(parameter, mean.to(parameter.dtype))
        for parameter, before in self._before.items():
            if before is not None:
                grad = parameter.grad
                parameter.grad = before if grad is None else add_any(before, grad)

    def tell_of_leaving(self) -> None:
        """Make `finish` raise on the other ranks."""
        excuse(len(self._sharded.summed), self._plan.group)

    @plain_tensors()
    def drop(self) -> None:
        self._sharded.drop()
        self._fold.values.clear()
        self._buffers.take(keep=False)
        for parameter, before in self._before.items():
            parameter.grad = before


def _scale(gradients: Gradients, factor: float) -> None:
    for key, grad in gradients.items():
        if grad.is_sparse:
            gradients[key] = (grad * factor).coalesce()
    # As pairs of reals, since a complex product would turn one infinite part into two NaNs.
    dense = [
        torch.view_as_real(grad) if grad.is_complex() else grad
        for grad in gradients.values()
        if not grad.is_sparse
    ]
    if dense:
        scale_each(dense, factor)


def _add_sums(left: Sums, right: Sums) -> Sums:
    _add_into(left[0], right[0])
    _add_into(left[1], right[1])
    return left


def _add_into(left: dict[T, Tensor], right: dict[T, Tensor]) -> None:
    targets, addends = [], []
    for key, value in right.items():
        if key not in left:
            left[key] = value
        elif value.is_sparse or left[key].is_sparse:
            left[key] = add_any(left[key], value)
        else:
            targets.append(left[key])
            addends.append(value)
    if targets:
        add_each(targets, addends)
