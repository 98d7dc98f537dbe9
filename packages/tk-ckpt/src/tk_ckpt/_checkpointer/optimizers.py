"""Refusing a run whose optimizer is not saved. torch's global hook shows which ones step."""

import weakref
from collections.abc import Callable, Collection, Iterable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from tk_ckpt._base.tensors import local
from tk_ckpt._base.tree import leaves
from tk_ckpt._save.weights import address
from tk_ckpt._state.kinds.optimizers import family


class OptimizerWatch:
    """The optimizers with state that have stepped since it was made."""

    def __init__(self) -> None:
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.unchecked: list[weakref.ref[Optimizer]] = []
        self.close = register_optimizer_step_post_hook(self._note).remove

    def _note(self, optimizer: Optimizer, *arguments: object) -> None:
        if torch.compiler.is_compiling() or optimizer in self.stepped:
            return
        if getattr(optimizer, "state", None):
            self.stepped.add(optimizer)
            self.unchecked.append(weakref.ref(optimizer))

    def unlisted(self, listed: Iterable[object]) -> list[Optimizer]:
        """Return the unchecked ones that are neither among `listed` nor wrapped by one of those."""
        known = {
            id(o) for one in listed if isinstance(one, Optimizer) for o in family(one).values()
        }
        return [one for ref in self.unchecked if (one := ref()) and id(one) not in known]


def require_saved(
    optimizer: Optimizer,
    tensors: dict[str, torch.Tensor],
    elsewhere: Callable[[], Collection[torch.Tensor]],
) -> None:
    """Raise if it trains one of `tensors`, and its moments are neither there nor `elsewhere`."""
    own = {address(tensor) for group in optimizer.param_groups for tensor in group["params"]} - {0}
    trained = next((name for name, tensor in tensors.items() if address(tensor) in own), None)
    found = (leaf for _, leaf in leaves([*optimizer.state.values()]) if address(leaf))
    moment = max(found, key=lambda tensor: (tensor.numel(), tensor.ndim), default=None)
    if trained is None or moment is None:
        return

    def is_copy(tensor: torch.Tensor) -> bool:
        """By value, since a wrapper's state dict may clone, move or cast what it holds."""
        saved, live = local(tensor), local(moment)
        alike = saved.shape == live.shape and saved.is_floating_point() == live.is_floating_point()
        if not alike or address(saved) in own:  # An average of the weights begins equal to them.
            return False
        return address(saved) == address(live) or torch.equal(saved, live.to(saved))

    if not any(map(is_copy, tensors.values())) and not any(map(is_copy, elsewhere())):
        raise ValueError(
            f"An optimizer ({type(optimizer).__name__}) trains '{trained}' but is not in `state`, "
            "so a restart would lose its moments. Add it, as in dict(model=model, "
            "optimizer=optimizer). To keep only the weights, call save() in place of "
            "maybe_save(). If it is built anew for each step, delete it before maybe_save()."
        )
