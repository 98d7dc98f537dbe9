"""Gradient accumulation whose bits do not depend on the number of ranks."""

import contextlib
import sys
import warnings
import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tk_dist._accumulate.buffers import StepBuffers, Values
from tk_dist._group import Group, gather_objects, plain_tensors, rank_in, size_of, wire_device
from tk_dist._parallel import Replicated, unwrap
from tk_dist._sums.gradients import Gradients, is_sharded, mean_gradients
from tk_dist._sums.ordered import add_any, widen
from tk_dist._sums.tree import Fold
from tk_dist._torch import add_each
from tk_dist._waiting.blocking import wait_for_collective
from tk_dist._waiting.ranks import waiting

T = TypeVar("T")
Sums = tuple[Gradients, Values]

_START, _END = "the start of the accumulate loop", "the end of the accumulate loop"

_loops: weakref.WeakValueDictionary[int, Generator[Any, None, None]] = weakref.WeakValueDictionary()


def accumulate(model: nn.Module, micro_batches: Iterable[T]) -> Iterator[tuple[int, T]]:
    """Yield `(index, micro_batch)`, then average the gradients. Call this on every rank.

    `micro_batches` is this rank's consecutive share of a step, equally long on all ranks, and
    `index` counts over all ranks. Run forward and backward in the loop, on the micro-batch's mean
    loss. After the loop each gradient is the mean over all micro-batches, added along one fixed
    tree, so every world size that divides their number gives the same bits. As with `backward`,
    it is added to a gradient from before the loop, and stays `None` if nothing used the parameter.

    Each micro-batch starts from the step's buffers. Float buffers that changed are then averaged.
    Any other, such as BatchNorm's counter, takes its value from the first micro-batch to change it.

    The model may be bare, parallelized or compiled. Pass several as one `nn.ModuleList`. The loop
    must make no collective call, and draw random numbers only from a seed made of step and index.
    With FSDP2 the result is the mean, but its bits depend on the world size.

    A `break` or an exception drops the step: gradients and buffers are as before the loop, that
    rank warns, and the others raise `RuntimeError`.

    Examples:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> for index, x in accumulate(model, [torch.tensor([1.0]), torch.tensor([5.0])]):
        ...     model(x).backward()
        >>> model.weight.grad
        tensor([[3.]])
    """
    if isinstance(micro_batches, Mapping):
        raise TypeError(
            "micro_batches is a mapping, which looks like one batch. Pass a list of micro-batches."
        )
    # A loop that was left early is still open if the caller kept its iterator.
    key = id(unwrap(model))
    if (earlier := _loops.get(key)) is not None:
        earlier.close()
    loop = _loops[key] = _run(model, list(micro_batches))
    return loop


def _run(model: nn.Module, micro_batches: list[T]) -> Generator[tuple[int, T], None, None]:
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    group = wrappers[0].process_group if wrappers else None
    share = len(micro_batches)
    count = _total_count(share, group)
    step = _Step(unwrap(model), count)
    try:
        with _without_ddp(wrappers):
            for index, micro_batch in enumerate(micro_batches, rank_in(group) * share):
                # With cached casts, a rank's first micro-batch would round unlike its others.
                torch.clear_autocast_cache()
                yield index, micro_batch
                step.collect(index)
    except BaseException:
        step.drop()
        # This does not wait for the other ranks, which would hold up this rank's own exception.
        with contextlib.suppress(RuntimeError):
            _report(group, left_early=True)
        warnings.warn(
            f"Rank {rank_in(group)} left the accumulate loop early, by a break or an exception. "
            "The gradients of this step are dropped.",
            stacklevel=2,
        )
        raise
    try:
        with waiting(_END, group):
            if quitters := _report(group, left_early=False):
                raise RuntimeError(
                    f"Ranks {quitters} left the accumulate loop early, by a break or an exception, "
                    "so this step has no gradients. Every rank must run the loop to its end."
                )
            step.finish(share, group)
    except BaseException:
        step.drop()
        raise


