"""What lets the last step be saved later, on leaving the block.

By then the script may have evaluated, drawn samples, or fetched one more batch before a `break`.
A longer run does none of that at this step, and a rerun does it again. So each `maybe_save` notes
the little that such code changes, and the save puts it back for a moment.
"""

import contextlib
import ctypes
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tk_ckpt._common import generators
from tk_ckpt._save.weights import Sampler, Weights, evenly, fingerprints
from tk_ckpt._state.objects import is_stateful
from tk_ckpt._state.per_rank import PerRank

_MOST_FIELDS = 100  # A larger dict is data, and holds no count of epochs.
_MT19937_BYTES = 4 * (624 + 1)  # Its words and its position.

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]  # A getter and its setter.


class LastStep:
    def __init__(self, weights: Weights) -> None:
        self.step, state = -1, weights.state
        self._state, self._modules, self._names = state, weights.modules, set(state)
        self._objects = [(name, value) for name, value in state.items() if is_stateful(value)]
        slots = evenly(weights.trained(), 32) + evenly(weights.parameters + weights.buffers, 16)
        self._sampler = Sampler(list({id(slot): slot for slot in slots}.values()), spread=False)
        loaders = {id(obj): obj for _, obj in weights.objects if hasattr(type(obj), "_bookmark")}
        self._loaders = list(loaders.values())
        self._generators = _generators(state, weights)
        self._counters = _counters(state)

    def note(self, step: int) -> None:
        self.step = step
        self._sample = self._sampler.take()
        self._modes = [module.training for module in self._modules]
        self._draws = [get() for get, _ in self._generators]
        self._bookmarks = [loader._bookmark() for loader in self._loaders]
        self._counts = [holder.get(key) for holder, key in self._counters]

    def is_stale(self) -> bool:
        """Tell whether the script has removed an entry, or put another object in its place."""
        state = self._state
        return not self._names <= state.keys() or any(state[k] is not v for k, v in self._objects)

    def weights_have_changed(self) -> bool:
        return self.is_stale() or fingerprints(self._sampler.take()) != fingerprints(self._sample)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        marks = list(zip(self._loaders, self._bookmarks, strict=True))
        ended = [(loader, mark) for loader, mark in marks if loader._has_left_epoch(mark)]
        # Once an epoch has been counted, a restart will not repeat the code at its end. So what
        # that code has drawn stays drawn.
        moved_on = ended or self._counts != [holder.get(key) for holder, key in self._counters]
        with contextlib.ExitStack() as stack:
            for loader, mark in ended or marks:
                stack.enter_context(loader._rewound_to(mark))
            for module, mode in zip(self._modules, self._modes, strict=True):
                if module.training != mode:
                    stack.callback(setattr, module, "training", module.training)
                    module.training = mode
            draws = zip(self._generators, self._draws, strict=True)
            for (get, put), then in () if moved_on else draws:
                stack.callback(put, get())
                put(then)
            yield


class _NumpyState:
    """NumPy's global state is slow to read, and its ctypes interface shows when it has changed."""

    _raw: bytes | None = None
    _state: Any = None

    def get(self) -> Any:
        bits, raw = np.random.get_bit_generator(), None  # type: ignore[attr-defined]
        if type(bits) is np.random.MT19937:
            raw = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        # A cached Gaussian is the one value that is drawn without changing those bytes.
        if raw is None or raw != self._raw or self._state["has_gauss"]:
            self._state, self._raw = np.random.get_state(legacy=False), raw
        return self._state


def _generators(state: Mapping[str, Any], weights: Weights) -> list[Accessors]:
    own = [value.obj if isinstance(value, PerRank) else value for value in state.values()]
    found: list[Accessors] = [
        (functools.partial(generators.get_state, one), functools.partial(generators.set_state, one))
        for one in filter(generators.is_generator, own)
    ]
    if weights.optimizers or any(hasattr(type(one), "_holds_global_generators") for one in own):
        gpus = torch.cuda.default_generators  # Empty until CUDA has started.
        found += [(one.get_state, one.set_state) for one in (torch.default_generator, *gpus)]
        found.append((random.getstate, random.setstate))
        found.append((_NumpyState().get, np.random.set_state))
    return found


def _counters(state: Mapping[str, Any]) -> list[tuple[Mapping[str, Any], str]]:
    """Return the integers in `state` and directly in its entries, such as a scheduler's epoch."""
    holders: list[Any] = [state]
    for value in state.values():
        if not type(value).__module__.startswith("tk_") and not isinstance(value, torch.nn.Module):
            holders.append(value if isinstance(value, dict) else getattr(value, "__dict__", {}))
    small = (holder for holder in holders if len(holder) <= _MOST_FIELDS)
    return [(holder, key) for holder in small for key in holder if type(holder[key]) is int]
