"""Copying a model to hold its average."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tk_optim import _torch
from tk_optim._common.wrappers import is_fsdp, original_class, reshard, unwrap
from tk_optim._tensors import mesh_of, widened

_SECOND_MODEL = "Build a second model in the same way, and pass it as module=."


def copy_model(model: nn.Module) -> nn.Module:
    """Return an unwrapped copy in eval mode, of float32 at least, that needs no gradients.

    The copy of a sharded model is sharded alike, and its parameters are left uninitialized.
    """
    modules = list(model.modules())
    units = [module for module in modules if is_fsdp(module)]
    reshard(units)

    # deepcopy takes whatever is in its memo as already copied.
    memo: dict[int, Any] = {}
    for module in modules:
        for value in (*module.buffers(recurse=False), *vars(module).values()):
            if isinstance(value, Tensor):
                memo[id(value)] = value.detach().to(widened(value.dtype), copy=True)
            elif dist.is_available() and isinstance(value, dist.ProcessGroup):
                memo[id(value)] = value  # SyncBatchNorm's.
    for parameter in model.parameters():
        dtype = widened(parameter.dtype)
        if units and mesh_of(parameter) is not None:
            # fully_shard takes whole tensors, for which there may be no room.
            whole = torch.empty(parameter.shape, dtype=dtype, device="meta")
            memo[id(parameter)] = nn.Parameter(whole, False)
        elif type(parameter) is nn.Parameter or mesh_of(parameter) is not None:
            memo[id(parameter)] = nn.Parameter(parameter.detach().to(dtype, copy=True), False)
    if units:
        _copy_without_fsdp(modules, memo)
    else:
        for module in reversed(modules):
            if unwrap(module) is not module:
                memo[id(module)] = _deepcopy(unwrap(module), memo)

    result: nn.Module = _deepcopy(model, memo)
    for module in result.modules():
        # After `model.forward = torch.compile(model.forward)`, the copy's would call the original.
        if _torch.is_compiled(vars(module).get("forward")):
            del module.forward
    if units:
        _shard_alike(model, units, memo)
    for parameter in result.parameters():  # A ScriptModule has no requires_grad_().
        if parameter.requires_grad:
            parameter.detach_()
    return result.eval()


class _DetachingCopies(TorchFunctionMode):
    """Lets `deepcopy` take tensors with an autograd history, wherever it finds them.

    Models keep such tensors in lists of activations, dicts of losses or distributions.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and args[0].requires_grad:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def _deepcopy(value: Any, memo: dict[int, Any]) -> Any:
    try:
        with _DetachingCopies():
            return copy.deepcopy(value, memo)
    except TypeError as error:  # Such as an open file or a lock.
        raise TypeError(f"EMA cannot copy the model: {error}. {_SECOND_MODEL}") from error


def _copy_without_fsdp(modules: list[nn.Module], memo: dict[int, Any]) -> None:
    """Copy each module as it was before `fully_shard`, which refuses `deepcopy`."""
    inner = [module for module in modules if unwrap(module) is module]
    for module in inner:
        memo[id(module)] = object.__new__(original_class(module))
    for module in modules:
        memo[id(module)] = memo[id(unwrap(module))]
    for module in inner:
        state = nn.Module.__getstate__(module)
        attributes = {k: v for k, v in state.items() if not k.startswith(_torch.FSDP_ATTRIBUTES)}
        for name, hooks in attributes.items():
            if name.endswith("_hooks"):
                attributes[name] = type(hooks)({k: v for k, v in hooks.items() if not _is_fsdps(v)})
        vars(memo[id(module)]).update(_deepcopy(attributes, memo))


def _is_fsdps(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def _shard_alike(model: nn.Module, units: list[Any], memo: dict[int, Any]) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    sharded: list[Any] = [p for p in model.parameters() if mesh_of(p) is not None]
    mesh, device = sharded[0].device_mesh, _torch.local(sharded[0]).device
    for parameter in sharded:
        *outer, last = parameter.placements
        is_fsdps = all(one.is_replicate() for one in outer) and not last.is_replicate()
        if parameter.device_mesh != mesh or not is_fsdps:
            raise ValueError(f"EMA cannot copy FSDP2 combined with other sharding. {_SECOND_MODEL}")
    placement_of = {memo[id(parameter)]: parameter.placements[-1] for parameter in sharded}
    offload = OffloadPolicy() if device.type == mesh.device_type else CPUOffloadPolicy()
    options = {"mesh": mesh, "shard_placement_fn": placement_of.get, "offload_policy": offload}
    # A plain parameter outside all sharded modules stays plain anyway.
    inside = {parameter for unit in units for parameter in unit.parameters()}
    if ignored := {memo[id(parameter)] for parameter in inside if mesh_of(parameter) is None}:
        options["ignored_params"] = ignored  # Only if needed, since torch 2.6 lacks it.

    calls = defaultdict(list)  # The modules that were passed to one `fully_shard` call.
    for unit in units:
        calls[_torch.fsdp_call(unit)].append(memo[id(unit)])
    for (_, policy), copies in reversed(calls.items()):
        fully_shard(copies if len(copies) > 1 else copies[0], mp_policy=policy, **options)
    # Not to_empty(), which would wipe the buffers.
    _torch.map_tensors(
        memo[id(model)], lambda t: torch.empty_like(t, device=device) if t.is_meta else t
    )
