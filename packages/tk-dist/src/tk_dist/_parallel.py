"""DistributedDataParallel with ordered sums and replicated buffers."""

# torch re-exports what this uses in a way that mypy does not follow.
# mypy: disable-error-code="attr-defined, name-defined"

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from tk_dist._common import logger
from tk_dist._common.wrappers import wrapped_name
from tk_dist._group import (
    all_same,
    barrier_in,
    broadcast_bytes,
    gather_objects,
    plain_tensors,
    size_of,
    wire_device,
)
from tk_dist._meshes.dtensors import is_sharded
from tk_dist._sums.census import check_same_model, describe
from tk_dist._sums.overlap import Lane, lane_for
from tk_dist._sums.workspace import Workspace
from tk_dist._torch import (
    ExtensibleDDP,
    after_backward,
    never_compiled,
    never_syncing,
)
from tk_dist._waiting.blocking import Group, disconnect, wait_for_futures
from tk_dist._waiting.ranks import BACKWARD, WaitOnGpu, waiting

# Every live wrapper, since `accumulate` may be given the module inside one.
_wrappers: "weakref.WeakSet[Replicated]" = weakref.WeakSet()


class Replicated(ExtensibleDDP):
    """DDP that copies rank 0's buffers when a training step ends, not when the next one starts.

    Training sees the same values either way, but between steps all ranks are now alike.
    """

    runs_alone = False  # While true, a forward pass involves no other rank.
    rebuilds_buckets_next = False
    has_synced = False  # Whether any forward pass has gone through DDP.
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
        self.rebuilds_buckets_next = False
        self.set_bucket_hook(_Averager(self, lane), _Averager.on_bucket)
        _wrappers.add(self)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not self.runs_alone:
            self._need_buckets()
            return super().forward(*inputs, **kwargs)
        if self.device_ids:
            (inputs,), (kwargs,) = self.to_kwargs(inputs, kwargs, self.device_ids[0])
        return self.module(*inputs, **kwargs)

    def _need_buckets(self) -> None:
        self.has_synced = True
        if self.reducer is None:
            self.make_buckets()
            self._attach()

    def before_forward(self) -> None:
        # DDP broadcasts in two kinds of forward pass: the one that rebuilds its buckets, and a
        # second one before backward. That blocks in C++, so wait for late ranks here instead.
        blocks = self.rebuilds_buckets_next or (
            self.device.type == "cpu" and self.will_sync_module_buffers()
        )
        if blocks and not self.has_joined:
            self.rebuilds_buckets_next = False
            with waiting("the model's forward pass", self.process_group):
                barrier_in(self.process_group)

    def register_comm_hook(self, state: object, hook: Callable[..., Future[Tensor]]) -> None:
        if self._ordered:
            raise RuntimeError(
                "A communication hook would replace the ordered sums, which exact resume needs. "
                "Leave the hook out. ordered=False allows it, but from three ranks up a restart "
                "then changes the bits."
            )
        if self._own_hook is not None:
            raise RuntimeError("This model has a communication hook already; DDP takes only one.")
        self.check_comm_hook(hook)
        self._own_hook = functools.partial(hook, state)

    def join_hook(self, **kwargs: Any) -> Any:
        if not kwargs.get("divide_by_initial_world_size", True):
            raise ValueError(
                "parallelize always divides by the whole world size. Leave out "
                "divide_by_initial_world_size=False, or give every rank the same number of "
                "batches, as tk's Loader does."
            )
        self._need_buckets()
        return super().join_hook(**kwargs)


