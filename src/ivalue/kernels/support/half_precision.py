"""Casts between float16 and float32 that give NumPy's results in a third of its time.

On x86, NumPy converts one element at a time in software. On ARM it uses the processor's own
instructions, which are quicker than these.
"""

from __future__ import annotations

import platform
from functools import cache
from typing import Any

import numpy as np

from ivalue.kernels.support.pieces import fill_in_pieces
from ivalue.operators.promotion import FLOAT32, INT32, Dtype
from ivalue.tensors.bridge import Array

FLOAT16 = np.dtype(np.float16)
FEW_HALVES = 1 << 13
"""For fewer elements than this, NumPy's own handling of float16 is the quicker."""
_FIRST_INFINITE = 65520
_EXPONENT = 0x7F800000
_LEAST_NORMAL = 2.0**-14
_DROPPED_BITS = 13
_REBIAS = 2048
"""Added to a float32's bits, this turns its exponent into float16's, modulo 2**16."""


def astype(x: Array, dtype: Dtype, order: Any = "K") -> Array:
    """Return `x.astype(dtype, order)`."""
    if x.size < FEW_HALVES or not (x.flags.forc and order == "K" and _is_x86()):
        return x.astype(dtype, order)
    if (convert := _CONVERTERS.get((x.dtype, dtype))) is None:
        return x.astype(dtype)
    return fill_in_pieces(convert, x, np.empty_like(x, dtype))


@cache
def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@cache
def _all_halves() -> Array:
    return np.arange(1 << 16, dtype=np.uint16).view(FLOAT16).astype(FLOAT32)


def _widen(x: Array, out: Array) -> None:
    _all_halves().take(x.view(np.uint16), None, out, "wrap")


def _narrow(x: Array, out: Array) -> None:
    size = abs(x)
    if not size.max() < _FIRST_INFINITE:
        out[...] = x
        return
    # Adding a float 2**13 times as large rounds to float16's precision, and leaves the rounded
    # mantissa in the lowest bits of the sum.
    scratch = size.clip(_LEAST_NORMAL, _FIRST_INFINITE).view(INT32)
    scratch &= _EXPONENT
    scratch += (_DROPPED_BITS << 23) + _REBIAS
    size += scratch.view(FLOAT32)
    bits = size.view(INT32)
    bits += np.right_shift(bits, _DROPPED_BITS, scratch)
    np.right_shift(x.view(INT32), 16, scratch)
    scratch &= 0x8000
    bits |= scratch
    out.view(np.int16)[...] = bits


_CONVERTERS = {(FLOAT16, FLOAT32): _widen, (FLOAT32, FLOAT16): _narrow}
