"""Freezing BatchNorm."""

from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn

from tk_optim import _torch
from tk_optim._config import flag

Model = TypeVar("Model", bound=nn.Module)


@dataclass(eq=False)
class _FrozenTrain:
    """Stands in for a layer's `train` method, and remembers what to restore.

    An object on the instance, unlike a closure or a new class, follows the layer through
    `deepcopy` and pickling. Users' pickled models refer to it, so its module, name and fields
    must not change.
    """

    layer: nn.Module = field(repr=False)
    mode: bool  # The mode that the layer would be in if it were not frozen.
    frozen_parameters: list[str] = field(default_factory=list)

    def __call__(self, mode: bool = True) -> nn.Module:
        type(self.layer).train(self.layer, mode)  # timm's layers have a dropout inside.
        self.layer.training, self.mode = False, mode
        return self.layer


def freeze_batchnorm(model: Model, *, freeze_affine: bool = False) -> Model:
    """Make every BatchNorm in `model` use its running statistics and stop updating them.

    This lasts through `train()`, `deepcopy` and pickling, and changes no state-dict key.
    `freeze_affine` also stops the layers' weights and biases from learning. Call it after
    `convert_sync_batchnorm`, and before wrapping the model in DDP. Returns `model`.

    Examples:
        >>> model = freeze_batchnorm(nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()))
        >>> [layer.training for layer in model.train()]
        [False, True]
    """
    freeze_affine = flag(freeze_affine, "freeze_affine")
    for layer in model.modules():
        if not isinstance(layer, _torch.BatchNorm):
            continue
        frozen = vars(layer).get("train")
        if not isinstance(frozen, _FrozenTrain):
            frozen = vars(layer)["train"] = _FrozenTrain(layer, layer.training)
        layer.training = False
        for name, parameter in layer.named_parameters(recurse=False):
            if freeze_affine and parameter.requires_grad:
                # An optimizer would go on applying a gradient that is left over.
                parameter.requires_grad, parameter.grad = False, None
                frozen.frozen_parameters.append(name)
    return model


def unfreeze_batchnorm(model: Model) -> Model:
    """Undo `freeze_batchnorm`, and return `model`.

    Each layer takes the mode of the last `train()` or `eval()`. Only the parameters that
    `freeze_affine` stopped learn again; an optimizer built meanwhile does not hold them.
    """
    for layer in model.modules():
        frozen = vars(layer).get("train")
        if isinstance(frozen, _FrozenTrain):
            del vars(layer)["train"]
            layer.training = frozen.mode
            for name in frozen.frozen_parameters:
                getattr(layer, name).requires_grad = True
    return model
