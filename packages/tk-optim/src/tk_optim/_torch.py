"""Every private name of torch that this package uses. A test checks that each exists."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.optim import Optimizer

BatchNorm, Conv, SpectralNorm = _BatchNorm, _ConvNd, _SpectralNorm
Muon: Any = getattr(torch.optim, "Muon", Optimizer)  # From torch 2.9.
SINGULAR_VECTORS = ("_u", "_v")  # The buffers of `SpectralNorm`.

foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm

# Wrapper classes, with the attribute that holds the model. By name: importing them takes seconds.
WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}

# The prefixes of the attributes that `fully_shard` adds to a module.
FSDP_ATTRIBUTES = ("__composable_api_state_key", "_is_fsdp_", "_fsdp_")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return the module's live dict of parameters. As in the next two, values may be `None`."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def map_tensors(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer by `function` of it, as `Module.to` does."""
    module._apply(function)


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def is_fsdp_class(kind: type) -> bool:
    """Return whether this is the class that `fully_shard` gives a module."""
    return hasattr(kind, "_get_fsdp_state")


def fsdp_state(module: Any) -> Any:
    """Return the state that all modules of one `fully_shard` call share."""
    return module._get_fsdp_state()


def mixed_precision_policy(module: Any) -> Any:
    return fsdp_state(module)._mp_policy


def root_mesh(mesh: Any) -> Any:
    """Return the mesh of which this one is a slice, or else itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return sys.modules[type(mesh).__module__]._mesh_resources.get_root_mesh(mesh)  # Older torch.


def pipeline_stage_classes() -> list[type]:
    """Return none unless the script has imported them, which is slow."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    kinds = [module._PipelineStageBase] if module else []
    for kind in kinds:
        kinds += kind.__subclasses__()
    return kinds


def hooks(optimizer: Optimizer, when: str) -> list[Callable[..., Any]]:
    """Return the hooks that `optimizer.register_<when>_hook` has added."""
    return list(getattr(optimizer, f"_optimizer_{when}_hooks").values())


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


def orthogonalize(matrix: Tensor, **options: Any) -> Tensor:
    """Run Muon's Newton-Schulz iteration. It may overwrite a bfloat16 matrix."""
    from torch.optim._muon import _zeropower_via_newtonschulz

    return _zeropower_via_newtonschulz(matrix, **options)


def muon_lr(lr: Any, rule: str | None, shape: torch.Size) -> float:
    """Return the learning rate that Muon's `adjust_lr_fn` gives a matrix of this shape."""
    from torch.optim._muon import _adjust_lr

    return _adjust_lr(lr, rule, shape)


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())
