"""Every private name of torch that tk-dist uses. A new torch release can break only this file."""

# torch re-exports what this uses in a way that mypy does not follow.
# mypy: disable-error-code="attr-defined, name-defined"

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """Like `torch.compiler.disable`, which would import the compiler at once."""
    return cast(F, torch._disable_dynamo(function))


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Have `torch.compile` take this dimension's length as a variable."""
    torch._dynamo.mark_dynamic(tensor, dim)


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own dict of buffers. Unlike `named_buffers`, it can be written to."""
    return module._buffers


def add_each(targets: list[Tensor], addends: list[Tensor]) -> None:
    torch._foreach_add_(targets, addends)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def scale_each(targets: list[Tensor], factor: float) -> None:
    torch._foreach_mul_(targets, factor)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the backward pass that is running now ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def exchange_on_gpu(
    gives: list[tuple[int, Tensor]], gets: list[tuple[int, Tensor]], group: Any, device: Any
) -> None:
    """Like `batch_isend_irecv`, whose checks take several times as long as the launch.

    As one batch, these run on NCCL's own stream, in line with all other collectives.
    """
    group._start_coalescing(device)
    for peer, tensor in gives:
        group.send([tensor], peer, 0)
    for peer, tensor in gets:
        group.recv([tensor], peer, 0)
    group._end_coalescing(device).wait()


def timeout_of(group: dist.ProcessGroup, device_type: str) -> timedelta:
    """Return the timeout of a gloo or NCCL group's collectives on that kind of device."""
    backend: Any = group._get_backend(torch.device(device_type))
    backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG=DETAIL.
    return cast(timedelta, backend.options._timeout)


def abort_all_groups() -> None:
    dist.distributed_c10d._abort_process_group()


def write_count(tensor: Tensor) -> int:
    """Return how often a tensor has been written in place."""
    return tensor._version


class _IdleReducer:
    """Stands in for DDP's reducer, which averages only in passes that it was prepared for."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def prepare_for_backward(self, outputs: object) -> None:
        pass


@contextlib.contextmanager
def never_syncing(wrapper: DistributedDataParallel) -> Iterator[None]:
    """Like `no_sync`, which a pipeline schedule bypasses in its last backward pass."""
    reducer, wrapper.reducer = wrapper.reducer, cast(Any, _IdleReducer(wrapper.reducer))
    try:
        with wrapper.no_sync():
            yield
    finally:
        wrapper.reducer = reducer


class ExtensibleDDP(DistributedDataParallel):
    """Stock DDP, with the access to its internals that a subclass needs."""

    @property
    def has_joined(self) -> bool:
        """Whether this model was used with `join()`."""
        return bool(self._join_config.enable)

    def before_forward(self) -> None:
        """Runs before DDP's own preparation for a forward pass."""

    def free_buckets(self) -> None:
        """Free DDP's reducer, whose buckets are as large as the gradients."""
        self.reducer = self.logger = None  # type: ignore[assignment]

    def make_buckets(self) -> None:
        """Undo `free_buckets`. It involves no other rank."""
        parameters, sparse = self._build_params_for_reducer()
        names = self._build_debug_param_to_name_mapping(parameters)
        self._ddp_init_helper(parameters, sparse, names, self.static_graph)
        if self.static_graph:
            self.reducer._set_static_graph()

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


def chunk_cat(tensors: list[Tensor], chunks: int) -> Tensor:
    """Return a matrix whose row r has chunk r of each tensor, cut and padded as FSDP2 does it."""
    return torch._chunk_cat(tensors, 0, chunks)


