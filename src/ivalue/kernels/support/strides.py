"""Strides and storages of arrays: reading them, and making views or changes from them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ivalue.errors import MissingOperatorError, OperatorError
from ivalue.tensors.bridge import Array, to_numpy
from ivalue.tensors.storage import address_of, storage_root


def restrided(
    x: Array, shape: Sequence[int], strides: Sequence[int], writeable: bool = False
) -> Array:
    """Return a view from the first element of `x`. The caller keeps it within the span of `x`."""
    if writeable and not x.flags.writeable:
        x = x[...]
        x.flags.writeable = True
    if x.flags.forc and x.size:
        return np.ndarray(shape, x.dtype, x, 0, strides)
    # The array interface, which as_strided goes through, cannot name every dtype.
    return as_strided(x.view(f"V{x.itemsize}"), shape, strides).view(x.dtype)


def is_dense(x: Array) -> bool:
    """Whether the elements fill a block of memory, in some order of the dimensions."""
    return x.flags.forc or _by_stride(x).flags.c_contiguous


def _by_stride(x: Array) -> Array:
    return x.transpose(sorted(range(x.ndim), key=x.strides.__getitem__, reverse=True))


def storage_bytes(x: Array) -> Array:
    """Return all the bytes of the storage that `x` views."""
    root = storage_root(x)
    if not isinstance(root, np.ndarray):
        torch_bytes = root.new_empty(0).set_(root.untyped_storage())
        root = to_numpy(torch_bytes)
    if not is_dense(root):
        raise OperatorError("the storage of this array is not one block of memory; copy it first")
    block: Array = _by_stride(root).reshape(-1).view(np.uint8)
    if not x.flags.writeable:
        block.flags.writeable = False
    return block


def storage_offset(x: Array) -> int:
    """Return how many elements into its storage `x` starts."""
    if x.base is None or not x.size:
        return 0
    return (address_of(x) - address_of(storage_bytes(x))) // x.itemsize


def element_strides(x: Array) -> list[int]:
    """Return the strides in elements. NumPy leaves them arbitrary where they do not matter."""
    strides, inner = [], 1
    for size, step in zip(reversed(x.shape), reversed(x.strides), strict=True):
        is_arbitrary = not x.size or (size == 1 and not step)
        strides.append(inner if is_arbitrary else step // x.itemsize)
        inner = strides[-1] * max(size, 1)
    return strides[::-1]


def adopt_layout(array: Array, view: Array) -> Array:
    """Give `array` itself the shape and strides of a view of all its elements."""
    shape, strides = view.shape, view.strides
    if view.size != array.size or (view.size and address_of(view) != address_of(array)):
        raise MissingOperatorError("an array cannot move to other elements of its storage")
    if array.size and array.flags.c_contiguous and view.flags.c_contiguous:
        array.resize(shape, refcheck=False)
        return array
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        # NumPy checks each assignment, so go by way of strides that fit any shape.
        dense = [array.itemsize] * array.ndim
        for at in range(array.ndim - 1, 0, -1):
            dense[at - 1] = dense[at] * array.shape[at]
        if array.size:
            array.strides = tuple(dense) if is_dense(array) else (0,) * array.ndim
        array.shape = shape
        if array.size:
            array.strides = strides
    return array


def resize(array: Array, shape: Sequence[int]) -> Array:
    """Change the shape of `array` itself. It can grow only from a storage that is empty."""
    keeps_size = array.size == math.prod(shape)
    if array.shape == tuple(shape):
        return array
    if min(shape, default=0) < 0:
        raise OperatorError(f"the shape {list(shape)} has a negative size")
    if keeps_size and is_dense(array):
        return adopt_layout(array, _by_stride(array).reshape(shape))
    if array.size or storage_bytes(array).size:
        raise MissingOperatorError(
            f"an array of shape {list(array.shape)} cannot be resized to {list(shape)}: "
            'its memory cannot move, so use torch tensors (or tensors="torch")'
        )
    if not array.flags.writeable:
        raise OperatorError("cannot resize a read-only array; copy it first")
    # `array.resize` refuses an array that is a view or has weak references, as loaded ones do.
    state: Any = 1, tuple(shape), array.dtype, False, bytes(math.prod(shape) * array.itemsize)
    array.__setstate__(state)
    return array


def strided(x: Array, shape: Sequence[int], steps: Sequence[int], start: int = 0) -> Array:
    """View a C-ordered array with `steps` counted in elements. NumPy checks that the view fits."""
    return np.ndarray(shape, x.dtype, x, start * x.itemsize, [step * x.itemsize for step in steps])
