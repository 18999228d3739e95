"""The bytes of an array as files hold them: row-major, unswapped and perhaps cast."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from ivalue.errors import ConversionError
from ivalue.formats.bulk import BATCHED_BYTES
from ivalue.storage.threads import in_parallel
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.blocks import BLOCK_ELEMENTS, blocks
from ivalue.tensors.bridge import Array
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.refs import Box, TensorRef, boxes_of, slices_of
from ivalue.types.dtypes import DType

_BLOCKS_AT_ONCE = 16
_WORTH_BLOCKS = 64 << 10
_TINY_BYTES = 8 << 10  # copying these takes less time than exporting a buffer
_LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127


class CastOverflowError(ConversionError):
    """A number is too large for the float type that it is cast to."""


class FloatCast(NamedTuple):
    """The dtype in which float tensors are written."""

    dtype: DType
    kept: frozenset[int]
    """The ids of the tensors that stay as they are."""

    def of(self, tensor: Any) -> DType | None:
        """Return the dtype that `tensor` is cast to, or None."""
        dtype = DType.float32 if isinstance(tensor, QuantizedTensor) else dtype_of(tensor)
        is_cast = dtype.category == "float" and dtype is not self.dtype
        return self.dtype if is_cast and id(tensor) not in self.kept else None


def chunks(array: Array | TensorRef, cast: DType | None = None) -> Iterable[Any]:
    """Return the elements of `array` as flat buffers of bytes, none of them large."""
    if type(array) is not np.ndarray:
        if isinstance(array, TensorRef) and array.nbytes > _WORTH_BLOCKS:
            return chain.from_iterable(chunks(block, cast) for block in array.blocks())
        array = np.asarray(array)  # a matrix cannot be flat
    if cast is not None:
        return _cast_blocks(array, cast)
    if array.nbytes <= _TINY_BYTES and array.dtype.isnative:
        return (array.tobytes(),)
    return map(_as_bytes, blocks(array)) if array.size > BLOCK_ELEMENTS else (_as_bytes(array),)


def cast_array(dtype: DType, array: Array | TensorRef) -> Array:
    """Return a new array. A number that is too large for `dtype` is an error."""
    result = np.empty(array.shape, dtype.numpy)
    if isinstance(array, TensorRef) and array.has_cheap_reads and array.nbytes > BATCHED_BYTES:

        def fill(box: Box) -> None:  # each block is cast while it is still in the cache
            target = result[slices_of(box)].reshape(-1).view(np.uint8)
            target[:] = _cast(dtype, array.read_box(box))

        try:
            in_parallel(fill, list(boxes_of(array.shape, BLOCK_ELEMENTS)), array.nbytes)
        except CastOverflowError:
            array.check()  # the number may come from damage
            raise
        array.check()
        return result
    flat, filled = result.reshape(-1).view(np.uint8), 0
    for chunk in chunks(array, dtype):
        flat[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return result


def _as_bytes(block: Array) -> Array:
    if not (block.flags.c_contiguous and block.dtype.isnative):
        block = block.astype(block.dtype.newbyteorder("="), order="C")
    return block.ravel().view(np.uint8)


def _cast_blocks(array: Array, dtype: DType) -> Iterator[Array]:
    pending = blocks(array)
    # NumPy casts to small floats one element at a time, more slowly than a file is written.
    while batch := list(islice(pending, _BLOCKS_AT_ONCE)):
        yield from in_parallel(partial(_cast, dtype), batch, sum(each.nbytes for each in batch))


def _cast(dtype: DType, block: Array) -> Array:
    with np.errstate(all="ignore"):
        # As torch does, go through float32: not every pair of small float types has a cast.
        source = block.astype(np.float32, copy=False) if dtype.itemsize < 8 else block
        if dtype is DType.bfloat16 and _fits_bfloat16(source):
            return _rounded_to_bfloat16(source)
        bits, magnitude, largest = _finite_range(dtype)
        cast = source.astype(dtype.numpy, order="C").ravel()
        # Integers are far quicker to search than small floats.
        if (cast.view(bits) & magnitude).max(initial=0) > largest:
            _refuse_overflow(block.astype(np.float64).ravel(), cast, dtype)
    return cast.view(np.uint8)


def _fits_bfloat16(source: Array) -> bool:
    low, high = source.min(initial=0), source.max(initial=0)
    return bool(low >= -_LARGEST_BFLOAT16 and high <= _LARGEST_BFLOAT16)  # a NaN fails both


def _rounded_to_bfloat16(source: Array) -> Array:
    """Round to the upper half of a float32, with ties to even.

    Importing ml_dtypes takes as long as converting a gigabyte this way.
    """
    bits = source.ravel().view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded.astype(np.uint16).view(np.uint8)


@cache
def _finite_range(dtype: DType) -> tuple[str, int, int]:
    """Return the integer type of a float's bits, the mask of all but its sign, and its maximum."""
    bits, magnitude = f"u{dtype.itemsize}", (1 << 8 * dtype.itemsize - 1) - 1
    largest = int(np.array(np.inf).astype(dtype.numpy).view(bits)) - 1
    return bits, magnitude, largest


def _refuse_overflow(source: Array, cast: Array, dtype: DType) -> None:
    result = cast.astype(source.dtype)
    lost = source[~np.isfinite(result) & ~np.isnan(source) & (result != source)]
    if lost.size:
        raise CastOverflowError(f"{lost[0]:g} overflows {dtype}")