class FsdpParameter:
    """One parameter of an `FsdpUnit`."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.sharded: nn.Parameter = inner.sharded_param
        self.shard_dim: int = inner.fsdp_placement.dim
        self.shard_shape: torch.Size = inner.sharded_size
        self.padded_length: int = inner.padded_sharded_param_size.numel()
        # From torch 2.16, FSDP2 has no place for `held_gradient` but the gradient of `gathered`.
        self._has_place = "unsharded_accumulated_grad" in vars(inner)
        self._held: Tensor | None = None

    @property
    def gathered(self) -> nn.Parameter | None:
        """What forward and backward use, or None if the unit has never run."""
        return getattr(self._inner, "_unsharded_param", None)

    @property
    def held_gradient(self) -> Tensor | None:
        """What FSDP2 has accumulated while it was told not to reduce."""
        return self._inner.unsharded_accumulated_grad if self._has_place else self._held

    @held_gradient.setter
    def held_gradient(self, gradient: Tensor | None) -> None:
        if self._has_place:
            self._inner.unsharded_accumulated_grad = gradient
        else:
            self._held = gradient

    def release_gradient(self) -> None:
        """Put `held_gradient` where FSDP2 will reduce it."""
        gathered: Any = self.gathered
        if (held := self._held) is not None:
            gathered.grad, self._held = held.to(gathered.grad_dtype or held.dtype), None

    @property
    def has_unreduced_gradient(self) -> bool:
        return self.held_gradient is not None or getattr(self.gathered, "grad", None) is not None

    def hold_gradient(self, factor: float) -> None:
        """Move the gradient of `gathered`, if it has one, to `held_gradient`, times `factor`."""
        gathered: Any = self.gathered
        grad, gathered.grad = gathered.grad, None
        if grad is not None:
            grad = grad.to(self.reduce_dtype or grad.dtype)
            grad = grad if factor == 1 else grad * factor
            held = self.held_gradient
            self.held_gradient = grad if held is None else held.add_(grad)

    @property
    def reduce_dtype(self) -> torch.dtype | None:
        return cast(torch.dtype | None, self._inner.reduce_dtype)

    def plain_gradient(self) -> Tensor:
        """Return the gradient of `gathered`; under tensor parallelism, this rank's part of it."""
        return cast(Tensor, self._inner.unsharded_grad_data)

    def as_dtensor(self, shard: Tensor) -> Tensor:
        return cast(Tensor, self._inner.to_sharded_dtensor(shard))


class FsdpGroups(NamedTuple):
    shards: dist.ProcessGroup | None
    replicas: dist.ProcessGroup | None


class FsdpUnit:
    """The parameters that FSDP2 gathers together and reduces together."""

    def __init__(self, state: Any, inner: Any) -> None:
        self.key = id(inner)  # `fully_shard([a, b])` gives two modules one unit.
        self._state, self._inner, mesh = state, inner, inner.mesh_info
        self.device: torch.device = inner.device
        self.groups = FsdpGroups(
            getattr(mesh, "shard_process_group", None),
            getattr(mesh, "replicate_process_group", None),
        )
        self.parameters = [FsdpParameter(parameter) for parameter in inner.fsdp_params]
        # The last two came after torch 2.6.
        self.has_all_reduce_hook = getattr(inner, "_all_reduce_hook", None) is not None
        self.divide_factor: float | None = getattr(inner, "gradient_divide_factor", None)

    @property
    def reduces(self) -> bool:
        """False after `set_requires_gradient_sync(False)`."""
        return bool(self._inner.reduce_grads)

    @property
    def waits_for_gradients(self) -> bool:
        """False after `set_is_last_backward(False)`, when they may still be on their way."""
        return bool(self._state._state_ctx.is_last_backward)

    @property
    def reduce_stream(self) -> Any:
        return self._inner.comm_ctx.reduce_scatter_stream

    def hook(self, before_forward: Callable[[], None], before_reduce: Callable[[], None]) -> None:
        """Call these when the unit starts a forward pass, and when its gradients are complete."""
        self.unhook()
        self._inner.pre_forward = _preceded(self._inner.pre_forward, before_forward)
        self._inner.post_backward = _preceded(self._inner.post_backward, before_reduce)

    def unhook(self) -> None:
        for name in ("pre_forward", "post_backward"):
            vars(self._inner).pop(name, None)


def _preceded(method: Callable[..., Any], hook: Callable[[], None]) -> Callable[..., Any]:
    def both(*args: Any) -> Any:
        hook()
        return method(*args)

    return both


def fsdp_units(module: nn.Module) -> list[FsdpUnit]:
    """Return the units of a module that went through `fully_shard`, less those of its children."""
    state = cast(Any, module)._get_fsdp_state()
    # Earlier releases of torch have one unit at most.
    inner = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [FsdpUnit(state, one) for one in inner if one is not None]