def _total_count(share: int, group: Group) -> int:
    with waiting(_START, group):
        shares = gather_objects(share, group, call=_START)
    count: int = sum(shares)
    if count == 0:
        raise ValueError("accumulate was given no micro-batches.")
    if len(set(shares)) > 1:
        sizes = [str(size) for size in range(1, count + 1) if count % size == 0]
        raise ValueError(
            f"accumulate needs the same number of micro-batches on every rank, but the "
            f"{len(shares)} ranks have {shares}. {count} micro-batches split evenly over these "
            f"world sizes: {', '.join(sizes)}."
        )
    return count


@plain_tensors()
def _report(group: Group, *, left_early: bool) -> list[int]:
    """Tell all ranks whether this one left the loop early. If not, return the ranks that did."""
    size = size_of(group)
    if size == 1:
        return []
    # Made on the device: a copy from the host would wait for the GPU.
    flags = (torch.arange(size, device=wire_device(group)) == rank_in(group)).int() * left_early
    work = dist.all_reduce(flags, group=group, async_op=True)
    if left_early:
        return []
    wait_for_collective(work, group)
    return [rank for rank, flag in enumerate(flags.tolist()) if flag]


@contextlib.contextmanager
def _without_ddp(wrappers: list[DistributedDataParallel]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(wrapper.no_sync())
            wrapper.require_forward_param_sync = False
            if isinstance(wrapper, Replicated):
                # Inside DDP's forward, torch.compile cuts the graph at the buckets. It would then
                # fuse other operations than on one rank, and round differently.
                wrapper.runs_alone = True
                stack.callback(setattr, wrapper, "runs_alone", False)
        yield


class _Step:
    """The sums of one step's micro-batches on this rank."""

    @plain_tensors()
    def __init__(self, model: nn.Module, count: int) -> None:
        if fsdp := sys.modules.get("torch.distributed.fsdp"):
            for module in model.modules():
                if isinstance(module, fsdp.FSDPModule):
                    module.reshard()  # After an evaluation its parameters are still unsharded.
        self._count = count
        self._fold = Fold(count, _add_sums)
        self._buffers = StepBuffers(model)
        self._before = {parameter: parameter.grad for parameter in model.parameters()}
        self._replicated = [parameter for parameter in self._before if not is_sharded(parameter)]
        for parameter in self._before:
            parameter.grad = None

    @plain_tensors()
    def collect(self, index: int) -> None:
        """Move a micro-batch's gradients and buffer updates from the model into the sums."""
        gradients, addresses = {}, set()
        for key, parameter in enumerate(self._replicated):
            grad, parameter.grad = parameter.grad, None
            if grad is None:
                continue
            if grad.is_sparse:
                grad = grad.coalesce()
            elif grad.data_ptr() in addresses:
                grad = grad.clone()  # Autograd may hand two parameters views of one tensor.
            else:
                addresses.add(grad.data_ptr())
            gradients[key] = widen(grad)
        self._fold.push((index, index + 1), (gradients, self._buffers.take()))

    @plain_tensors()
    def finish(self, share: int, group: Group) -> None:
        gradients, buffers = zip(*self._fold.values, strict=True)
        means = mean_gradients(self._replicated, gradients, self._count, group, _END)
        self._buffers.finish(buffers, self._count, group)
        for key, mean in means.items():
            self._replicated[key].grad = mean.to(self._replicated[key].dtype)
        for parameter, before in self._before.items():
            grad = parameter.grad
            if grad is not None and is_sharded(parameter):
                grad.div_(share)  # FSDP2 has added up this many means over the ranks.
            if before is not None:
                parameter.grad = before if grad is None else add_any(before, grad)

    @plain_tensors()
    def drop(self) -> None:
        self._fold.values.clear()
        self._buffers.take()
        for parameter, before in self._before.items():
            parameter.grad = before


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
