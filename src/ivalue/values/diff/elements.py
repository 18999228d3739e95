"""Compare the elements of two arrays, a block at a time."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ivalue.tensors.blocks import ExpansionBudget, blocks
from ivalue.tensors.bridge import Array, array_dtype
from ivalue.tensors.refs import Box, ConvertedRef, TensorRef, boxes_of

INEXACT = ("float", "complex")
_MARGIN = 0.9999
_READ_AT_ONCE = 1 << 20
_READ_INTO_CACHE = 1 << 16  # three times as fast, where a read costs no more than its bytes
_PIECE = 1 << 13  # BLAS also keeps to one thread below 10,000 elements


class Sums(NamedTuple):
    """Sums of products over the elements of two tensors, from which their distance follows."""

    left: float = 0.0
    right: float = 0.0
    product: float = 0.0
    gap: float = 0.0

    def plus(self, other: Sums, times: int = 1) -> Sums:
        return Sums(*[mine + theirs * times for mine, theirs in zip(self, other, strict=True)])

    @property
    def relative(self) -> float:
        """The norm of the change over that of the left side; infinite where that is all zeros."""
        if not self.gap:
            return 0.0
        is_known = self.left and math.isfinite(self.gap)
        return math.sqrt(self.gap / self.left) if is_known else math.inf

    @property
    def cosine(self) -> float | None:
        if not (self.left and self.right and all(map(math.isfinite, self))):
            return None
        return max(-1.0, min(1.0, self.product / math.sqrt(self.left) / math.sqrt(self.right)))


class Mismatch(NamedTuple):
    """How many elements differ, the largest absolute error among them, and the sums over all."""

    elements: int = 0
    error: float = 0.0
    sums: Sums = Sums()


NO_MISMATCH = Mismatch()


def compare_elements(
    left: Any, right: Any, rtol: float, atol: float, budget: ExpansionBudget, measure: bool
) -> Mismatch:
    """Compare two arrays or refs of one shape. NaN equals NaN; tolerances apply to floats only.

    Tensors that agree have sums only with `measure`. The caller silences NumPy's floating-point
    warnings, which costs too much to do for each pair.
    """
    size = left.size
    if not size:
        return NO_MISMATCH
    if isinstance(left, TensorRef) or isinstance(right, TensorRef):
        budget.charge(left.nbytes, left, right)
        return _compare_unread(left, right, rtol, atol, measure)
    if 0 in left.strides:  # what is expanded on both sides is compared once
        steps = zip(left.strides, right.strides, strict=True)
        once = tuple(slice(None) if any(pair) else slice(1) for pair in steps)
        left, right = left[once], right[once]
    budget.charge(left.nbytes, left, right)
    if left.ndim > 1 and not left.flags.c_contiguous:  # follow the order in memory
        order = np.argsort(np.abs(left.strides))[::-1]
        left, right = left.transpose(order), right.transpose(order)
    found, agreeing = [], []
    for pair in zip(blocks(left), blocks(right), strict=True):
        if _agree(*pair, rtol, atol):
            agreeing.append(pair)
        else:
            found += _measured(*pair, rtol, atol)
    if not (found or measure):
        return NO_MISMATCH
    for pair in agreeing:
        found += _measured(*pair, rtol, atol)
    return _total(found, size // left.size)


def _compare_unread(left: Any, right: Any, rtol: float, atol: float, measure: bool) -> Mismatch:
    """Hold one block of each side at a time. Those before the first difference are read twice."""
    sides = [side if isinstance(side, TensorRef) else ConvertedRef(side) for side in (left, right)]

    def read(box: Box) -> tuple[Array, Array]:
        return sides[0].read_box(box), sides[1].read_box(box)

    found: list[Mismatch] = []
    agreeing = []
    is_cheap = all(side.has_cheap_reads for side in (left, right) if isinstance(side, TensorRef))
    for box in boxes_of(left.shape, _READ_INTO_CACHE if is_cheap else _READ_AT_ONCE):
        pair = read(box)
        if not (found or measure) and all(
            _agree(ours, theirs, rtol, atol)
            for ours, theirs in zip(*map(blocks, pair), strict=True)
        ):
            agreeing.append(box)
        else:
            found.append(_total(_measured(*pair, rtol, atol)))
    for side in sides:
        side.check()
    if not found:
        return NO_MISMATCH
    return _total(found + [_total(_measured(*read(box), rtol, atol)) for box in agreeing])


def _total(found: list[Mismatch], times: int = 1) -> Mismatch:
    if len(found) == times == 1:
        return found[0]
    sums = Sums()
    for each in found:
        sums = sums.plus(each.sums, times)
    count = sum(each.elements for each in found)
    return Mismatch(count * times, max(each.error for each in found), sums)


def _agree(left: Array, right: Array, rtol: float, atol: float) -> bool:
    return _same_bits(left, right) or _clearly_close(left, right, rtol, atol)


def _same_bits(left: Array, right: Array) -> bool:
    if left.dtype != right.dtype:
        return False
    if left.nbytes <= 4096 or left.itemsize > 8:
        return left.tobytes() == right.tobytes()
    bits = f"u{left.itemsize}"
    return bool((left.view(bits) == right.view(bits)).all())


def _clearly_close(left: Array, right: Array, rtol: float, atol: float) -> bool:
    """Whether the floats agree by a margin that rounding in their own precision cannot upset."""
    if not (rtol or atol) or left.dtype.char not in "fd" or right.dtype != left.dtype:
        return False
    allowed = atol * _MARGIN + np.abs(right) * (rtol * _MARGIN) if rtol else atol * _MARGIN
    return bool(np.count_nonzero(np.abs(left - right) < allowed) == left.size)


def _measured(left: Array, right: Array, rtol: float, atol: float) -> list[Mismatch]:
    """Compare two blocks in pieces that stay in the cache once they are widened."""
    categories = {array_dtype(left).category, array_dtype(right).category}
    if left.dtype.names or right.dtype.names:
        left, right = (
            side[side.dtype.names[0]] if side.dtype.names else side for side in (left, right)
        )
    left, right = left.reshape(-1), right.reshape(-1)
    if categories.isdisjoint(INEXACT):
        compare = _integers
    else:
        wide = np.complex128 if "complex" in categories else np.float64
        compare = partial(_floats, wide=wide, rtol=rtol, atol=atol)
    starts = range(0, left.size, _PIECE)
    return [compare(left[at : at + _PIECE], right[at : at + _PIECE]) for at in starts]


def _integers(left: Array, right: Array) -> Mismatch:
    # Subtracting in unsigned integers is exact where float64 would round.
    ours, theirs = left.astype(np.uint64), right.astype(np.uint64)
    errors = np.where(left > right, ours - theirs, theirs - ours).astype(np.float64)
    sums = _sums(left.astype(np.float64), right.astype(np.float64), errors)
    return Mismatch(int(np.count_nonzero(left != right)), float(errors.max()), sums)


def _floats(left: Array, right: Array, *, wide: type, rtol: float, atol: float) -> Mismatch:
    left, right = left.astype(wide), right.astype(wide)
    errors: Array = np.abs(left - right)
    if not math.isfinite(largest := errors.max()):
        special = ~np.isfinite(errors)
        same = _equal(left.real, right.real) & _equal(left.imag, right.imag)
        errors[special] = np.where(same[special], 0, np.inf)
        left[special] = right[special] = 0
        largest = errors.max()
    differs = beyond_tolerance(errors, right, rtol, atol)
    if (count := int(np.count_nonzero(differs))) and rtol:
        largest = errors[differs].max()
    return Mismatch(count, float(largest) if count else 0.0, _sums(left, right, errors))


def beyond_tolerance(errors: Array, right: Array, rtol: float, atol: float) -> Array:
    return errors > (atol + rtol * np.abs(right) if rtol else atol)


def _sums(left: Array, right: Array, errors: Array) -> Sums:
    if left.dtype.kind == "c":
        left, right = left.view(np.float64), right.view(np.float64)
    products = left.dot(left), right.dot(right), left.dot(right), errors.dot(errors)
    return Sums(*map(float, products))


def _equal(left: Array, right: Array) -> Array:
    equal: Array = (left == right) | (np.isnan(left) & np.isnan(right))
    return equal
