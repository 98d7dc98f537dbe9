"""The private torch names that this package uses. tests/test_ckpt_torch.py checks each."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn


def local_shard(dtensor: Any) -> torch.Tensor:
    """Return a DTensor's own memory. `to_local()` would return a view, through autograd."""
    shard: torch.Tensor = dtensor._local_tensor
    return shard


def local_address(tensor: Any) -> int:
    """Return where a tensor or a DTensor's shard begins. It is quick enough for every step."""
    address: int = getattr(tensor, "_local_tensor", tensor).data_ptr()
    return address


def shard_shape_and_offset(
    shape: Sequence[int], mesh: Any, placements: Sequence[Any]
) -> tuple[Sequence[int], Sequence[int]]:
    """Return the shape of this rank's shard of a DTensor, and where it starts in the whole."""
    # Importing DTensor takes a second, and most scripts never need it.
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(torch.Size(shape), mesh, placements)


def storage_id(tensor: torch.Tensor) -> int:
    """Identify a tensor's storage. Unlike an address, this also works for an empty one."""
    return int(tensor.untyped_storage()._cdata)


def write_count(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been written in place. Writes to `.data` do not count."""
    return tensor._version


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


# What `load_weights` needs to walk a model as `load_state_dict` does. The public iterators leave
# out repeated and `None` members, and there is no public way to load one module alone.

NormBase = nn.modules.batchnorm._NormBase
IncompatibleKeys = nn.modules.module._IncompatibleKeys


def submodules(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def parameter_slots(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def load_pre_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._load_state_dict_pre_hooks


def load_post_hooks(module: nn.Module) -> dict[Any, Any]:
    return module._load_state_dict_post_hooks


def loader_of(kind: type[nn.Module]) -> Any:
    """Return the function with which modules of a class load their own tensors."""
    return kind._load_from_state_dict


def load_own_state(module: nn.Module, *arguments: Any) -> None:
    module._load_from_state_dict(*arguments)


def own_state(module: nn.Module, prefix: str) -> dict[str, Any]:
    """Return what a module puts in a state dict, without its submodules' entries."""
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, prefix, keep_vars=True)
    return state


_MODULE_HOOKS = (
    *("_state_dict_pre_hooks", "_state_dict_hooks"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
# The methods through which a module can change how it is saved or loaded.
MODULE_STATE_METHODS = (
    *("state_dict", "_save_to_state_dict", "get_extra_state"),
    *("load_state_dict", "_load_from_state_dict", "set_extra_state"),
)
# What torch itself keeps on every optimizer, or puts there later, and is no state of a run.
OPTIMIZER_ATTRIBUTES = frozenset(
    {
        *("defaults", "state", "param_groups", "grad_scale", "found_inf", "_opt_called"),
        *("_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured"),
    }
)


def has_state_hooks(module: torch.nn.Module) -> bool:
    return any(getattr(module, hooks) for hooks in _MODULE_HOOKS)


def hooks_within(model: nn.Module) -> Iterator[tuple[int, Any]]:
    """Yield the forward and backward hooks of a model's parts, each with its handle's id."""
    for part in (*model.modules(), *model.parameters()):
        for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks"):
            yield from (getattr(part, name, None) or {}).items()


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )


def fsdp_parameters(module: Any) -> list[Any]:
    """Return FSDP2's record of each parameter that `fully_shard` of this very module manages."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [record for group in groups if group for record in group.fsdp_params]


def unreduced_gradient(record: Any) -> torch.Tensor | None:
    """Return what FSDP2 has summed on this rank while its gradient sync was off."""
    summed: torch.Tensor | None = vars(record).get("_tk_grad", record.unsharded_accumulated_grad)
    return getattr(vars(record).get("_unsharded_param"), "grad", None) if summed is None else summed


def set_unreduced_gradient(record: Any, grad: torch.Tensor | None) -> None:
    """Torch 2.16 keeps it on the gathered parameter, which only the first all-gather makes."""

    def init_unsharded_param() -> None:
        del record.init_unsharded_param
        record.init_unsharded_param()
        record._unsharded_param.grad = vars(record).pop("_tk_grad")

    if "unsharded_accumulated_grad" in vars(record):
        record.unsharded_accumulated_grad = grad
    elif "_unsharded_param" in vars(record):
        record._unsharded_param.grad = grad
    else:
        record._tk_grad, record.init_unsharded_param = grad, init_unsharded_param


def takes_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper that never calls `Optimizer.__init__` has nowhere to keep them."""
    return "_optimizer_step_post_hooks" in vars(optimizer)


def metadata(state_dict: object) -> Any:
    """Return the modules' versions that a state dict carries, or None."""
    return getattr(state_dict, "_metadata", None)


def set_metadata(state_dict: Any, versions: Any) -> None:
    state_dict._metadata = versions


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a sparse tensor's indices and values. The public calls refuse duplicate indices."""
    return tensor._indices(), tensor._values()


def inner_schedulers(scheduler: object) -> Sequence[Any]:
    """Return the parts of a `SequentialLR` or `ChainedScheduler`, or of the state dict of one."""
    fields = scheduler if isinstance(scheduler, dict) else getattr(scheduler, "__dict__", {})
    return fields.get("_schedulers", ())  # type: ignore[no-any-return]
