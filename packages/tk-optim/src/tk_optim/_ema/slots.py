"""A model's parameters and buffers by name, as places that can be read and replaced."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._modules import walk


@dataclass
class Slot:
    """A place in a module that holds a parameter, a buffer or `None`."""

    owner: nn.Module
    key: str
    is_buffer: bool
    is_saved: bool  # Whether it is in the state dict.

    @property
    def tensor(self) -> Any:
        return self._registry()[self.key]

    def put(self, tensor: Tensor) -> None:
        self._registry()[self.key] = tensor

    def _registry(self) -> dict[str, Any]:
        return (_torch.own_buffers if self.is_buffer else _torch.own_parameters)(self.owner)


def slots(model: nn.Module) -> dict[str, Slot]:
    """Return the slots by unwrapped name, in the order of `state_dict()`."""
    found = {}
    for prefix, module in walk(model):
        # A ScriptModule's parameters and buffers have `items`, but cannot be iterated.
        for key, _ in _torch.own_parameters(module).items():
            found[prefix + key] = Slot(module, key, is_buffer=False, is_saved=True)
        for key, _ in _torch.own_buffers(module).items():
            is_saved = key not in _torch.non_persistent_buffers(module)
            found[prefix + key] = Slot(module, key, is_buffer=True, is_saved=is_saved)
    return found


def saved_tensors(found: dict[str, Slot]) -> dict[str, Tensor]:
    return {name: s.tensor for name, s in found.items() if s.is_saved and s.tensor is not None}


def check_same_tensors(
    ours: dict[str, Tensor], theirs: dict[str, Any], other: str, advice: str
) -> None:
    problems = [f"{name} is not in {other}" for name in ours if name not in theirs]
    for name, value in theirs.items():
        if name not in ours:
            problems.append(f"{name} is only in {other}")
        elif not isinstance(value, Tensor):
            problems.append(f"{name} is a {type(value).__name__} in {other}")
        elif value.shape != ours[name].shape:
            problems.append(
                f"{name} has shape {list(ours[name].shape)}, but {list(value.shape)} in {other}"
            )
    if problems:
        more = f"; and {len(problems) - 6} more" if len(problems) > 6 else ""
        raise ValueError(
            f"The EMA's module does not match {other}: {'; '.join(problems[:6])}{more}. {advice}"
        )
