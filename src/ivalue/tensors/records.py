"""Tensors that are not one dense array: sparse, quantized, nested, meta and undefined.

A record is what such a tensor is without torch, and also the form in which it is written and
sent: dense `parts` and a few plain numbers. Its constructor checks that they fit together.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from ivalue import limits
from ivalue.errors import ConversionError, UnsupportedValueError, brief
from ivalue.tensors.bridge import (
    Array,
    array_dtype,
    from_torch_constant,
    is_torch_tensor,
    require_torch,
    to_numpy,
    to_torch,
    to_torch_constant,
)
from ivalue.tensors.views import is_shape, span_of, strided_view
from ivalue.types.dtypes import PACKED_BITS, DType, Layout, QScheme, packed_bytes

_BY_COLUMN = (Layout.sparse_csc, Layout.sparse_bsc)
_BLOCKED = (Layout.sparse_bsr, Layout.sparse_bsc)
_COMPRESSED = (Layout.sparse_csr, Layout.sparse_csc, *_BLOCKED)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ConversionError(problem)


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    _require(is_shape(shape), f"expected a shape, got {brief(shape)}")
    return tuple(shape)


def _dense_dtype(part: Any) -> DType:
    if isinstance(part, np.ndarray):
        return array_dtype(part)
    _require(is_torch_tensor(part), f"expected a dense tensor, got {brief(part)}")
    dtype: DType = from_torch_constant(part.dtype)
    return dtype


def _as_torch(part: Any) -> Any:
    return to_torch(part) if isinstance(part, np.ndarray) else part


def _readable(part: Any, what: str) -> Array:
    """Return a part as an array, unless it expands a few bytes to more than may be read."""
    array = to_numpy(part)
    limits.current().check_inflation(span_of(array), array.nbytes, what)
    return array


class TensorRecord:
    """Base of the records. The last of `parts`, if there are any, holds the elements."""

    __slots__ = ("__weakref__", "dtype", "parts", "shape")
    dtype: DType
    shape: tuple[int, ...]
    parts: tuple[Any, ...]

    def with_parts(self, parts: Sequence[Any]) -> Self:
        """Return the same record around copies or conversions of its parts."""
        other = copy.copy(self)
        other.parts = tuple(parts)
        if other.parts and self.dtype.category != "quantized":
            other.dtype = _dense_dtype(other.parts[-1])
        return other

    def to_dense(self) -> Array:
        """Return the elements as a new array; a quantized tensor gives float32."""
        raise UnsupportedValueError(f"{self!r} has no dense form")

    def to_torch(self) -> Any:
        """Return the torch tensor, on the device of the parts and sharing them where it can."""
        raise UnsupportedValueError(f"{self!r} has no form as a torch tensor")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}, {list(self.shape)})"


class UndefinedTensor(TensorRecord):
    """The type of `UNDEFINED`, the tensor that is no tensor."""

    __slots__ = ()

    def __init__(self) -> None:
        self.dtype, self.shape, self.parts = DType.float32, (0,), ()

    def __reduce__(self) -> str:
        return "UNDEFINED"

    def __repr__(self) -> str:
        return "UNDEFINED"


UNDEFINED = UndefinedTensor()


class MetaTensor(TensorRecord):
    """A tensor on the meta device: a dtype and a layout, with no data."""

    __slots__ = ("strides",)

    def __init__(self, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> None:
        self.dtype, self.parts = dtype, ()
        self.shape, self.strides = _checked_shape(shape), _checked_shape(strides)
        _require(isinstance(dtype, DType), f"expected a dtype, got {brief(dtype)}")
        _require(len(shape) == len(strides), "a meta tensor needs one stride for each dimension")

    def to_torch(self) -> Any:
        dtype = to_torch_constant(self.dtype)
        return require_torch().empty_strided(self.shape, self.strides, dtype=dtype, device="meta")


class SparseTensor(TensorRecord):
    """A sparse tensor.

    `parts` are `(indices, values)` for the COO layout, and `(compressed indices, plain indices,
    values)` for the others. Their indices are checked when they are used.
    """

    __slots__ = ("is_coalesced", "layout")

    def __init__(
        self, layout: Layout, shape: Sequence[int], parts: Sequence[Any], is_coalesced: bool = False
    ) -> None:
        _require(layout in (Layout.sparse_coo, *_COMPRESSED), "expected a sparse layout")
        count = 2 if layout is Layout.sparse_coo else 3
        _require(len(parts) == count, f"a {layout} tensor has {count} parts, got {len(parts)}")
        self.layout, self.shape, self.parts = layout, _checked_shape(shape), tuple(parts)
        self.dtype, self.is_coalesced = _dense_dtype(parts[-1]), bool(is_coalesced)
        _require(
            all(_dense_dtype(part) in (DType.int32, DType.int64) for part in parts[:-1])
            and self._parts_fit(*(tuple(part.shape) for part in parts)),
            f"the indices and values of a {layout} tensor do not fit its shape {list(shape)}",
        )

    def _parts_fit(self, *shapes: tuple[int, ...]) -> bool:
        if self.layout is Layout.sparse_coo:
            indices, values = shapes
            return len(indices) == 2 and (
                indices[0] <= len(self.shape) and values == (indices[1], *self.shape[indices[0] :])
            )
        compressed, plain, values = shapes
        rank = len(plain) - 1
        stored_block = values[rank + 1 : rank + 3] if self.layout in _BLOCKED else ()
        block = stored_block or (1, 1)
        if rank < 0 or len(self.shape) < rank + 2 or len(block) != 2 or 0 in block:
            return False
        axis = int(self.layout in _BY_COLUMN)
        return (
            not (self.shape[rank] % block[0] or self.shape[rank + 1] % block[1])
            and plain[:rank] == self.shape[:rank]
            and compressed == (*plain[:rank], self.shape[rank + axis] // block[axis] + 1)
            and values == (*plain, *stored_block, *self.shape[rank + 2 :])
        )

    @property
    def values(self) -> Any:
        return self.parts[-1]

    def coordinates(self) -> tuple[tuple[int, ...], list[Array]]:
        """Return the grid of entries (or blocks), and each entry's checked place along it."""
        indices = [_readable(part, "the index of a sparse tensor") for part in self.parts[:-1]]
        if self.layout is Layout.sparse_coo:
            grid, places = self.shape[: len(indices[0])], list(indices[0])
        else:
            compressed, plain = indices
            rank, counts = plain.ndim - 1, np.diff(compressed)
            _require(
                not compressed[..., 0].any()
                and (counts >= 0).all()
                and (compressed[..., -1] == plain.shape[-1]).all(),
                "the compressed indices of a sparse tensor do not count its values",
            )
            rows, columns = self._block()
            grid = (*self.shape[:rank], self.shape[rank] // rows, self.shape[rank + 1] // columns)
            lines = np.repeat(np.arange(counts.size), counts.reshape(-1))
            places = [*np.unravel_index(lines, counts.shape), plain.reshape(-1)]
            if self.layout in _BY_COLUMN:
                places[-2:] = places[-1], places[-2]
        for size, place in zip(grid, places, strict=True):
            inside = not place.size or (place.min() >= 0 and place.max() < size)
            _require(inside, f"an index of a sparse tensor lies outside its size {size}")
        return grid, places

    def _block(self) -> tuple[int, ...]:
        start = self.parts[1].ndim
        return tuple(self.values.shape[start : start + 2]) if self.layout in _BLOCKED else (1, 1)

    def to_dense(self) -> Array:
        grid, places = self.coordinates()
        values = _readable(self.values, "the values of a sparse tensor")
        dense = np.zeros(self.shape, values.dtype)
        if not dense.size:
            return dense
        if self.layout is Layout.sparse_coo:
            if not places:
                return np.asarray(values.sum(0, dtype=values.dtype))
            np.add.at(dense, tuple(places), values)  # an uncoalesced tensor repeats indices
            return dense
        (rows, columns), rank = self._block(), len(grid) - 2
        tail = self.shape[rank + 2 :]
        blocks = dense.reshape(*grid[:-1], rows, grid[-1], columns, *tail)
        entries = values.reshape(-1, rows, columns, *tail)
        np.add.at(blocks.swapaxes(rank + 1, rank + 2), tuple(places), entries)
        return dense

    def to_torch(self) -> Any:
        torch = require_torch()
        self.coordinates()  # torch's kernels trust the indices
        parts = [*map(_as_torch, self.parts), self.shape]
        if self.layout is Layout.sparse_coo:
            return torch.sparse_coo_tensor(
                *parts, check_invariants=False, is_coalesced=self.is_coalesced
            )
        layout = to_torch_constant(self.layout)
        return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=False)


