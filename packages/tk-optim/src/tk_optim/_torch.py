"""Every private name of torch that this package uses. A test checks that each exists."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.optim import Optimizer

F = TypeVar("F")

BatchNorm, Conv, SpectralNorm = _BatchNorm, _ConvNd, _SpectralNorm
SINGULAR_VECTORS = ("_u", "_v")  # The buffers of `SpectralNorm`.
# The prefixes of the attributes that `fully_shard` adds to a module.
FSDP_ATTRIBUTES = ("__composable_api_state_key", "_is_fsdp_", "_fsdp_")

_muon = sys.modules.get("torch.optim._muon")  # From torch 2.9.
orthogonalize: Any = getattr(_muon, "_zeropower_via_newtonschulz", None)  # May overwrite its input.
muon_lr: Any = getattr(_muon, "_adjust_lr", None)  # What `adjust_lr_fn` makes of a rate and shape.
# `torch.compiler.disable` would import for seconds.
never_compiled: Callable[[F], F] = vars(torch)["_disable_dynamo"]
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def local(tensor: Any) -> Tensor:
    """Return this rank's shard of a tensor, sharing its memory. Write to it under `no_grad`."""
    return getattr(tensor, "_local_tensor", tensor)  # type: ignore[no-any-return]


def registries(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Return the module's live dicts of parameters, buffers and children. Values may be None."""
    return module._parameters, module._buffers, module._modules


def versions(module: nn.Module) -> list[tuple[int, int]]:
    """Return what changes when a parameter is replaced or written to, other than by `.data`."""
    return [(id(parameter), parameter._version) for parameter in module.parameters()]


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def map_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer by `function` of it, as `Module.to` does."""
    module._apply(function)


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def fsdp_call(module: Any) -> tuple[int, Any]:
    """Identify the `fully_shard` call that took a module, and give its mixed-precision policy."""
    state = module._get_fsdp_state()
    return id(state), state._mp_policy


def hooks(optimizer: Optimizer, when: str) -> list[Callable[..., Any]]:
    """Return the hooks that `optimizer.register_<when>_hook` has added."""
    return list(getattr(optimizer, f"_optimizer_{when}_hooks").values())


def on_new_optimizer(function: Callable[[Optimizer], None]) -> None:
    """Call `function` with each optimizer that is built or copied. torch has no hook for that."""
    original = Optimizer._patch_step_function

    def replacement(optimizer: Optimizer) -> None:
        function(optimizer)
        original(optimizer)

    Optimizer._patch_step_function = replacement  # type: ignore[method-assign, assignment]


def step_without_global_hooks(optimizer: Optimizer) -> None:
    """Step past the wrapper by which torch runs step hooks, and run only the optimizer's own."""
    step: Any = type(optimizer).step
    if not getattr(step, "hooked", False):
        step(optimizer)
        return
    for hook in hooks(optimizer, "step_pre"):
        hook(optimizer, (), {})
    step.__wrapped__(optimizer)
    for hook in hooks(optimizer, "step_post"):
        hook(optimizer, (), {})
