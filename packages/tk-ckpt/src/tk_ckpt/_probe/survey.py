"""Find what a script holds that is not in its `state`, by the script's own names for it."""

import contextlib
import inspect
import random
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tk_ckpt._base.tensors import local
from tk_ckpt._probe.digest import GENERATORS, contents, digest, is_stateful, tensors_in
from tk_ckpt._probe.trace import Record
from tk_ckpt._state.per_rank import PerRank

TORCH_GENERATOR = "torch's global generator"
GLOBAL = "global generator"
_DEPTH = 3  # Enough for `trainer.loader.dataset.rng`.
_WIDTH = 64  # A longer list or dict is data, and is not searched.


def survey(record: Record, state: Mapping[str, Any]) -> None:
    """Fill `record` from `state` and from the variables of the calling code."""
    saved = contents(state)
    record.entries = {name: digest(data) for name, data in saved.items()}
    record.generators = {name: digest(data) for name, data in _global_generators().items()}
    tensors = list(tensors_in(saved))
    addresses = {_address(tensor) for tensor in tensors}
    shapes = {t.shape for t in tensors if t.is_floating_point() and t.numel() > 1}
    entries = {id(value.obj if isinstance(value, PerRank) else value) for value in state.values()}

    for name, value in _reachable():
        label = f"`{name}` ({type(value).__name__})"
        record.hazards += _hazards(label, value)
        if id(value) in entries or value is state:
            continue
        # Someone else's object may refuse to give its state; the script must not fail for that.
        with contextlib.suppress(Exception):
            if isinstance(value, GENERATORS):
                record.generators[label] = digest(contents(value))
            elif is_stateful(value) or _is_bag_of_tensors(value):
                data = contents(value)
                held = list(tensors_in(data))
                unsaved = [tensor for tensor in held if _address(tensor) not in addresses]
                if any(t.is_floating_point() and t.shape in shapes for t in unsaved):
                    record.weights[label] = digest(data)
                    addresses.update(map(_address, unsaved))  # Name each tensor once.
                elif is_stateful(value) and (unsaved or not held):
                    record.objects[label] = digest(data)


def _global_generators() -> dict[str, Any]:
    found = {
        TORCH_GENERATOR: torch.get_rng_state(),
        f"NumPy's {GLOBAL}": np.random.get_state(),
        f"Python's {GLOBAL}": repr(random.getstate()),
    }
    if torch.cuda.is_initialized():
        found[f"CUDA's {GLOBAL}"] = torch.cuda.get_rng_state()
    return found


def _address(tensor: torch.Tensor) -> int:
    return int(local(tensor).data_ptr()) if tensor.layout == torch.strided else id(tensor)


def _is_bag_of_tensors(value: object) -> bool:
    """An average kept by hand is often a dict or a list of tensors."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return bool(items) and all(isinstance(item, torch.Tensor) for item in items)


def _hazards(label: str, value: Any) -> Iterator[str]:
    if isinstance(value, DataLoader) and not is_stateful(value):
        yield (
            f"{label} cannot save its position, and draws from the global generator when an "
            "epoch starts. Use tk_data.Loader, and put it in `state`."
        )
    if type(value) is DistributedDataParallel and value.process_group.size() > 2:
        yield (
            f"{label} sums gradients in another order after a restart. "
            "Use tk_dist.parallelize instead."
        )


def _reachable() -> Iterator[tuple[str, Any]]:
    """Yield the callers' variables and what they hold, each under its shortest name."""
    queue = deque(
        (name, value, 0)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if not frame.f_globals.get("__name__", "").startswith(("tk_ckpt", "runpy"))
        for name, value in (*frame.f_locals.items(), *frame.f_globals.items())
        if not name.startswith("__")
    )
    seen = {}  # Holds the values, so that no id is used again.
    while queue:
        name, value, depth = queue.popleft()
        if id(value) in seen or issubclass(type(value), ModuleType | type):
            continue
        seen[id(value)] = value
        yield name, value
        if depth < _DEPTH:
            queue.extend((name + suffix, part, depth + 1) for suffix, part in _parts(value))


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        return [
            (f".{path}.{name}" if path else f".{name}", part)
            for path, module in value.named_modules()
            for name, part in vars(module).items()
            if isinstance(part, GENERATORS)
        ]
    if isinstance(value, dict | list | tuple):
        if len(value) > _WIDTH:
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", part) for key, part in list(items) if isinstance(key, str | int)]
    attributes = list(getattr(value, "__dict__", {}).items())
    # A stateful object answers for its private parts.
    return [
        (f".{name}", part)
        for name, part in attributes
        if not is_stateful(value) or not name.startswith("_") or isinstance(part, GENERATORS)
    ]
