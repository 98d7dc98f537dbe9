"""Facts about a model and its layers."""

from torch import nn

from tk_optim import _torch
from tk_optim._common.wrappers import slots


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters by their unwrapped names; a tied one under each of its names."""
    found = slots(model).items()
    return {name: s.tensor for name, s in found if not s.is_buffer and s.tensor is not None}


def is_norm(module: nn.Module) -> bool:
    """Recognize a normalization layer by its class name, as every library has its own classes."""
    endings = ("Norm", "Norm1d", "Norm2d", "Norm3d")
    named = any(base.__name__.endswith(endings) for base in type(module).__mro__)
    # timm's ConvNorm and LinearNorm, for example, are blocks that only contain one.
    plain = not isinstance(module, nn.Linear | _torch.Conv)
    return named and plain and not any(list(child.parameters()) for child in module.children())
