"""`all_reduce` of numbers, tensors, NumPy arrays and dicts of them."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tk_dist._collectives import Header, header_or_value
from tk_dist._common.groups import check_group
from tk_dist._group import Group, gather_objects, plain_tensors, size_of
from tk_dist._sums.ordered import reduce_dense
from tk_dist._sums.workspace import Combine, one_each
from tk_dist._waiting.ranks import waiting

Op = Literal["sum", "mean", "max", "min"]
Path = tuple[Any, ...]  # The keys that lead to a value in nested dicts.

_COMBINE: dict[str, Combine] = {
    "sum": torch.add,
    "mean": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


class _ArrayHeader(Header):
    """Describes a NumPy array, which travels as a CPU tensor."""


@plain_tensors()
def all_reduce(value: Any, op: Op = "sum", *, group: Group = None) -> Any:
    """Return the `"sum"`, `"mean"`, `"max"` or `"min"` over the ranks. Call this on every rank.

    `value` is a number, a tensor, a NumPy array or a dict of them, and is not changed. Dicts may
    nest, and their keys may be in any order. Every rank gets the same bits, and NaN on one rank
    gives NaN.

    Integers stay exact: Python's at any size, and tensors and arrays are summed as int64. Their
    mean is a float64. Tensors come back on their own device, with no autograd history.

    `group` has the ranks to reduce over. The default is all ranks.

    Examples:
        >>> all_reduce({"correct": 7, "loss": torch.tensor(0.5)})
        {'correct': 7, 'loss': tensor(0.5000)}
        >>> all_reduce(np.array([3, 0, 4]))
        array([3, 0, 4])
    """
    if op not in _COMBINE:
        raise ValueError(f"op={op!r} is not one of 'sum', 'mean', 'max' and 'min'.")
    check_group(group)
    call = f"all_reduce(op={op!r})"
    with waiting(call, group):
        return _rebuild(value, (), _reduce_leaves(_flatten(value, ()), op, group, call))


def _reduce_leaves(own: Mapping[Path, Any], op: Op, group: Group, call: str) -> dict[Path, Any]:
    ranks = gather_objects({path: _describe(leaf) for path, leaf in own.items()}, group, call=call)
    for rank, theirs in enumerate(ranks):
        if odd := theirs.keys() ^ ranks[0].keys():
            raise ValueError(
                f"all_reduce needs the same keys on every rank, but only one of ranks 0 and {rank} "
                f"has {', '.join(sorted(map(_name, odd)))}."
            )

    results, tensors = {}, {}
    for path in ranks[0]:
        leaves = [theirs[path] for theirs in ranks]
        for rank, leaf in enumerate(leaves):
            if not isinstance(leaf, Header | int | float):
                raise TypeError(
                    "all_reduce takes numbers, dense tensors, NumPy arrays of numbers and dicts of "
                    f"them, but {_name(path)} on rank {rank} is {leaf}."
                )
        if any(isinstance(leaf, Header) for leaf in leaves):
            tensors[path] = _operand(own[path], leaves, op, path)
        else:
            results[path] = _reduce_numbers(leaves, op)
    divisor = size_of(group) if op == "mean" else 1
    reduce_dense(tensors, [tensors], one_each(group), group, divisor=divisor, combine=_COMBINE[op])
    for path, total in tensors.items():
        results[path] = _like(own[path], [theirs[path] for theirs in ranks], total, op)
    return results


def _describe(leaf: Any) -> Header | float | str:
    """Return a number itself, a header, or a phrase for the error if `leaf` cannot be reduced."""
    if isinstance(leaf, int | float):
        return leaf
    if isinstance(leaf, np.ndarray) and not isinstance(leaf, np.ma.MaskedArray):
        if leaf.dtype.char not in "?bBhHiIlLqQefdFD":
            return f"an array of dtype {leaf.dtype}"
        if leaf.dtype.kind == "u" and leaf.size and int(leaf.max()) >= 2**63:
            return "an array with a value too large for int64"
        return _ArrayHeader(leaf.shape, _as_tensor(np.empty(0, leaf.dtype)).dtype, is_cuda=False)
    header = header_or_value(leaf)
    return header if isinstance(header, Header) else f"of type {type(leaf).__name__}"


def _as_tensor(array: NDArray[Any]) -> Tensor:
    """Copy an array. torch cannot add wide unsigned integers, or read another byte order."""
    wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1
    dtype = np.int64 if wide_unsigned else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.array(array, dtype, order="C"))


def _like(own: Any, leaves: Sequence[Header | float], total: Tensor, op: Op) -> Any:
    """Return `total` as the kind of value that this rank gave. A number follows the others."""
    if isinstance(own, Tensor):
        return total
    if not isinstance(own, np.ndarray):
        first = next(leaf for leaf in leaves if isinstance(leaf, Header))
        return total.numpy() if isinstance(first, _ArrayHeader) else total
    array = total.numpy()
    if op in ("max", "min") and own.dtype.kind == "u" and array.dtype == np.int64:
        narrow = array.astype(own.dtype)
        return narrow if np.array_equal(narrow, array) else array
    return array


def _flatten(value: Any, path: Path) -> dict[Path, Any]:
    if isinstance(value, Mapping):
        inner = (_flatten(item, (*path, key)) for key, item in value.items())
        return {where: leaf for leaves in inner for where, leaf in leaves.items()}
    return {path: value.item() if isinstance(value, np.generic) else value}


def _rebuild(value: Any, path: Path, results: Mapping[Path, Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _rebuild(item, (*path, key), results) for key, item in value.items()}
    return results[path]


def _name(path: Path) -> str:
    return "value" + "".join(f"[{key!r}]" for key in path)


def _reduce_numbers(numbers: Sequence[float], op: Op) -> float:
    if op in ("sum", "mean"):
        # Not `sum`, whose rounding changed in Python 3.12.
        total: float = functools.reduce(operator.add, numbers, 0)
        return total / len(numbers) if op == "mean" else total
    pick = max if op == "max" else min
    return next((number for number in numbers if number != number), pick(numbers))


def _operand(own: Any, leaves: Sequence[Header | float], op: Op, path: Path) -> Tensor:
    """Return a copy of this rank's value, in the shape and dtype of the result.

    A rank that had no batches often still holds the plain 0 that its total started from.
    """
    headers = [leaf for leaf in leaves if isinstance(leaf, Header)]
    if len({header.shape for header in headers}) > 1:
        shapes = [list(leaf.shape) if isinstance(leaf, Header) else [] for leaf in leaves]
        raise ValueError(
            f"all_reduce needs one shape on every rank, but {_name(path)} has the shapes {shapes}. "
            "all_gather joins tensors of different lengths."
        )
    dtype = functools.reduce(torch.promote_types, (header.dtype for header in headers))
    if not (dtype.is_floating_point or dtype.is_complex):
        if op == "mean" or any(isinstance(leaf, float) for leaf in leaves):
            dtype = torch.float64
        elif op == "sum" or len(headers) < len(leaves):
            dtype = torch.int64
    if isinstance(own, np.ndarray):
        return _as_tensor(own).to(dtype)
    if isinstance(own, Tensor):
        return own.to(dtype, copy=True)
    device = "cuda" if headers[0].is_cuda else "cpu"
    return torch.full(headers[0].shape, own, dtype=dtype, device=device)
