"""Fingerprint `state`, and whatever the script holds beside it."""

import contextlib
import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from tk_ckpt._base.tensors import local
from tk_ckpt._base.tree import ATOMS, children
from tk_ckpt._common.generators import is_generator
from tk_ckpt._drill.probe.digest import (
    digest,
    digest_parts,
    digest_whole,
    tensors_in,
)
from tk_ckpt._drill.probe.script import Variable, is_stateful
from tk_ckpt._drill.probe.trace import Record
from tk_ckpt._state.capture import saved_form
from tk_ckpt._state.per_rank import PerRank

GLOBAL = "global generator"
TORCH_GENERATOR = f"torch's {GLOBAL}"
_STEERING = (torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)
_NUMBERS = (bool, int, float, np.generic)
# A larger tensor or a longer list is probably the dataset, and too slow to read at every step.
_MOST_ELEMENTS, _MOST_ITEMS = 1 << 21, 1000


def survey(
    record: Record, state: Mapping[str, Any], variables: Iterable[Variable], restored: int | None
) -> None:
    """Fill in `record`. `restored` is the step from which this attempt resumed."""
    entries = {n: value.obj if isinstance(value, PerRank) else value for n, value in state.items()}
    saved = {name: saved_form(value) for name, value in entries.items()}
    for name, value in entries.items():
        if isinstance(value, nn.Module | torch.optim.Optimizer):
            record.entries[name] = {"": digest_whole(saved[name])}
        else:
            record.entries[name] = digest_parts(saved[name])
        # A Run or a Table only counts rows, and the drill reads the rows themselves. A meter makes
        # up for a flush that followed the save when the next step begins.
        if type(value).__module__.startswith("tk_log") and (
            hasattr(value, "log") or record.step == restored
        ):
            record.unsettled.append(name)
    record.generators = {name: digest(data) for name, data in _global_generators().items()}
    _survey_modules(record, {n: m for n, m in entries.items() if isinstance(m, nn.Module)})

    outside = _Outside(record, tensors_in(saved))
    inside = {id(value) for value in (state, *_objects_in(entries))}
    answered: tuple[str, ...] = ()  # What starts so is part of something that was recorded whole.
    for name, value, is_own in variables:
        if type(value) in ATOMS:
            if not name.startswith(answered):
                outside.add_variable(name, value)
            continue
        record.hazards += _hazards(name, value)
        if value is state:
            answered += (f"{name}[",)
        if id(value) in inside:
            continue
        # Someone else's object may refuse to give its state; the script must not fail for that.
        with contextlib.suppress(Exception):
            if outside.add_object(name, value):
                answered += (f"{name}.", f"{name}[")
            elif is_own and not name.startswith(answered):
                outside.add_variable(name, value)


def _objects_in(value: Any) -> Iterator[Any]:
    """Yield all in `value` that a restore updates in place."""
    if isinstance(value, PerRank):
        value = value.obj
    if value is not None and not isinstance(value, (*_NUMBERS, str)):
        yield value
    for _, item in children(value) or ():
        yield from _objects_in(item)


class _Outside:
    """Sorts what is not in `state` into the record's dicts."""

    def __init__(self, record: Record, saved: list[torch.Tensor]) -> None:
        self._record = record
        self._known = {_address(tensor) for tensor in saved}
        self._shapes = {t.shape for t in saved if t.is_floating_point() and t.numel() > 1}

    def add_object(self, name: str, value: Any) -> bool:
        """Record a generator, a stateful object or a set of weights. Return whether it is one."""
        record, label = self._record, f"`{name}` ({type(value).__name__})"
        if is_generator(value):
            record.generators[label] = digest(value)
            return True
        if not is_stateful(value) and not _is_bag_of_tensors(value):
            return False
        data = saved_form(value)
        held = tensors_in(data)
        unsaved = [tensor for tensor in held if _address(tensor) not in self._known]
        if isinstance(value, _STEERING):
            record.steering.append(label)
        if any(t.is_floating_point() and t.shape in self._shapes for t in unsaved):
            record.weights[label] = digest(data)
            self._known.update(map(_address, unsaved))  # Name each tensor once.
        elif is_stateful(value) and (unsaved or not held):
            record.objects[label] = digest(parts := digest_parts(data))
            record.object_parts[label] = list(parts)
        else:
            return False
        return True

    def add_variable(self, name: str, value: Any) -> None:
        if value is None or isinstance(value, _NUMBERS):
            text = str(value)  # Not a digest, so that the report can show it.
        elif isinstance(value, torch.Tensor | np.ndarray):
            if np.prod(value.shape) > _MOST_ELEMENTS:
                return
            if isinstance(value, torch.Tensor) and _address(value) in self._known:
                return
            text = f"#{digest(value)}"
        elif isinstance(value, list | deque | set) and len(value) <= _MOST_ITEMS:
            if not all(isinstance(item, (*_NUMBERS, torch.Tensor)) for item in value):
                return
            text = f"#{len(value)}"
            if not isinstance(next(iter(value), None), torch.Tensor):
                text = f"#{digest(value)}"
        else:
            return
        self._record.variables[f"`{name}`"] = text


def _survey_modules(record: Record, modules: dict[str, nn.Module]) -> None:
    for name, module in modules.items():
        modes = bytes(part.training for part in module.modules())
        trained = bytes(parameter.requires_grad for parameter in module.parameters())
        record.modes[f"the train or eval mode of `{name}`"] = digest(modes)
        record.modes[f"requires_grad in `{name}`"] = digest(trained)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if parameters and not record.update:
            record.update = [digest(parameters[-1]), digest(parameters[-1].grad)]


def _global_generators() -> dict[str, Any]:
    found = {
        TORCH_GENERATOR: torch.get_rng_state(),
        f"NumPy's {GLOBAL}": np.random.get_state(legacy=False),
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


def _hazards(name: str, value: Any) -> Iterator[str]:
    label = f"`{name}` ({type(value).__name__})"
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
    for layer in value.modules() if isinstance(value, nn.Module) else ():
        is_rnn = isinstance(layer, nn.RNNBase) and layer.dropout and layer.num_layers > 1
        if is_rnn and next(layer.parameters()).is_cuda:
            yield (
                f"{type(layer).__name__}(dropout=...) draws from cuDNN's own generator, which no "
                "checkpoint can hold. Stack single layers, with nn.Dropout between them."
            )
    if type(value) is itertools.cycle:
        yield (
            f"{label} replays a copy of its first pass, which no checkpoint holds. Use "
            "`loader.steps()`, which never ends, and put that loader in `state`."
        )
