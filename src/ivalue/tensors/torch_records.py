"""Take torch's tensors that are not dense apart into records."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import UnsupportedValueError
from ivalue.tensors.bridge import from_torch_constant
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.quantized import QuantizedTensor, integers_of
from ivalue.tensors.sparse import BY_COLUMN, COMPRESSED, SparseTensor
from ivalue.tensors.tensor_record import MetaTensor, TensorRecord
from ivalue.types.dtypes import Layout, QScheme

_STRIDED = Layout.strided  # finding a member of an enum costs as much as a call


def as_record(tensor: Any) -> TensorRecord | None:
    """Take a tensor that is not dense apart, sharing its memory. A dense one gives None."""
    if isinstance(tensor, np.ndarray):
        return None
    if isinstance(tensor, TensorRecord):
        return tensor
    layout = from_torch_constant(tensor.layout)
    if layout is _STRIDED and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested):
        return None
    tensor, dtype = tensor.detach(), from_torch_constant(tensor.dtype)
    if layout is Layout.sparse_coo:
        parts = tensor._indices(), tensor._values()
        return SparseTensor(layout, tensor.shape, parts, tensor.is_coalesced())
    if layout in COMPRESSED:
        if layout in BY_COLUMN:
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
    return QuantizedTensor(integers_of(tensor), dtype, *mapping, shape=tensor.shape)
