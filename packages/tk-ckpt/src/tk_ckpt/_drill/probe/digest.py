"""A short fingerprint of any state, also of one that no checkpoint could hold."""

import random
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch
import xxhash

from tk_ckpt._base.tensors import local
from tk_ckpt._base.tree import ATOMS, SEQUENCES, children
from tk_ckpt._common.generators import get_state, is_generator

TENSORS = "tensors:"  # Starts the digest of a part that holds more than single numbers.
_MOST_PARTS = 64  # A dict with more keys is data, and gets one digest.


def _children(data: Any) -> Iterable[tuple[Any, Any]] | None:
    return data.items() if isinstance(data, Mapping) else children(data)


def _leaves(data: Any) -> Iterator[Any]:
    """Yield all but containers, numbers and text."""
    if isinstance(data, torch.Tensor) or (items := _children(data)) is None:
        yield data
    else:
        for _, item in items:
            if type(item) not in ATOMS:
                yield from _leaves(item)


def tensors_in(data: Any) -> list[torch.Tensor]:
    return [leaf for leaf in _leaves(data) if isinstance(leaf, torch.Tensor)]


def digest_parts(data: Any, path: str = "") -> dict[str, str]:
    """Digest each named part alone, so that a meter's step times can be told from its loss."""
    if type(data) in ATOMS:
        return {path: digest(data)}
    if isinstance(data, list) and data and all(type(row) is dict for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        data = {key: [row.get(key) for row in data] for key in keys}
    items = {} if type(data) in SEQUENCES else dict(_children(data) or {})
    is_empty_dict = isinstance(data, Mapping) and not data
    is_named = 0 < len(items) <= _MOST_PARTS and all(isinstance(key, str) for key in items)
    if is_empty_dict or (is_named and path.count("/") < 3):
        parts: dict[str, str] = {}
        for key, item in items.items():
            parts |= digest_parts(item, f"{path}/{key}")
        return parts
    return {path: digest_whole(data)}


def digest_whole(data: Any) -> str:
    def is_many(leaf: Any) -> bool:
        is_array = isinstance(leaf, torch.Tensor | np.ndarray)
        return leaf.shape not in ((), (1,)) if is_array else is_generator(leaf)

    return TENSORS * any(map(is_many, _leaves(data))) + digest(data)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether NumPy can show its bytes as they lie, which is the quickest way."""
    is_dense = tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()
    return is_dense and tensor.dtype in (torch.float32, torch.int64, torch.uint8)


def digest(data: Any) -> str:
    if type(data) in ATOMS:
        text = hex(data) if type(data) is int else ascii(data)  # repr refuses very large ints.
        return text if len(text) < 40 else xxhash.xxh3_64_hexdigest(text.encode())
    if type(data) is torch.Tensor and _is_plain(data):
        return xxhash.xxh3_64_hexdigest(data.detach().numpy().data)
    if isinstance(data, torch.Tensor):
        flat = local(data).to_dense().cpu().resolve_conj().contiguous().flatten()
        # `as_strided`, since one element counts as contiguous whatever its stride.
        raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
        return xxhash.xxh3_64_hexdigest(raw.numpy().data)
    if isinstance(data, np.ndarray) and not data.dtype.hasobject:
        return xxhash.xxh3_64_hexdigest(data.tobytes())
    if isinstance(data, random.Random):  # Its 625 numbers are slow to digest one by one.
        words = [repr(data.getstate())]
    elif is_generator(data):
        words = [digest(get_state(data))]
    elif isinstance(data, Mapping):
        words = sorted(digest(key) + digest(item) for key, item in data.items())
    elif isinstance(data, Set):
        words = sorted(digest(item) for item in data)
    elif (items := children(data)) is not None:
        words = [digest(item) for _, item in items]
    else:
        words = [re.sub(r" at 0x[0-9a-fA-F]+", "", repr(data))]
    return xxhash.xxh3_64_hexdigest(" ".join(words).encode(errors="backslashreplace"))
