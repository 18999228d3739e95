"""Torch's memory formats, and copies that are laid out in them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.strides import is_dense
from ivalue.tensors.bridge import Array
from ivalue.types.dtypes import MemoryFormat

CONTIGUOUS = MemoryFormat.contiguous_format.code
PRESERVE = MemoryFormat.preserve_format.code
LARGE = 1 << 15
"""From this many elements on, the order in which a copy is made matters."""
_CHANNELS_LAST = {
    MemoryFormat.channels_last.code: (0, 2, 3, 1),
    MemoryFormat.channels_last_3d.code: (0, 2, 3, 4, 1),
}


def memory_order(memory_format: int, rank: int) -> Sequence[int]:
    """Return the dimensions from outermost to innermost, as `memory_format` lays them out."""
    order = range(rank) if memory_format == CONTIGUOUS else _CHANNELS_LAST.get(memory_format)
    if order is None or len(order) != rank:
        raise OperatorError(f"{MemoryFormat(memory_format)} does not suit {rank} dimensions")
    return order


def has_format(x: Array, memory_format: int) -> bool:
    """Whether `x` is contiguous in `memory_format`."""
    order = _CHANNELS_LAST.get(memory_format)
    if order is None:
        return x.flags.c_contiguous
    return len(order) == x.ndim and x.transpose(order).flags.c_contiguous


def suggested_format(x: Array) -> int:
    """Return the memory format that the strides of `x` come closest to."""
    for memory_format, order in _CHANNELS_LAST.items():
        if len(order) == x.ndim and not x.flags.c_contiguous:
            steps = [x.strides[dim] for dim in order if x.shape[dim] > 1]
            if 0 not in steps and steps == sorted(steps, reverse=True):
                return memory_format
    return CONTIGUOUS


def zeros_in_order(shape: Sequence[int], dtype: Any, order: Sequence[int]) -> Array:
    """Return zeros whose dimensions lie in memory in `order`, outermost first."""
    return np.zeros([shape[dim] for dim in order], dtype).transpose(np.argsort(order))


def contiguous_copy(x: Array) -> Array:
    """Return `x.copy()`, made in slabs where NumPy's own order of work would be slow."""
    if x.size < LARGE or x.flags.c_contiguous or x.size < 64 * x.shape[-1]:
        return x.copy()
    length, step, result = x.shape[-1], x.strides[-1], np.empty(x.shape, x.dtype)
    if step == x.itemsize:  # NumPy starts its loop afresh for each row, unless that is one element
        row = f"V{length * step}"
        result.view(row)[...] = x.view(row)
        return result
    # NumPy pays for each short row, and reads far apart evict one another from the cache, the
    # sooner the rounder their distance.
    width = 1 if length <= 4 else length if step < 512 else 128 if step % 512 else 16
    for start in range(0, length, width):
        result[..., start : start + width] = x[..., start : start + width]
    return result


def copy_in_format(x: Array, memory_format: int | None) -> Array:
    """Return a copy laid out as `memory_format` says. None keeps the order of `x`."""
    if memory_format is None or memory_format == PRESERVE:
        return x.copy(preserved_order(x))
    if memory_format == CONTIGUOUS:
        return contiguous_copy(x)
    order = memory_order(memory_format, x.ndim)
    return contiguous_copy(x.transpose(order)).transpose(np.argsort(order))


def blank_like(x: Array) -> Array:
    """Return an uninitialised array laid out as a copy of `x` would be, to be filled at once."""
    return np.empty_like(x, order=preserved_order(x))


def preserved_order(x: Array) -> Any:
    """Return NumPy's order for a copy of `x`. Its "K" would put expanded dimensions innermost."""
    return "C" if 0 in x.strides and not is_dense(x) else "K"
