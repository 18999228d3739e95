"""Compare the elements of two arrays, a block at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ivalue.tensors.blocks import ExpansionBudget, blocks
from ivalue.tensors.bridge import Array, array_dtype

INEXACT = ("float", "complex")
_MARGIN = 0.9999


class Mismatch(NamedTuple):
    """How many elements differ, and the largest absolute error among them."""

    elements: int
    error: float


def compare_elements(
    left: Array, right: Array, rtol: float, atol: float, budget: ExpansionBudget
) -> Mismatch:
    """Compare two tensors of one shape. NaN equals NaN; tolerances apply to floats only.

    The caller silences NumPy's floating-point warnings, which costs too much to do for each pair.
    """
    size = left.size
    if not size:
        return Mismatch(0, 0.0)
    if 0 in left.strides:  # what is expanded on both sides is compared once
        steps = zip(left.strides, right.strides, strict=True)
        once = tuple(slice(None) if any(pair) else slice(1) for pair in steps)
        left, right = left[once], right[once]
    budget.charge(left.nbytes, left, right)
    if left.ndim > 1 and not left.flags.c_contiguous:  # follow the order in memory
        order = np.argsort(np.abs(left.strides))[::-1]
        left, right = left.transpose(order), right.transpose(order)
    count, largest = 0, 0.0
    for ours, theirs in zip(blocks(left), blocks(right), strict=True):
        if not (_same_bits(ours, theirs) or _clearly_close(ours, theirs, rtol, atol)):
            errors = _errors(ours.reshape(-1), theirs.reshape(-1), rtol, atol)
            count += errors.size
            largest = max(largest, float(errors.max(initial=0)))
    return Mismatch(count * (size // left.size), largest)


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


def _errors(left: Array, right: Array, rtol: float, atol: float) -> Array:
    """Return the absolute error of each element that differs."""
    categories = {array_dtype(side).category for side in (left, right)}
    left, right = (
        side[side.dtype.names[0]] if side.dtype.names else side for side in (left, right)
    )
    if categories.isdisjoint(INEXACT):
        differs = left != right
        left, right = left[differs], right[differs]
        # Subtracting in unsigned integers is exact where float64 would round.
        ours, theirs = left.astype(np.uint64), right.astype(np.uint64)
        return np.asarray(np.where(left > right, ours - theirs, theirs - ours))
    wide = np.complex128 if "complex" in categories else np.float64
    left, right = left.astype(wide), right.astype(wide)
    errors: Array = np.abs(left - right)
    if not math.isfinite(errors.max()):
        special = ~np.isfinite(errors)
        same = _equal(left.real, right.real) & _equal(left.imag, right.imag)
        errors[special] = np.where(same[special], 0, np.inf)
        right[special] = 0
    return np.compress(errors > (atol + rtol * np.abs(right) if rtol else atol), errors)


def _equal(left: Array, right: Array) -> Array:
    equal: Array = (left == right) | (np.isnan(left) & np.isnan(right))
    return equal