class QuantizedTensor(TensorRecord):
    """A quantized tensor, whose elements are `(int_repr - zero_point) * scale`.

    `scale` and `zero_point` are numbers, or with an `axis` one-dimensional tensors. The dtypes of
    less than a byte are packed in a flat `int_repr`, and need the `shape` to be given.
    """

    __slots__ = ("_numbers", "axis")

    def __init__(
        self,
        int_repr: Any,
        dtype: DType,
        scale: Any,
        zero_point: Any,
        axis: int | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        _require(
            getattr(dtype, "category", None) == "quantized"
            and _dense_dtype(int_repr).numpy == dtype.numpy,
            f"expected the integers of a quantized dtype, got {brief(int_repr)} as {brief(dtype)}",
        )
        self.dtype, self.axis = dtype, axis
        self.shape = _checked_shape(tuple(int_repr.shape) if shape is None else shape)
        is_packed = dtype in PACKED_BITS
        stored = (packed_bytes(dtype, math.prod(self.shape)),) if is_packed else self.shape
        _require(tuple(int_repr.shape) == stored, "a quantized tensor's data and shape differ")
        self._numbers: tuple[Any, ...] = ()
        if axis is None:
            _require(
                isinstance(scale, float) and type(zero_point) is int and abs(zero_point) < 2**63,
                f"expected a scale and a zero point, got {brief(scale)} and {brief(zero_point)}",
            )
            self._numbers, self.parts = (scale, zero_point), (int_repr,)
            return
        self.parts = (scale, zero_point, int_repr)
        _require(
            type(axis) is int
            and 0 <= axis < len(self.shape)
            and _dense_dtype(scale).category == "float"
            and _dense_dtype(zero_point).category in ("int", "float")
            and tuple(scale.shape) == tuple(zero_point.shape) == (self.shape[axis],),
            "a quantized tensor needs one scale and one zero point for each channel",
        )

    @property
    def int_repr(self) -> Any:
        return self.parts[-1]

    @property
    def scale(self) -> Any:
        return (self._numbers or self.parts)[0]

    @property
    def zero_point(self) -> Any:
        return (self._numbers or self.parts)[1]

    @property
    def qscheme(self) -> QScheme:
        if self.axis is None:
            return QScheme.per_tensor_affine
        if _dense_dtype(self.zero_point).category == "float":
            return QScheme.per_channel_affine_float_qparams
        return QScheme.per_channel_affine

    def dequantize(self) -> Array:
        """Return the real values as a float32 array."""
        integers = _readable(self.int_repr, "a quantized tensor")
        if bits := PACKED_BITS.get(self.dtype):
            fields = integers[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
            integers = fields.reshape(-1)[: math.prod(self.shape)].reshape(self.shape)
        if self.axis is None:
            centred = integers.astype(np.float32) - np.float32(self.zero_point)
            return np.asarray(centred * np.float32(self.scale))
        along = (-1, *[1] * (len(self.shape) - self.axis - 1))
        scale, zero_point = (to_numpy(part).reshape(along) for part in self.parts[:2])
        return np.asarray((integers.astype(np.float32) - zero_point) * scale, np.float32)

    to_dense = dequantize

    def to_torch(self) -> Any:
        torch = require_torch()
        integers = _as_torch(self.int_repr)
        options = {"dtype": to_torch_constant(self.dtype), "device": integers.device}
        if self.axis is None:
            options.update(scale=self.scale, zero_point=self.zero_point)
            empty = torch._empty_affine_quantized(self.shape, **options)
        else:
            scales, zero_points = map(_as_torch, self.parts[:2])
            options.update(scales=scales, zero_points=zero_points, axis=self.axis)
            empty = torch._empty_per_channel_affine_quantized(self.shape, **options)
        if self.dtype in PACKED_BITS:
            _integers_of(empty).copy_(integers)
            return empty
        storage = integers.untyped_storage()
        return empty.set_(storage, integers.storage_offset(), self.shape, integers.stride())


class NestedTensor(TensorRecord):
    """Tensors of one rank and different sizes, cut from one flat buffer.

    `parts` are `(sizes, strides, offsets, buffer)`; `shape` holds only how many there are.
    """

    __slots__ = ()

    def __init__(self, sizes: Any, strides: Any, offsets: Any, buffer: Any) -> None:
        self.dtype, self.parts = _dense_dtype(buffer), (sizes, strides, offsets, buffer)
        _require(
            all(_dense_dtype(part) is DType.int64 for part in self.parts[:3])
            and (sizes.ndim, offsets.ndim, buffer.ndim) == (2, 1, 1)
            and tuple(sizes.shape) == tuple(strides.shape)
            and len(sizes) == len(offsets),
            "the sizes, strides and offsets of a nested tensor do not fit together",
        )
        self.shape = (len(offsets),)

    def unbind(self) -> list[Array]:
        """Return the tensors, as views of the buffer."""
        *tables, buffer = (_readable(part, "a nested tensor") for part in self.parts)
        limits.current().check("repeats", len(tables[2]), "the length of a nested tensor")
        buffer = np.ascontiguousarray(buffer)
        return [
            strided_view(buffer, buffer.dtype, offset, size, stride)
            for size, stride, offset in zip(*(table.tolist() for table in tables), strict=True)
        ]

    def to_torch(self) -> Any:
        self.unbind()  # torch's kernels trust the sizes
        *tables, buffer = map(_as_torch, self.parts)
        return require_torch()._nested_view_from_buffer(buffer, *(part.cpu() for part in tables))


def _integers_of(tensor: Any) -> Any:
    """View the integers of a quantized torch tensor, where `int_repr` would copy them."""
    dtype = from_torch_constant(tensor.dtype)
    plain = getattr(require_torch(), dtype.numpy.name)
    view = require_torch().empty(0, dtype=plain, device=tensor.device)
    if dtype in PACKED_BITS:
        return view.set_(tensor.untyped_storage(), 0, (packed_bytes(dtype, tensor.numel()),), (1,))
    return view.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def as_record(tensor: Any) -> TensorRecord | None:
    """Take a tensor that is not dense apart, sharing its memory. A dense one gives None."""
    if isinstance(tensor, np.ndarray):
        return None
    if isinstance(tensor, TensorRecord):
        return tensor
    layout = from_torch_constant(tensor.layout)
    if layout is Layout.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested):
        return None
    tensor, dtype = tensor.detach(), from_torch_constant(tensor.dtype)
    if layout is Layout.sparse_coo:
        parts = tensor._indices(), tensor._values()
        return SparseTensor(layout, tensor.shape, parts, tensor.is_coalesced())
    if layout in _COMPRESSED:
        if layout in _BY_COLUMN:
            indices = tensor.ccol_indices(), tensor.row_indices()
        else:
            indices = tensor.crow_indices(), tensor.col_indices()
        return SparseTensor(layout, tensor.shape, (*indices, tensor.values()))
    if layout is not Layout.strided:
        raise UnsupportedValueError(f"a tensor of layout {layout} has no portable form")
    if tensor.is_nested:
        tables = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
        return NestedTensor(*tables, tensor._nested_tensor_storage_offsets(), tensor.values())
    if tensor.is_meta:
        return MetaTensor(dtype, tensor.shape, tensor.stride())
    if from_torch_constant(tensor.qscheme()) is QScheme.per_tensor_affine:
        mapping = tensor.q_scale(), tensor.q_zero_point(), None
    else:
        channels = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        mapping = *channels, tensor.q_per_channel_axis()
    return QuantizedTensor(_integers_of(tensor), dtype, *mapping, shape=tensor.shape)
