"""Gradient accumulation whose bits do not depend on the number of ranks."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tk_dist._accumulate.plan import make_plan
from tk_dist._accumulate.step import Step
from tk_dist._common.attendance import name_ranks
from tk_dist._common.groups import check_group
from tk_dist._group import Group, rank_in
from tk_dist._parallel import unwrap, without_ddp
from tk_dist._waiting.ranks import waiting

T = TypeVar("T")

_END = "the end of the accumulate loop"

_loops: weakref.WeakValueDictionary[int, Generator[Any, None, None]] = weakref.WeakValueDictionary()


def accumulate(
    model: nn.Module,
    micro_batches: Iterable[T],
    *,
    weight: Callable[[T], float | Tensor] | None = None,
    group: Group = None,
) -> Iterator[tuple[int, T]]:
    """Yield `(index, micro_batch)`, then average the gradients. Call this on every rank.

    `micro_batches` is this rank's consecutive share of a step, and `index` counts over all ranks.
    Shares may differ in length, but not under FSDP2. Run forward and backward in the loop, on the
    micro-batch's mean loss. After the loop each gradient is the mean over all micro-batches, added
    along one fixed tree, so every world size gives the same bits. As with `backward`, it is added
    to a gradient from before the loop, and stays `None` if nothing used the parameter.

    `weight(micro_batch)` is a number, such as its count of target tokens. The loss stays the
    micro-batch's own mean, and the gradient becomes the weighted mean. A micro-batch of weight 0
    counts for nothing, even if its loss is NaN.

    `group` has the ranks that hold different data, such as `mesh["dp"].get_group()`. The default
    is the group of the model's DDP wrapper, or else all ranks.

    Each micro-batch starts from the step's buffers. Float buffers that changed are then averaged.
    Any other, such as BatchNorm's counter, takes its value from the first micro-batch to change it.

    The model may be bare, parallelized or compiled. Pass several as one `nn.ModuleList`. The loop
    must make no collective call, and draw random numbers only from a seed made of step and index.
    FSDP2's gradients stay sharded. They too have the same bits on any world size, though not
    those of the plain model. docs/meshes.md covers this, and tensor and pipeline parallelism.

    A `break` or an exception drops the step: gradients and buffers are as before the loop, that
    rank warns, and the others raise `RuntimeError`.

    Examples:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> for index, x in accumulate(model, [torch.tensor([1.0]), torch.tensor([5.0])]):
        ...     model(x).backward()
        >>> model.weight.grad
        tensor([[3.]])
        >>> model.zero_grad()
        >>> for index, x in accumulate(model, [torch.ones(3, 1), torch.zeros(1, 1)], weight=len):
        ...     model(x).mean().backward()
        >>> model.weight.grad
        tensor([[0.7500]])
    """
    if isinstance(micro_batches, Mapping):
        raise TypeError(
            "micro_batches is a mapping, which looks like one batch. Pass a list of micro-batches."
        )
    if weight is not None and not callable(weight):
        raise TypeError(
            f"weight= is a {type(weight).__name__}, but it must be a function of a micro-batch, "
            "such as lambda batch: (batch['labels'] != -100).sum()."
        )
    check_group(group)
    # A loop that was left early is still open if the caller kept its iterator.
    key = id(unwrap(model))
    if (earlier := _loops.get(key)) is not None:
        earlier.close()
    loop = _loops[key] = _run(model, list(micro_batches), weight, group)
    return loop


def _run(
    model: nn.Module,
    micro_batches: list[T],
    weight: Callable[[T], float | Tensor] | None,
    group: Group,
) -> Generator[tuple[int, T], None, None]:
    group = _group_of(model, group)
    plan = make_plan(unwrap(model), micro_batches, weight, group)
    step = Step(unwrap(model), plan)
    try:
        with without_ddp(model):
            for index, micro_batch in zip(plan.indices, micro_batches, strict=True):
                # With cached casts, a rank's first micro-batch would round unlike its others.
                torch.clear_autocast_cache()
                step.start(index)
                yield index, micro_batch
                step.collect(index)
    except BaseException as error:
        step.drop()
        with contextlib.suppress(RuntimeError):
            step.tell_of_leaving()
        if isinstance(error, GeneratorExit):
            warnings.warn(
                f"Rank {rank_in(group)} left the accumulate loop early, by a break or an "
                "exception. The gradients of this step are dropped.",
                stacklevel=2,
            )
        raise
    try:
        with waiting(_END, group):
            step.finish()
    except BaseException:
        step.drop()
        raise


def _group_of(model: nn.Module, given: Group) -> Group:
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    if not wrappers:
        return given
    own: dist.ProcessGroup = wrappers[0].process_group
    if given is None or given is own:
        return own
    ours, theirs = dist.get_process_group_ranks(given), dist.get_process_group_ranks(own)
    if ours != theirs:
        raise ValueError(
            f"group= has {name_ranks(ours)}, but the model's DDP wrapper has {name_ranks(theirs)}. "
            "Pass the same group to parallelize, as process_group=."
        )
    return given
