"""Every private name of torch that tk-dist uses. A new torch release can break only this file."""

# torch re-exports what this uses in a way that mypy does not follow.
# mypy: disable-error-code="attr-defined, name-defined"

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """Like `torch.compiler.disable`, which would import the compiler at once."""
    return cast(F, torch._disable_dynamo(function))


def inside_compiled(model: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` wrapped, or None if `model` is no such wrapper."""
    # The compiler is slow to import, and no module is compiled until someone has imported it.
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    if compiler is not None and isinstance(model, compiler.OptimizedModule):
        return cast(nn.Module, model._orig_mod)
    return None


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own dict of buffers. Unlike `named_buffers`, it can be written to."""
    return module._buffers


def add_each(targets: list[Tensor], addends: list[Tensor]) -> None:
    torch._foreach_add_(targets, addends)


def scale_each(targets: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(targets, factor)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the backward pass that is running now ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: dist.ProcessGroup, device_type: str) -> timedelta:
    """Return the timeout of a gloo or NCCL group's collectives on that kind of device."""
    backend: Any = group._get_backend(torch.device(device_type))
    backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    return cast(timedelta, backend.options._timeout)


def abort_all_groups() -> None:
    dist.distributed_c10d._abort_process_group()


class ExtensibleDDP(DistributedDataParallel):
    """Stock DDP, with the access to its internals that a subclass needs."""

    @property
    def has_joined(self) -> bool:
        """Whether this model was used with `join()`."""
        return bool(self._join_config.enable)

    def before_forward(self) -> None:
        """Runs before DDP's own preparation for a forward pass."""

    def set_bucket_hook(self, state: object, hook: Callable[..., Any]) -> None:
        dist._register_comm_hook(self.reducer, state, hook)

    def check_comm_hook(self, hook: Callable[..., Any]) -> None:
        self._check_comm_hook(hook)

    def copy_buffers_from_rank_0(self) -> None:
        self._sync_buffers()

    @never_compiled
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self.before_forward()
        return super()._pre_forward(*inputs, **kwargs)

    def _distributed_broadcast_coalesced(
        self, tensors: list[Tensor], buffer_size: int, authoritative_rank: int = 0
    ) -> None:
        # Through `.data`, so that a graph which saved a buffer can still run backward.
        aliases = [tensor.data for tensor in tensors]
        super()._distributed_broadcast_coalesced(aliases, buffer_size, authoritative_rank)
