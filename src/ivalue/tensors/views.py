"""Shapes and strides: what a view reaches, and checked views of raw bytes."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from operator import index
from typing import Any

import numpy as np

from ivalue.errors import FormatError, brief
from ivalue.tensors.bridge import Array, array_dtype, to_torch_constant


def is_shape(value: Any) -> bool:
    """Whether `value`, which may come from a file or a message, could be a shape or strides."""
    is_sequence = isinstance(value, tuple | list) and len(value) <= 64
    return is_sequence and all(type(size) is int and 0 <= size < 2**63 for size in value)


def span_of(array: Array) -> int:
    """Return the number of bytes from the first that `array` reaches to the last."""
    steps = zip(array.shape, array.strides, strict=True)
    return sum((size - 1) * abs(step) for size, step in steps) + array.itemsize if array.size else 0


@lru_cache(maxsize=4096)
def byte_layout(
    shape: tuple[int, ...], strides: tuple[int, ...], size: int
) -> tuple[int, tuple[int, ...]]:
    """Return how many bytes a view spans, and its strides in bytes. A file has few layouts."""
    # Python's integers cannot overflow, which NumPy's own check of the bounds can. A float must
    # be refused, or its result would be cached for the equal integer.
    last, steps = 0, list[int]()
    for length, stride in zip(map(index, shape), map(index, strides), strict=True):
        if length < 0 or stride < 0 or len(steps) == 64:
            raise ValueError("a size or stride is negative, or there are more than 64")
        last += (length - 1) * stride
        steps.append(stride * size)
    return 0 if 0 in shape else (last + 1) * size, tuple(steps)


@lru_cache(maxsize=4096)
def row_major_count(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """Return the number of elements if there are any, and the strides are those of a new array."""
    count = 1
    if not len(shape) == len(strides) <= 32:  # all that any NumPy allows
        return None
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length <= 0 or stride != count:
            return None
        count *= length
    return count


def strided_view(
    root: Array, dtype: np.dtype[Any], offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Array:
    """Cut a view from the bytes of `root`; `offset` and `strides` count elements.

    The numbers may come from a file: a view that would reach outside `root` is refused.
    """
    size = dtype.itemsize
    try:
        reach, steps = byte_layout(tuple(shape), tuple(strides), size)
        start = offset * size if reach else 0  # torch lets an empty tensor start anywhere
        if offset < 0 or start + reach > root.nbytes:
            raise ValueError(f"it would end at byte {brief(offset * size + reach)}")
        return np.ndarray(shape, dtype, root, start, steps)
    except (TypeError, ValueError, OverflowError) as error:
        raise _view_error(root.nbytes, offset, shape, strides, error) from None


def check_view(
    nbytes: int, dtype: np.dtype[Any], offset: int, shape: Sequence[int], strides: Sequence[int]
) -> None:
    """Refuse what `strided_view` would refuse of a storage of `nbytes` that is not at hand."""
    size = dtype.itemsize
    try:
        reach, steps = byte_layout(tuple(shape), tuple(strides), size)
        if offset < 0 or (reach and offset * size + reach > nbytes):
            raise ValueError(f"it would end at byte {brief(offset * size + reach)}")
        if max((math.prod(filter(None, shape)) * size, *steps)) > sys.maxsize:
            raise ValueError("no array can be so large")
    except (TypeError, ValueError) as error:
        raise _view_error(nbytes, offset, shape, strides, error) from None


def _view_error(nbytes: int, offset: int, shape: Any, strides: Any, why: Exception) -> FormatError:
    return FormatError(
        f"a view of shape {brief(shape)}, strides {brief(strides)} and offset {brief(offset)} "
        f"does not fit its storage of {nbytes} bytes: {why}"
    )


def torch_view(whole: Any, view: Array, offset: int) -> Any:
    """Return a checked `view` of the bytes of the torch tensor `whole`, on the same storage.

    Two results of `to_torch` could overlap, but torch would not know them for aliases.
    """
    empty = whole.new_empty(0, dtype=to_torch_constant(array_dtype(view)))
    strides = [step // view.itemsize for step in view.strides]
    return empty.set_(whole.untyped_storage(), offset if view.size else 0, view.shape, strides)
