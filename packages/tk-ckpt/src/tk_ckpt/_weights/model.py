"""A model's modules and tensors under their names without wrappers."""

from collections.abc import Collection
from typing import Any

from torch import nn

from tk_ckpt._base.tensors import is_real, local
from tk_ckpt._base.text import some
from tk_ckpt._common.wrappers import FSDP1_CHILD, own_slots, reshard, walk, wrapped_name
from tk_ckpt._weights.formats.mapped import is_plain


class ModelIndex:
    def __init__(self, root: nn.Module) -> None:
        self.root = root
        # By the prefix of their keys, such as "layer1.0.". Parents come first.
        self.modules = dict(walk(root))
        modules = list(root.modules())
        if any(wrapped_name(module) == FSDP1_CHILD for module in modules):
            raise TypeError(
                "FullyShardedDataParallel flattens the parameters; load the weights before "
                "wrapping the model, or shard it with fully_shard."
            )
        reshard(modules)
        self.all_slots = {
            prefix + slot.key: slot
            for prefix, module in self.modules.items()
            for slot in own_slots(module)
            if slot.tensor is not None
        }
        self.slots = {name: slot for name, slot in self.all_slots.items() if slot.is_saved}
        self.names = {prefix[:-1] for prefix in self.modules} | self.slots.keys()

    def tensor(self, name: str) -> Any:
        """Return the state dict's tensor of that name as it is now, or `None`."""
        slot = self.slots.get(name)
        return slot and getattr(slot.owner, slot.key, None)

    def describe_unset(self, settled: Collection[str]) -> list[str]:
        """Name the other tensors that show that they have no values. Garbage does not show."""
        meta, nan = [], []
        for name in [name for name in self.all_slots if name not in settled]:
            tensor = getattr(self.all_slots[name].owner, self.all_slots[name].key, None)
            if tensor is not None and tensor.is_meta:
                meta.append(name)
            elif is_real(tensor) and is_plain(data := local(tensor)) and data.numel() > 1:
                nan += [name] if data.itemsize > 1 and data.isnan().all() else []
        notes = {
            f"Still on the meta device: {some(meta)}. Create them on a real device.": meta,
            f"Not loaded, and NaN as after to_empty(): {some(nan)}. Initialize them.": nan,
        }
        return [note for note, names in notes.items() if names]


def own_tensors(module: nn.Module) -> dict[str, Any]:
    """Return what the module itself puts in a state dict."""
    return {s.key: s.tensor for s in own_slots(module) if s.is_saved and s.tensor is not None}


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state
