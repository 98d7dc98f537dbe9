"""A short fingerprint of any state, also of one that no checkpoint could hold."""

import numbers
import random
from collections import deque
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch
import xxhash

from tk_ckpt._base.tensors import local
from tk_ckpt._state.per_rank import PerRank

_SEQUENCES = (list, tuple, deque)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_stateful(value: object) -> bool:
    # Asks the type, since any of a script's objects comes here, and `__getattr__` may do anything.
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def contents(value: Any) -> Any:
    """Replace generators and stateful objects, at any depth, by their state."""
    if isinstance(value, PerRank):
        return contents(value.obj)
    if is_stateful(value):
        return contents(value.state_dict())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return repr(value.getstate())
    if isinstance(value, Mapping):
        return {key: contents(item) for key, item in value.items()}
    if isinstance(value, _SEQUENCES):
        return [contents(item) for item in value]
    return value


def tensors_in(data: Any) -> Iterator[torch.Tensor]:
    if isinstance(data, torch.Tensor):
        yield data
    elif isinstance(data, (Mapping, *_SEQUENCES)):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from tensors_in(item)


def digest(data: Any) -> str:
    if isinstance(data, torch.Tensor):
        flat = local(data).to_dense().cpu().resolve_conj().contiguous().flatten()
        # `as_strided`, since one element counts as contiguous whatever its stride.
        raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
        return xxhash.xxh3_64_hexdigest(raw.numpy().data)
    if isinstance(data, np.ndarray):
        return xxhash.xxh3_64_hexdigest(data.tobytes())
    if isinstance(data, Mapping):
        parts = sorted(digest(item) for item in data.items())
    elif isinstance(data, Set):
        parts = sorted(digest(item) for item in data)
    elif isinstance(data, _SEQUENCES):
        parts = [digest(item) for item in data]
    elif isinstance(data, int):
        parts = [hex(data)]  # repr refuses very large ones.
    elif isinstance(data, numbers.Number | np.generic | str | bytes):
        parts = [repr(data)]
    else:
        parts = [type(data).__name__]  # Its repr may hold an address.
    return xxhash.xxh3_64_hexdigest(" ".join(parts).encode())
