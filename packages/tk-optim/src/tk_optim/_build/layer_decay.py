"""Cutting a model into layers, for layer-wise decay of the learning rate."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from tk_optim._common.wrappers import children, original_class, unwrap
from tk_optim._modules import is_norm, named_parameters

_STACKS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def layer_scales(model: nn.Module, decay: float) -> dict[Tensor, float]:
    """Return each parameter's factor: 1 in the last layer, `decay` in the one before, and so on."""
    layers: list[list[Tensor]] = []
    seen: set[Tensor] = set()
    for parameters, is_new_layer in _cut(unwrap(model)):
        # A tied parameter belongs where it first appears, but its later layer still counts.
        fresh = [parameter for parameter in parameters if parameter not in seen]
        seen.update(fresh)
        if parameters and (is_new_layer or not layers):
            layers.append(fresh)
        elif fresh:
            layers[-1] += fresh
    if len(layers) < 2:
        raise ValueError(
            f"layer_decay finds only one layer in {type(unwrap(model)).__name__}. Give the model a "
            "group_matcher() method as timm's have, or set the learning rates with 'groups'."
        )
    return {p: decay**depth for depth, layer in enumerate(reversed(layers)) for p in layer}


def _cut(module: nn.Module) -> Iterator[tuple[list[Tensor], bool]]:
    """Yield runs of parameters from input to output, and whether each starts a layer."""
    if _has_matcher(module):
        from timm.models._manipulate import group_with_matcher

        matcher = module.group_matcher(coarse=False)  # type: ignore[operator]
        names = iter(named_parameters(module).items())
        layers = group_with_matcher(names, matcher, return_values=True)
        yield from ((layers[index], True) for index in sorted(layers))
        return
    named = children(module)
    own = list(module.parameters(recurse=False))
    if "parametrizations" in named:  # weight_norm, for one, keeps the layer's weight there.
        own += named.pop("parametrizations").parameters()
    yield list(own), True
    parts = [child for child in named.values() if list(child.parameters())]
    kinds = Counter(original_class(child).__name__ for child in parts)
    for child in parts:
        # The repeated blocks of a stack stay whole, whatever they hold.
        is_block = isinstance(module, _STACKS) and kinds[original_class(child).__name__] > 1
        holds_layers = any(isinstance(m, _STACKS) or _has_matcher(m) for m in child.modules())
        if is_norm(child):
            yield list(child.parameters()), False
        elif isinstance(child, _STACKS) or len(parts) == 1 or (holds_layers and not is_block):
            yield from _cut(child)
        else:
            yield list(child.parameters()), True


def _has_matcher(module: nn.Module) -> bool:
    return callable(getattr(module, "group_matcher", None))