class _Averager:
    """DDP's communication hook: it averages each bucket, and ends the step after the last."""

    def __init__(self, model: Replicated, lane: Lane | None) -> None:
        # DDP's reducer holds this. It is C++, so the garbage collector would not see a cycle.
        self._model = cast(Replicated, weakref.proxy(model))
        self._lane, self._group = lane, model.process_group
        self._steps = 0
        self._workspaces: list[Workspace] = []
        self._pending: list[Future[Tensor]] = []
        self._gpu_wait: WaitOnGpu | None = None

    @never_compiled  # For a backward pass that is started from compiled code.
    def on_bucket(self, bucket: dist.GradBucket) -> Future[Tensor]:
        if bucket.index() == 0:
            self._pending.clear()  # An earlier backward pass may have failed midway.
        if self._model.device.type == "cpu":
            future = self._start_mean(bucket)
        else:
            with waiting(BACKWARD, self._group):  # gloo blocks here, and so may NCCL.
                future = self._start_mean(bucket)
        self._pending.append(future)
        if bucket.is_last():
            self._after_last_bucket()
        return future

    def _start_mean(self, bucket: dist.GradBucket) -> Future[Tensor]:
        if self._model._own_hook is not None:
            return self._model._own_hook(bucket)
        if self._lane is not None:
            return self._lane.mean(bucket.buffer(), self._workspace(self._lane, bucket))
        gradients = bucket.buffer().mul_(1 / self._group.size())
        work = dist.all_reduce(gradients, group=self._group, async_op=True)
        return work.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]

    def _workspace(self, lane: Lane, bucket: dist.GradBucket) -> Workspace:
        if not self._workspaces:
            # A bucket is closed by the parameter that takes it past the cap.
            most = 2 * self._model.bucket_bytes_cap
            self._workspaces = [Workspace(lane.group, n, most) for n in range(lane.channels)]
        # A sparse mean uses collectives, which only one thread may issue.
        return self._workspaces[0 if bucket.buffer().is_sparse else bucket.index() % lane.channels]

    def _after_last_bucket(self) -> None:
        model = self._model
        self._steps += 1
        if self._steps <= 2:  # DDP is about to replace these buckets, which the plans would keep.
            self._workspaces = []
        if self._steps == 1 and self._lane is None:
            self._warn_if_unrepeatable()
        # In these two cases DDP waits for the means, deaf to Ctrl-C, before any callback runs.
        if model.has_joined or (model.static_graph and self._steps == 1):
            with waiting(BACKWARD, self._group):
                self._wait_for_means()
        if not model.has_joined:  # Ranks that have run out of data mirror only DDP's collectives.
            after_backward(self._end_step)

    @never_compiled
    def _end_step(self) -> None:
        model = self._model
        with waiting(BACKWARD, self._group):
            self._wait_for_means()
            if model.will_sync_module_buffers():
                model.copy_buffers_from_rank_0()
        # A second forward pass before the next backward pass sets this again, as in stock DDP.
        model.require_forward_param_sync = False
        if model.static_graph or not model.find_unused_parameters:
            model.rebuilds_buckets_next = self._steps == (2 if model.static_graph else 1)

    def _wait_for_means(self) -> None:
        futures, self._pending = self._pending, []
        device = self._model.device
        if device.type == "cpu":
            try:
                wait_for_futures(futures)
            except (KeyboardInterrupt, SystemExit):
                if self._lane is not None:
                    disconnect(self._lane.group)
                raise
        elif device.type == "cuda" and futures and not torch.cuda.is_current_stream_capturing():
            futures[-1].wait()  # Only the stream waits. DDP is about to make it do so anyway.
            if self._gpu_wait is not None:
                self._gpu_wait.end()
            stream = torch.cuda.current_stream(device)
            self._gpu_wait = WaitOnGpu(BACKWARD, self._group, stream)

    def _warn_if_unrepeatable(self) -> None:
        model = self._model
        keeps_buckets = model.find_unused_parameters and not model.static_graph
        repeatable = keeps_buckets and dist.get_backend(self._group) == "gloo"
        if self._group.size() > 2 and self._group.rank() == 0 and not repeatable:
            logger.warning(
                f"With parallelize(ordered=False) on {self._group.size()} ranks, the order of the "
                "gradient sums changes after a restart, so a resumed run will not have the bits "
                "of an unbroken one. For exact resume, leave out ordered=False."
            )


def parallelize(model: nn.Module, *, ordered: bool = True, **ddp_options: Any) -> nn.Module:
    """Wrap `model` in `DistributedDataParallel`, from rank 0's weights. Call this on every rank.

    Move the model to its device first. `ddp_options` go to DDP. On one rank this returns the model
    itself. A model with nothing to train gets rank 0's weights, and is returned unwrapped too.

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
            "This model is sharded. FSDP2 averages its own gradients, so use such a model as it "
            "is. Under tensor parallelism alone, use accumulate(..., group=) in place of DDP."
        )
    with waiting("parallelize()", group):
        # This also waits for late ranks before DDP's constructor, which blocks in C++.
        _refuse_stages(model, group)
        if any(parameter.requires_grad for parameter in model.parameters()):
            return Replicated(model, ordered, **ddp_options)
        _copy_from_first_rank([*model.parameters(), *model.buffers()], group)
        return model


def _refuse_stages(model: nn.Module, group: Group) -> None:
    """DDP compares only shapes, and would overwrite each pipeline stage with the first."""
    names = [name for name, _ in model.named_parameters()]
    if not all_same(names, group, call="parallelize()"):
        raise ValueError(
            "The ranks' parameters have different names, so they are not replicas of one model. "
            "If these are pipeline stages, pass the ranks that hold the same stage, as in "
            "process_group=mesh['dp'].get_group()."
        )


@plain_tensors()
def _copy_from_first_rank(tensors: list[Tensor], group: Group) -> None:
    check_same_model(gather_objects(describe(tensors), group))
    for tensor in tensors:
        sent = tensor.to(wire_device(group, tensor.device)).contiguous()
        broadcast_bytes(sent, 0, group)
        tensor.copy_(sent)


@contextlib.contextmanager
def without_ddp(model: nn.Module) -> Iterator[None]:
    """Keep the DDP wrappers in and around `model` from talking to other ranks."""
    modules = set(model.modules())
    inside = {module for module in modules if isinstance(module, DistributedDataParallel)}
    around = {wrapper for wrapper in _wrappers if unwrap(wrapper) in modules}
    with contextlib.ExitStack() as stack:
        for wrapper in inside | around:
            if isinstance(wrapper, Replicated) and not wrapper.has_synced:
                wrapper.free_buckets()
            stack.enter_context(never_syncing(wrapper))
            wrapper.require_forward_param_sync = False
            if isinstance(wrapper, Replicated):
                # Inside DDP's forward, torch.compile cuts the graph at the buckets. It would then
                # fuse other operations than on one rank, and round differently.
                wrapper.runs_alone = True
                stack.callback(setattr, wrapper, "runs_alone", False)
        yield


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside any DDP and `torch.compile` wrappers, in whatever order.

    A model's own attribute called `module` is not taken for a wrapper.

    Examples:
        >>> model = nn.Linear(2, 1)
        >>> unwrap(parallelize(model)) is model
        True
    """
    # Activation checkpointing stays, since it is a part of how the model computes.
    while (name := wrapped_name(model)) in ("module", "_orig_mod"):
        model = getattr(model, name)
    return model
