"""Gradients that no optimizer step has used yet, as between the batches of one update."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from tk_ckpt import _torch
from tk_ckpt._base.tensors import copy_into, is_dtensor, local
from tk_ckpt._common.wrappers import is_fsdp
from tk_ckpt._state.kinds import optimizers

UNSHARDED = " (unsharded)"  # Ends the name of what FSDP2 has summed with its gradient sync off.
ZERO = 0  # Saved for a gradient of zeros. An optimizer treats that and None differently.


class Holder(NamedTuple):
    """Where a parameter's gradient is kept: as its `grad`, or unsharded inside FSDP2."""

    parameter: torch.Tensor
    record: Any = None

    def unused(self) -> torch.Tensor | None:
        if self.record is not None:
            return _torch.unreduced_gradient(self.record)
        grad = self.parameter.grad
        return None if grad is None or getattr(grad, "_tk_used", -1) == _writes(grad) else grad

    def set(self, grad: Any) -> None:
        if self.record is not None:
            _torch.set_unreduced_gradient(self.record, grad)
            return
        live, dtype = self.parameter.grad, getattr(self.parameter, "grad_dtype", None)
        grad = torch.zeros_like(self.parameter) if type(grad) is int else grad
        # A CUDA graph, or DDP's bucket, may refer to the live one.
        if live is not None and live.layout == grad.layout == torch.strided:
            copy_into(live, grad)
            vars(live).pop("_tk_used", None)
        else:
            self.parameter.grad = grad.to(self.parameter.device, dtype or self.parameter.dtype)


def watch(optimizer: Optimizer, facts: dict[str, Any]) -> None:
    """Have each step mark the gradients that it has used, and count in `facts["steps"]`."""
    if getattr(optimizer, "state", None):  # It has stepped already.
        _mark(optimizer)

    def after_step(optimizer: Optimizer) -> None:
        facts["steps"] = facts.get("steps", 0) + 1
        _mark(optimizer)

    uncompiled = torch.compiler.disable(after_step)

    def hook(optimizer: Optimizer, *_: object) -> None:
        (uncompiled if torch.compiler.is_compiling() else after_step)(optimizer)

    if _torch.takes_step_hooks(optimizer):
        optimizer.register_step_post_hook(hook)


def _mark(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (grad := parameter.grad) is not None:
                grad._tk_used = _writes(grad)


def _writes(grad: torch.Tensor) -> int:
    count = _torch.write_count(grad)
    # FSDP2 adds to the shard, and other code to the DTensor.
    return count + _torch.write_count(_torch.local_shard(grad)) if is_dtensor(grad) else count


def holders(objects: Iterable[Any], names: Mapping[int, str]) -> Iterator[tuple[str, Holder]]:
    """Yield the holders of each trained parameter, by its name or else by its position."""
    objects = list(objects)
    trained = {id(p): p for one in optimizers.among(objects) for p in optimizers.parameters(one)}
    for index, (key, parameter) in enumerate(trained.items()):
        yield names.get(key, str(index)), Holder(parameter)
    if any(map(is_dtensor, trained.values())):
        models = (obj for obj in objects if isinstance(obj, torch.nn.Module))
        for module in filter(is_fsdp, (part for model in models for part in model.modules())):
            for record in _torch.fsdp_parameters(module):
                if (key := id(record.sharded_param)) in trained and key in names:
                    yield names[key] + UNSHARDED, Holder(trained[key], record)


def unused(objects: Iterable[Any], names: Mapping[int, str]) -> dict[str, Any]:
    found = ((name, holder.unused()) for name, holder in holders(objects, names))
    return {name: ZERO if _is_zeroed(grad) else grad for name, grad in found if grad is not None}


def _is_zeroed(grad: Any) -> bool:
    """Tell whether `zero_grad(set_to_none=False)` is all that has touched it since a step."""
    if not hasattr(grad, "_tk_used") or grad.layout != torch.strided:
        return False
    # One shard of a real gradient may be zero, and all ranks must agree. Zeroing is one write.
    is_sum = is_dtensor(grad) and _writes(grad) > grad._tk_used + 1
    return not (is_sum or local(grad).count_nonzero())


def mean(by_rank: list[Any]) -> Any:
    """Return the gradient for each rank of a new world size, given that ranks are averaged."""
    return ZERO if type(total := sum(by_rank[1:], by_rank[0])) is int else total / len(by_rank)
