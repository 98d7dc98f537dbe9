"""Elementwise sums of floats whose bits do not depend on the order of the terms.

The exponents are cut into fixed bins, each as wide as a mantissa. An element keeps two integers:
the sums of its terms' digits in the highest bin that any term has reached, and in the bin below.
Digits further down are rounded away from each term alone, so the order cannot matter. The largest
term is always kept whole. This is Demmel and Nguyen's binned summation, with two bins.

Unlike the tree of `tree.py`, it needs the same memory in whatever order the terms arrive: 9 bytes
for a float32 element. Its layout decides the bits of every run, so it must never change.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor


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


class ExactSum:
    """A running sum of flat tensors of one length. `dtype` is float32 or float64."""

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._format = dtype, _FORMATS[dtype]
        self._bins = torch.zeros(length, dtype=torch.uint8, device=device)
        self._sums = torch.zeros(2, length, dtype=self._format.integer, device=device)
        self._terms = 0

    def add(self, rows: Tensor) -> None:
        """Add each row of a matrix."""
        first = self._terms == 0
        self._make_room(self._terms + len(rows))
        for columns in self._pieces(len(rows)):
            terms, sums = rows[:, columns].to(self._dtype), self._sums[:, columns]
            bins = self._bins_of(terms)
            if first:
                self._bins[columns] = bins
            else:
                bins = self._raise_bins(columns, bins)
            scaled = terms * self._scales(bins)
            upper = scaled.round()
            lower = scaled.sub_(upper).mul_(2.0**self._format.digits).round_()
            for total, digits in zip(sums, (upper, lower), strict=True):
                total += digits.to(total.dtype).sum(0, dtype=total.dtype)

    def merge(
        self, size: int, maximum: Callable[[Tensor], None], add: Callable[[Tensor], None]
    ) -> None:
        """Add up the sums of `size` ranks, given their in-place all-reduces."""
        self._make_room(self._terms * size)
        highest = self._bins.clone()
        maximum(highest)
        for columns in self._pieces(1):
            self._raise_bins(columns, highest[columns].to(self._format.integer))
        add(self._sums)

    def quotient(self, divisor: float) -> Tensor:
        """Return the sum over `divisor`. It is NaN wherever a term was not finite."""
        result = torch.empty_like(self._bins, dtype=self._dtype)
        for columns in self._pieces(2):
            upper, lower = self._sums[:, columns].to(self._dtype)
            bins = self._bins[columns].to(self._format.integer)
            total = upper.add_(lower, alpha=2.0**-self._format.digits).div_(divisor)
            torch.div(total, self._scales(bins), out=result[columns])
            result[columns].masked_fill_(self._bins[columns] == self._format.not_finite, torch.nan)
        return result

    def _pieces(self, rows: int) -> Iterator[slice]:
        width = max((_CPU_ELEMENTS if self._bins.is_cpu else _GPU_ELEMENTS) // rows, 1024)
        return (slice(start, start + width) for start in range(0, len(self._bins), width))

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
            self._sums = self._sums.long()

    def _bins_of(self, terms: Tensor) -> Tensor:
        """Return the bin of each column's largest term."""
        integer, digits, bias = self._format
        exponents = terms.abs().view(integer).amax(0) >> (digits - 1)
        is_not_finite = (exponents + 1) >> (2 * bias).bit_length()
        # This is exponents // digits, for which CPUs have no vector instruction.
        return (exponents.mul_(2**16 // digits + 1) >> 16).add_(is_not_finite)

    def _scales(self, bins: Tensor) -> Tensor:
        """Return the powers of two that make each bin's lowest digit worth 1."""
        _, digits, bias = self._format
        return (torch.rsub(bins, 2 * bias - 1, alpha=digits) << (digits - 1)).view(self._dtype)

    def _raise_bins(self, columns: slice, at_least: Tensor) -> Tensor:
        """Move elements up to these bins, unless they are higher already. Return their bins."""
        old = self._bins[columns].to(at_least.dtype)
        new = torch.maximum(old, at_least)
        self._bins[columns] = new
        # Masks of all ones or all zeros, which are several times faster than `torch.where`.
        rise = new - old
        stays, rises_by_one_at_most = (rise - 1) >> 31, rise.sub_(2) >> 31
        upper, lower = self._sums[:, columns]
        lower.bitwise_and_(stays).add_(upper & rises_by_one_at_most.bitwise_xor_(stays))
        upper.bitwise_and_(stays)
        return new
