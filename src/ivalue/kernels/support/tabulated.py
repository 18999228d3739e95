"""Smooth functions of float32 arrays, read from a table of short straight lines.

NumPy makes a pass over the data for each step of a formula. A polynomial that is right to the last
digit takes about twenty, and the table seven.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ivalue.operators.promotion import FLOAT32, FLOAT64, INT32
from ivalue.tensors.bridge import Array

_MANTISSA_BITS = 23


def each_element(function: Callable[[float], float], x: Array) -> Array:
    """Apply a function of `math` to every element, in double precision."""
    return np.fromiter(map(function, x.ravel().tolist()), FLOAT64, x.size).reshape(x.shape)


def tabulated(
    function: Callable[[float], float], low: int, high: int, lines_per_unit: int
) -> Callable[..., Array]:
    """Return `function` for float32 arrays, taking `out=`. It is constant beyond the bounds.

    `lines_per_unit` is a power of two. Beside rounding, a result is off by at most the second
    derivative over `16 * lines_per_unit**2`. The line at zero is exact there, and may be off by
    twice as much at its ends.
    """
    floor, ceiling = np.array(low, FLOAT32), np.array(high, FLOAT32)
    # Floats this large are one line apart, so adding it leaves the line's number in the mantissa.
    shift = np.array(2**_MANTISSA_BITS / lines_per_unit - low, FLOAT32)
    count = (high - low) * lines_per_unit + 1
    mask = np.array(2 ** count.bit_length() - 1, INT32)

    @cache
    def lines() -> tuple[Array, Array]:
        middles = low + np.arange(count) / lines_per_unit
        reach = math.sqrt(1 / 8) / lines_per_unit  # Chebyshev's points give the least error
        left, right = (each_element(function, middles + step) for step in (-reach, reach))
        slopes = ((right - left) / (2 * reach)).astype(FLOAT32)
        heights = np.where(middles == 0, function(0), (left + right) / 2)
        # What is subtracted, unlike what is added, keeps the sign of a zero.
        return slopes, (slopes * middles - heights).astype(FLOAT32)

    def run(x: Array, out: Any = ...) -> Array:
        slopes, drops = lines()
        result: Array = x.clip(floor, ceiling, out)
        scratch = np.add(result, shift, out=..., order="C")
        bits = scratch.view(INT32)
        bits &= mask
        places = bits.astype(np.intp)
        # Only NaN can have a place outside the table. "wrap" is the quickest mode of `take`.
        result *= slopes.take(places, None, scratch, "wrap")
        result -= drops.take(places, None, scratch, "wrap")
        return result

    return run
