"""The record of a nested tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue import limits
from ivalue.stored import stable_name
from ivalue.tensors.bridge import Array, require_torch
from ivalue.tensors.tensor_record import (
    TensorRecord,
    part_as_torch,
    part_dtype,
    readable_part,
    require,
)
from ivalue.tensors.views import strided_view
from ivalue.types.dtypes import DType


@stable_name("ivalue")
class NestedTensor(TensorRecord):
    """Tensors of one rank and different sizes, cut from one flat buffer.

    `parts` are `(sizes, strides, offsets, buffer)`; `shape` holds only how many there are.
    """

    __slots__ = ()

    def __init__(self, sizes: Any, strides: Any, offsets: Any, buffer: Any) -> None:
        self.dtype, self.parts = part_dtype(buffer), (sizes, strides, offsets, buffer)
        require(
            all(part_dtype(part) is DType.int64 for part in self.parts[:3])
            and (sizes.ndim, offsets.ndim, buffer.ndim) == (2, 1, 1)
            and tuple(sizes.shape) == tuple(strides.shape)
            and len(sizes) == len(offsets),
            "the sizes, strides and offsets of a nested tensor do not fit together",
        )
        self.shape = (len(offsets),)

    def unbind(self) -> list[Array]:
        """Return the tensors, as views of the buffer."""
        *tables, buffer = (readable_part(part, "a nested tensor") for part in self.parts)
        limits.current().check("repeats", len(tables[2]), "the length of a nested tensor")
        buffer = np.ascontiguousarray(buffer)
        return [
            strided_view(buffer, buffer.dtype, offset, size, stride)
            for size, stride, offset in zip(*(table.tolist() for table in tables), strict=True)
        ]

    def to_torch(self) -> Any:
        self.unbind()  # torch's kernels trust the sizes
        *tables, buffer = map(part_as_torch, self.parts)
        return require_torch()._nested_view_from_buffer(buffer, *(part.cpu() for part in tables))
