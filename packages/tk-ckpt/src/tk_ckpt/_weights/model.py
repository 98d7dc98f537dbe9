"""A model's modules and tensors under their names without wrappers, and its custom loading code."""

from collections.abc import Callable
from typing import Any

from torch import nn

from tk_ckpt import _torch
from tk_ckpt._common.wrappers import FSDP1_CHILD, own_slots, reshard, walk, wrapped_name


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


def own_tensors(module: nn.Module) -> dict[str, Any]:
    """Return what the module itself puts in a state dict."""
    return {s.key: s.tensor for s in own_slots(module) if s.is_saved and s.tensor is not None}


def is_torchs(hook: Callable[..., Any]) -> bool:
    """Tell whether a hook is torch's own. Those neither fail nor look at the loaded values."""
    return str(getattr(hook, "__module__", "")).startswith("torch.")


def reads_state(module: nn.Module) -> bool:
    """Tell whether the module has a custom pre-hook or `_load_from_state_dict`."""
    home = _torch.loader_of(type(module)).__module__
    # These only add or remove BatchNorm's counter.
    harmless = home.startswith(("torch.nn.modules.", "torchvision.ops."))
    return not (harmless and all(map(is_torchs, _torch.load_pre_hooks(module).values())))


def has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state
