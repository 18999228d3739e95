"""Write safetensors: a JSON header, then each tensor's elements in row-major order."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from ivalue.errors import Error, UnsupportedValueError, brief, describe
from ivalue.files.writing.chunks import cast_dtype, chunks
from ivalue.files.writing.zip_writer import Sink
from ivalue.tensors.basics import dtype_of, is_tensor, require_data
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.decomposing import as_record
from ivalue.tensors.peeking import peek
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.records import TensorRecord, parts_of
from ivalue.tensors.sparse import SparseTensor
from ivalue.types.dtypes import DType

METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # what the format's own library accepts


def dense_dtype(tensor: Any) -> DType:
    """Return the dtype of the dense form of `tensor`."""
    return DType.float32 if isinstance(tensor, QuantizedTensor) else dtype_of(tensor)


def why_unwritable(value: Any, dense: bool = False) -> str | None:
    """Say why safetensors cannot hold `value`, if need be made `dense`; None if it can."""
    if not is_tensor(value):
        return f"safetensors holds only tensors, got {describe(value)}"
    require_data(value)
    record = as_record(value)
    if record is not None and not (dense and isinstance(value, SparseTensor | QuantizedTensor)):
        return f"safetensors holds only dense tensors, got {record!r}"
    dtype = dense_dtype(value)
    if dtype.safetensors_name is None:
        return f"safetensors has no dtype {dtype}"
    if dtype is DType.float4_e2m1fn_x2 and not value.ndim:
        return f"safetensors has no {dtype} without dimensions"
    return None


class SafetensorsFile:
    """The checked plan of one file. Tied tensors are each written in full under their own name."""

    def __init__(
        self,
        tensors: Mapping[Any, Any],
        metadata: Mapping[str, str] | None = None,
        floats: DType | None = None,
        dense: bool = False,
    ) -> None:
        """Floats are cast to `floats`. With `dense`, sparse and quantized records are expanded."""
        self._tensors, self._floats = tensors, floats
        entries: dict[str, Any] = {}
        by_width: dict[int, list[tuple[str, int]]] = {8: [], 4: [], 2: [], 1: []}
        budget = ExpansionBudget("the size of the tensors spelled out")
        for name, tensor in tensors.items():
            try:
                _check_entry(name, tensor, dense)
                dtype = cast_dtype(dense_dtype(tensor), floats)
                shape = list(tensor.shape)
                size = math.prod(shape) * dtype.itemsize
                budget.charge(size, *parts_of(tensor))
            except Error as error:
                raise error.at(name) from None
            if dtype is DType.float4_e2m1fn_x2:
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
            array = tensor.to_dense() if isinstance(tensor, TensorRecord) else peek(tensor)
            for chunk in chunks(array, self._floats):
                sink.write(chunk)


def _check_entry(name: object, tensor: object, dense: bool) -> None:
    if not isinstance(name, str) or name == METADATA:
        raise UnsupportedValueError(f"safetensors cannot name a tensor {brief(name)}")
    if (problem := why_unwritable(tensor, dense)) is not None:
        raise UnsupportedValueError(problem)


def _header(entries: dict[str, Any], metadata: dict[str, str]) -> bytes:
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise UnsupportedValueError(f"metadata must map strings to strings, got {brief(metadata)}")
    text = json.dumps({METADATA: metadata, **entries}, ensure_ascii=False, separators=(",", ":"))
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
