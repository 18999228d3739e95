"""The record of a quantized tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.stored import stable_name
from ivalue.tensors.bridge import (
    Array,
    from_torch_constant,
    require_torch,
    to_numpy,
    to_torch_constant,
)
from ivalue.tensors.tensor_record import (
    TensorRecord,
    checked_shape,
    part_as_torch,
    part_dtype,
    readable_part,
    require,
)
from ivalue.types.dtypes import PACKED_BITS, DType, QScheme, packed_bytes


@stable_name("ivalue")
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
        require(
            getattr(dtype, "category", None) == "quantized"
            and part_dtype(int_repr).numpy == dtype.numpy,
            "expected the integers of a quantized dtype, got {} as {}",
            int_repr,
            dtype,
        )
        self.dtype, self.axis = dtype, axis
        self.shape = tuple(int_repr.shape) if shape is None else checked_shape(shape)
        is_packed = dtype in PACKED_BITS
        stored = (packed_bytes(dtype, math.prod(self.shape)),) if is_packed else self.shape
        require(tuple(int_repr.shape) == stored, "a quantized tensor's data and shape differ")
        self._numbers: tuple[Any, ...] = ()
        if axis is None:
            require(
                isinstance(scale, float) and type(zero_point) is int and abs(zero_point) < 2**63,
                "expected a scale and a zero point, got {} and {}",
                scale,
                zero_point,
            )
            self._numbers, self.parts = (scale, zero_point), (int_repr,)
            return
        self.parts = (scale, zero_point, int_repr)
        require(
            type(axis) is int
            and 0 <= axis < len(self.shape)
            and part_dtype(scale).category == "float"
            and part_dtype(zero_point).category in ("int", "float")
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
        if part_dtype(self.zero_point).category == "float":
            return QScheme.per_channel_affine_float_qparams
        return QScheme.per_channel_affine

    def dequantize(self) -> Array:
        """Return the real values as a float32 array."""
        integers = readable_part(self.int_repr, "a quantized tensor")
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
        integers = part_as_torch(self.int_repr)
        options = {"dtype": to_torch_constant(self.dtype), "device": integers.device}
        if self.axis is None:
            options.update(scale=self.scale, zero_point=self.zero_point)
            empty = torch._empty_affine_quantized(self.shape, **options)
        else:
            scales, zero_points = map(part_as_torch, self.parts[:2])
            options.update(scales=scales, zero_points=zero_points, axis=self.axis)
            empty = torch._empty_per_channel_affine_quantized(self.shape, **options)
        if self.dtype in PACKED_BITS:
            integers_of(empty).copy_(integers)
            return empty
        storage = integers.untyped_storage()
        return empty.set_(storage, integers.storage_offset(), self.shape, integers.stride())


def integers_of(tensor: Any) -> Any:
    """View the integers of a quantized torch tensor, where `int_repr` would copy them."""
    dtype = from_torch_constant(tensor.dtype)
    plain = getattr(require_torch(), dtype.numpy.name)
    view = require_torch().empty(0, dtype=plain, device=tensor.device)
    if dtype in PACKED_BITS:
        return view.set_(tensor.untyped_storage(), 0, (packed_bytes(dtype, tensor.numel()),), (1,))
    return view.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
