"""DistributedDataParallel with ordered sums and replicated buffers."""

# torch re-exports what this uses in a way that mypy does not follow.
# mypy: disable-error-code="attr-defined, name-defined"

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from tk_dist._group import Group, as_bytes, gather_objects, plain_tensors, size_of, wire_device
from tk_dist._sums.gradients import check_same_model, describe, is_sharded
from tk_dist._sums.overlap import lane_for


class Replicated(DistributedDataParallel):
    """DDP that copies rank 0's buffers when a training step ends, not when the next one starts.

    Training sees the same values either way, but between steps all ranks are now alike.
    """

    _alone = False  # While true, a forward pass involves no other rank.
    _own_hook: Callable[[dist.GradBucket], Future[Tensor]] | None = None

    def __init__(self, module: nn.Module, ordered: bool, **options: Any) -> None:
        self.__dict__["_ordered"] = ordered  # DDP's constructor may register a hook.
        super().__init__(module, **options)
        self.require_forward_param_sync = False
        self._attach()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach()  # A copy has a new reducer.

    def _attach(self) -> None:
        lane = lane_for(self.process_group, self.device) if self._ordered else None
        # The reducer is C++, so the garbage collector could not see a cycle through it.
        state = (weakref.proxy(self), lane)
        dist._register_comm_hook(self.reducer, state, _on_bucket)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not self._alone:
            return super().forward(*inputs, **kwargs)
        if self.device_ids:
            (inputs,), (kwargs,) = self.to_kwargs(inputs, kwargs, self.device_ids[0])
        return self.module(*inputs, **kwargs)

    def register_comm_hook(self, state: object, hook: Callable[..., Future[Tensor]]) -> None:
        if self._ordered:
            raise RuntimeError(
                "A communication hook would replace the ordered sums. "
                "Pass ordered=False to parallelize."
            )
        if self._own_hook is not None:
            raise RuntimeError("This model has a communication hook already; DDP takes only one.")
        self._check_comm_hook(hook)
        self._own_hook = functools.partial(hook, state)

    def join_hook(self, **kwargs: Any) -> Any:
        if not kwargs.get("divide_by_initial_world_size", True):
            raise ValueError(
                "parallelize always divides by the whole world size. "
                "For divide_by_initial_world_size=False, use DistributedDataParallel itself."
            )
        return super().join_hook(**kwargs)

    @torch._disable_dynamo
    def _end_step(self) -> None:
        if self.will_sync_module_buffers():
            self._sync_buffers()
        # A second forward pass before the next backward pass sets this again, as in stock DDP.
        self.require_forward_param_sync = False

    def _distributed_broadcast_coalesced(
        self, tensors: list[Tensor], buffer_size: int, authoritative_rank: int = 0
    ) -> None:
        # Through `.data`, so that a graph which saved a buffer can still run backward.
        aliases = [tensor.data for tensor in tensors]
        super()._distributed_broadcast_coalesced(aliases, buffer_size, authoritative_rank)


@torch._disable_dynamo  # For a backward pass that is started from compiled code.
def _on_bucket(state: tuple[Replicated, Any], bucket: dist.GradBucket) -> Future[Tensor]:
    model, lane = state
    # Ranks that have left a `join()` block mirror only stock DDP's collectives.
    if bucket.is_last() and not model._join_config.enable:
        torch.autograd.Variable._execution_engine.queue_callback(model._end_step)
    if model._own_hook is not None:
        return model._own_hook(bucket)
    if lane is not None:
        return lane.mean(bucket.buffer())  # type: ignore[no-any-return]
    gradients = bucket.buffer().mul_(1 / model.process_group.size())
    work = dist.all_reduce(gradients, group=model.process_group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]


def parallelize(model: nn.Module, *, ordered: bool = True, **ddp_options: Any) -> nn.Module:
    """Wrap `model` in `DistributedDataParallel`, from rank 0's weights. Call this on every rank.

    On one rank this returns the model itself. So it does, after copying rank 0's weights, if the
    model has nothing to train. Move the model to its device first. `ddp_options` go to DDP.

    With `ordered`, gradients are added in a fixed order. Stock DDP's order depends on its buckets,
    which it rearranges after the first step, so from three ranks up a restart changes the bits.

    Each backward pass that averages gradients also leaves rank 0's buffers on every rank. A forward
    pass under `no_grad` or `inference_mode` involves no other rank, so ranks may evaluate different
    numbers of batches, or none.

    Examples:
        >>> model = nn.Linear(2, 1)
        >>> parallelize(model) is model
        True
    """
    # A misspelt option should fail on a laptop too, not first on the cluster.
    inspect.signature(DistributedDataParallel).bind(model, **ddp_options)
    group = ddp_options.get("process_group")
    if size_of(group) == 1:
        return model
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError("This model is wrapped in DDP already. Pass unwrap(model).")
    if any(map(is_sharded, model.parameters())) and "device_mesh" not in ddp_options:
        raise ValueError(
            "This model is sharded, and FSDP2 averages its gradients. Use it as it is."
        )
    if any(parameter.requires_grad for parameter in model.parameters()):
        return Replicated(model, ordered, **ddp_options)
    _copy_from_first_rank([*model.parameters(), *model.buffers()], group)
    return model


@plain_tensors()
def _copy_from_first_rank(tensors: list[Tensor], group: Group) -> None:
    check_same_model(gather_objects(describe(tensors), group))
    for tensor in tensors:
        sent = tensor.to(wire_device(group, tensor.device)).contiguous()
        dist.broadcast(as_bytes(sent), group=group, group_src=0)
        tensor.copy_(sent)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside any DDP and `torch.compile` wrappers, in whatever order.

    A model's own attribute called `module` is no wrapper, and stays.

    Examples:
        >>> model = nn.Linear(2, 1)
        >>> unwrap(parallelize(model)) is model
        True
    """
    # The compiler is slow to import, and until someone has there is no compiled module.
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif compiler is not None and isinstance(model, compiler.OptimizedModule):
            model = model._orig_mod
        else:
            return model
