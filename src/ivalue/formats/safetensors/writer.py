"""Write safetensors: a JSON header, then each tensor's elements in row-major order."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ivalue.errors import Error, UnsupportedValueError, brief, describe
from ivalue.formats.array_bytes import FloatCast, chunks
from ivalue.formats.zip.writer import Sink
from ivalue.tensors.basics import dtype_of, is_tensor, require_data
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.dlpack import transient_array
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.tensor_record import TensorRecord, parts_of
from ivalue.tensors.torch_records import as_record
from ivalue.types.dtypes import DType, find_dtype

METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # what the format's own library accepts
_HALF_BYTES = DType.float4_e2m1fn_x2
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def dense_dtype(tensor: Any) -> DType:
    """Return the dtype of the dense form of `tensor`."""
    return DType.float32 if isinstance(tensor, QuantizedTensor) else dtype_of(tensor)


def writable_dtype(value: Any, dense: bool = False) -> DType:
    """Return the dtype in which safetensors holds `value`, if need be made `dense`, or refuse."""
    dtype = find_dtype(value.dtype) if type(value) is np.ndarray else None
    if isinstance(value, TensorRef):
        dtype = value.dtype
    elif dtype is None:
        if not is_tensor(value):
            raise UnsupportedValueError(f"safetensors holds only tensors, got {describe(value)}")
        require_data(value)
        record, dtype = as_record(value), dense_dtype(value)
        if record is not None and not (dense and isinstance(value, SparseTensor | QuantizedTensor)):
            raise UnsupportedValueError(f"safetensors holds only dense tensors, got {record!r}")
    if dtype.safetensors_name is None:
        raise UnsupportedValueError(f"safetensors has no dtype {dtype}")
    if dtype is _HALF_BYTES and not value.ndim:
        raise UnsupportedValueError(f"safetensors has no {dtype} without dimensions")
    return dtype


class SafetensorsFile:
    """The checked plan of one file. Tied tensors are each written in full under their own name."""

    def __init__(
        self,
        tensors: Mapping[Any, Any],
        metadata: Mapping[str, str] | None = None,
        cast: FloatCast | None = None,
        dense: bool = False,
    ) -> None:
        """With `dense`, sparse and quantized records are expanded."""
        self._tensors, self._cast = tensors, cast
        entries: dict[str, Any] = {}
        by_width: dict[int, list[tuple[str, int]]] = {8: [], 4: [], 2: [], 1: []}
        budget = ExpansionBudget("the size of the tensors spelled out")
        for name, tensor in tensors.items():
            try:
                if not isinstance(name, str) or name == METADATA:
                    raise UnsupportedValueError(f"safetensors cannot name a tensor {brief(name)}")
                dtype = writable_dtype(tensor, dense)
                dtype = (cast and cast.of(tensor)) or dtype
                shape = list(tensor.shape)
                size = math.prod(shape) * dtype.itemsize
                budget.charge(size, *parts_of(tensor))
            except Error as error:
                raise error.at(name) from None
            if dtype is _HALF_BYTES:
                shape[-1] *= 2  # the format counts the halves of each byte
            entries[name] = {"dtype": dtype.safetensors_name, "shape": shape}
            by_width[dtype.itemsize].append((name, size))
        # The widest come first, so that every tensor is aligned with no padding between them.
        self._order = [entry for group in by_width.values() for entry in group]
        offset = 0
        for name, size in self._order:
            entries[name]["data_offsets"] = offset, offset + size
            offset += size
        self._header = _header(entries, {"format": "pt", **(metadata or {})})
        self.nbytes = len(self._header) + offset

    def write(self, sink: Sink) -> None:
        sink.write(self._header)
        for name, _ in self._order:
            tensor = self._tensors[name]
            array = tensor
            if not isinstance(tensor, TensorRef):
                array = (
                    tensor.to_dense()
                    if isinstance(tensor, TensorRecord)
                    else transient_array(tensor)
                )
            for chunk in chunks(array, self._cast and self._cast.of(tensor)):
                sink.write(chunk)


def _header(entries: dict[str, Any], metadata: dict[str, str]) -> bytes:
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise UnsupportedValueError(f"metadata must map strings to strings, got {brief(metadata)}")
    text = _ENCODER.encode({METADATA: metadata, **entries})
    try:
        header = text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 30, 0) : error.end]
        raise UnsupportedValueError(f"a name is not valid Unicode: {brief(near)}") from None
    header += b" " * (-len(header) % 8)
    if len(header) > _LARGEST_HEADER:
        raise UnsupportedValueError(
            f"the names take {len(header)} bytes, and safetensors allows {_LARGEST_HEADER}"
        )
    return len(header).to_bytes(8, "little") + header
