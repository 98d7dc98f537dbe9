"""A model's modules and tensors under their names without wrappers."""

from collections.abc import Collection
from typing import Any

from torch import nn

from tk_ckpt._base.tensors import is_real, local
from tk_ckpt._base.text import some
from tk_ckpt._common.wrappers import (
    FSDP1_CHILD,
    Slot,
    own_slots,
    reshard,
    slots,
    walk,
    wrapped_name,
)
from tk_ckpt._weights.formats.mapped import is_plain


class ModelIndex:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        # By the prefix of their keys, such as "layer1.0.". Parents come first.
        self.modules = dict(walk(root))
        if any(wrapped_name(module) == FSDP1_CHILD for module in root.modules()):
            raise TypeError(
                "FullyShardedDataParallel flattens the parameters; load the weights before "
                "wrapping the model, or shard it with fully_shard."
            )
        reshard(root.modules())
        self.all_slots = {k: slot for k, slot in slots(root).items() if slot.tensor is not None}
        self.slots = {name: slot for name, slot in self.all_slots.items() if slot.is_saved}
        self.names = {prefix[:-1] for prefix in self.modules} | self.slots.keys()

    def tensor(self, name: str) -> Any:
        """Return the state dict's tensor of that name as it is now, or `None`."""
        slot = self.slots.get(name)
        return slot and getattr(slot.owner, slot.key, None)

    def describe_unset(self, settled: Collection[str]) -> list[str]:
        """Name the other tensors that show that they have no values. Garbage does not show."""
        unset = [k for k, slot in self.all_slots.items() if k not in settled and _is_unset(slot)]
        notice = f"On the meta device, or NaN as after to_empty(): {some(unset)}. Initialize them."
        return [notice] if unset else []


def _is_unset(slot: Slot) -> bool:
    if not is_real(tensor := getattr(slot.owner, slot.key, None)):
        return False
    can_be_nan = is_plain(data := local(tensor)) and data.numel() > 1 and data.itemsize > 1
    return data.is_meta or (can_be_nan and bool(data.isnan().all()))


def own_tensors(module: nn.Module) -> dict[str, Any]:
    """Return what the module itself puts in a state dict."""
    return {s.key: s.tensor for s in own_slots(module) if s.is_saved and s.tensor is not None}


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state
