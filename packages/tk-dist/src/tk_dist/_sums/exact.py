"""Elementwise sums of floats whose bits do not depend on the order of the terms.

The exponents are cut into fixed bins, each as wide as a mantissa. An element keeps two integers:
the sums of its terms' digits in the highest bin that any term has reached, and in the bin below.
Digits further down are rounded away from each term alone, so the order cannot matter. The largest
term is always kept whole. This is Demmel and Nguyen's binned summation, with two bins.

Unlike the tree of `tree.py`, it needs the same memory in whatever order the terms arrive: 9 bytes
for a float32 element. Its layout decides the bits of every run, so it must never change.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tk_dist._common import logger
from tk_dist._torch import mark_dynamic


class _Format(NamedTuple):
    integer: torch.dtype  # As wide as the float.
    digits: int  # Of the mantissa, and so of a bin.
    bias: int

    @property
    def not_finite(self) -> int:
        """The bin of an element that has had an infinite or NaN term."""
        return (2 * self.bias + 1) // self.digits + 1


_FORMATS = {
    torch.float32: _Format(torch.int32, 24, 127),
    torch.float64: _Format(torch.int64, 53, 1023),
}
# Elements worked on at once: what fits a CPU's cache, and enough to keep a GPU busy.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**17, 2**25
_FUSED_FROM = 2**20  # Elements. Fewer would not repay the compiler's time.
_FUSED_ROWS = 8  # Added by one kernel, in which the compiler unrolls them.


class ExactSum:
    """A running sum of flat tensors of one length. `dtype` is float32 or float64."""

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._format = dtype, _FORMATS[dtype]
        self._bins = torch.zeros(length, dtype=torch.uint8, device=device)
        self._sums = [torch.zeros_like(self._bins, dtype=self._format.integer) for _ in range(2)]
        self._terms = 0

    def add(self, rows: Tensor) -> None:
        """Add each row of a matrix."""
        self._make_room(self._terms + len(rows))
        if rows.numel() >= _FUSED_FROM:
            for some in rows.split(_FUSED_ROWS):
                kernel = _fused(len(some), some.dtype, self._sums[0].dtype, some.device)
                (kernel or _add_in_pieces)(some, self._bins, *self._sums)
        else:
            _add_in_pieces(rows, self._bins, *self._sums)

    def merge(
        self, size: int, maximum: Callable[[Tensor], None], add: Callable[[Tensor], None]
    ) -> None:
        """Add up the sums of `size` ranks, given their in-place all-reduces."""
        self._make_room(self._terms * size)
        highest = self._bins.clone()
        maximum(highest)
        for part in _pieces(self._bins, 1):
            at_least = highest[part].to(self._format.integer)
            _raise_bins(at_least, self._bins[part], *(total[part] for total in self._sums))
        for total in self._sums:
            add(total)

    def quotient(self, divisor: float) -> Tensor:
        """Return the sum over `divisor`. It is NaN wherever a term was not finite."""
        result = torch.empty_like(self._bins, dtype=self._dtype)
        for columns in _pieces(self._bins, 2):
            upper, lower = (total[columns].to(self._dtype) for total in self._sums)
            bins = self._bins[columns].to(self._format.integer)
            total = upper.add_(lower, alpha=2.0**-self._format.digits).div_(divisor)
            torch.div(total, _scales(bins, self._dtype), out=result[columns])
            result[columns].masked_fill_(self._bins[columns] == self._format.not_finite, torch.nan)
        return result

    def _make_room(self, terms: int) -> None:
        """Widen the integers if that many terms could overflow them."""
        self._terms = terms
        largest = terms * 2 ** (self._format.digits - 1)
        if largest >= 2**63:
            raise ValueError(
                f"Cannot add {terms} float64 gradients exactly; the limit is 2047. Use fewer and "
                "larger micro-batches."
            )
        if largest >= 2**31:
            self._sums = [total.long() for total in self._sums]


def _pieces(bins: Tensor, rows: int) -> Iterator[slice]:
    width = max((_CPU_ELEMENTS if bins.is_cpu else _GPU_ELEMENTS) // rows, 1024)
    return (slice(start, start + width) for start in range(0, len(bins), width))


def _add_in_pieces(rows: Tensor, bins: Tensor, upper: Tensor, lower: Tensor) -> None:
    for part in _pieces(bins, len(rows)):
        _add(rows[:, part], bins[part], upper[part], lower[part])


def _add(rows: Tensor, bins: Tensor, upper: Tensor, lower: Tensor) -> None:
    terms = rows.to(torch.promote_types(rows.dtype, torch.float32))
    scaled = terms * _scales(_raise_bins(_bins_of(terms), bins, upper, lower), terms.dtype)
    high = scaled.round()
    low = scaled.sub_(high).mul_(2.0 ** _FORMATS[terms.dtype].digits).round_()
    upper += high.to(upper.dtype).sum(0, dtype=upper.dtype)
    lower += low.to(lower.dtype).sum(0, dtype=lower.dtype)


@functools.cache
def _fused(
    count: int, dtype: torch.dtype, integer: torch.dtype, device: torch.device
) -> Callable[..., None] | None:
    """Return `_add` as one kernel for `count` rows, if it compiles and gives the plain bits."""
    options: Any = {"unroll_reductions_threshold": _FUSED_ROWS + 1}
    compiled = torch.compile(_add, dynamic=False, options=options)

    def kernel(rows: Tensor, *state: Tensor) -> None:
        tensors = [tensor.detach() for tensor in (rows, *state)]
        for tensor in tensors:
            mark_dynamic(tensor, tensor.ndim - 1)  # One kernel serves units of all lengths.
        compiled(*tensors)

    def trial(add: Callable[..., None]) -> Tensor:
        # Random bits have every exponent, with subnormals, infinities and NaN among them.
        noise = torch.Generator().manual_seed(0)
        shape = 3, count, (_FUSED_FROM // 8 + 7) * dtype.itemsize
        terms = torch.randint(256, shape, dtype=torch.uint8, generator=noise, device="cpu")
        terms = terms.view(dtype).to(device)
        bins = torch.zeros(terms.shape[2], dtype=torch.uint8, device=device)
        sums = [torch.zeros_like(bins, dtype=integer) for _ in range(2)]
        for rows in terms:
            add(rows.clone(), bins, *sums)
        finite = terms.isfinite().flatten(0, 1).all(0)  # The digits of the others are never read.
        return torch.cat([bins, *(total[finite] for total in sums)])

    try:
        if torch.equal(trial(kernel), trial(_add_in_pieces)):
            return kernel
        reason = "its bits differ"
    except Exception as error:  # The compiler needs Triton or a C++ compiler, and has faults.
        reason = type(error).__name__
    logger.warning(
        "FSDP2's gradient sums cannot use a fused kernel (%s). They have the same bits, but are "
        "slower.",
        reason,
    )
    return None


def _bins_of(terms: Tensor) -> Tensor:
    """Return the bin of each column's largest term."""
    integer, digits, bias = _FORMATS[terms.dtype]
    exponents = terms.abs().view(integer).amax(0) >> (digits - 1)
    is_not_finite = (exponents + 1) >> (2 * bias).bit_length()
    # This is exponents // digits, for which CPUs have no vector instruction.
    return (exponents.mul_(2**16 // digits + 1) >> 16).add_(is_not_finite)


def _scales(bins: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the powers of two that make each bin's lowest digit worth 1."""
    _, digits, bias = _FORMATS[dtype]
    return (torch.rsub(bins, 2 * bias - 1, alpha=digits) << (digits - 1)).view(dtype)


def _raise_bins(at_least: Tensor, bins: Tensor, upper: Tensor, lower: Tensor) -> Tensor:
    """Move elements up to these bins, unless they are higher already. Return their bins."""
    old = bins.to(at_least.dtype)
    new = torch.maximum(old, at_least)
    bins.copy_(new)
    # Masks of all ones or all zeros, which are several times faster than `torch.where`.
    rise = new - old
    stays, rises_by_one_at_most = (rise - 1) >> 31, rise.sub_(2) >> 31
    lower.bitwise_and_(stays).add_(upper & rises_by_one_at_most.bitwise_xor_(stays))
    upper.bitwise_and_(stays)
    return new
