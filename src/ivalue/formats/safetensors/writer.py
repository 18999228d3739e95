"""Write safetensors: a JSON header, then each tensor's elements in row-major order."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate
from json.encoder import encode_basestring
from typing import Any

import numpy as np

from ivalue.errors import Error, UnsupportedValueError, brief, describe
from ivalue.formats.array_bytes import FloatCast, chunks
from ivalue.formats.safetensors import METADATA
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

_LARGEST_HEADER = 100_000_000  # what the format's own library accepts
_HALF_BYTES = DType.float4_e2m1fn_x2
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def dense_dtype(tensor: Any) -> DType:
    """Return the dtype of the dense form of `tensor`."""
    return DType.float32 if isinstance(tensor, QuantizedTensor) else dtype_of(tensor)


def writable_dtype(value: Any, dense: bool = False) -> DType:
    """Return the dtype in which safetensors holds `value`, if need be made `dense`, or refuse."""
    dtype = find_dtype(value.dtype) if type(value) is np.ndarray else None
    if dtype is None and isinstance(value, TensorRef):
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
        self._cast = cast
        entries: list[tuple[str, str, int, int]] = []
        by_width: dict[int, list[Any]] = {8: [], 4: [], 2: [], 1: []}
        totals = dict.fromkeys(by_width, 0)
        budget = ExpansionBudget("the size of the tensors spelled out")
        for name, tensor in tensors.items():
            try:
                if not isinstance(name, str) or name == METADATA:
                    raise UnsupportedValueError(f"safetensors cannot name a tensor {brief(name)}")
                dtype = writable_dtype(tensor, dense)
                fields, width, size = _layout((cast and cast.of(tensor)) or dtype, tensor.shape)
                budget.charge(size, *parts_of(tensor))
            except Error as error:
                raise error.at(name) from None
            entries.append((name, fields, width, size))
            by_width[width].append(tensor)
            totals[width] += size
        # The widest come first, so that every tensor is aligned with no padding between them.
        self._tensors = [tensor for group in by_width.values() for tensor in group]
        *firsts, total = accumulate(totals.values(), initial=0)
        offsets, texts = dict(zip(by_width, firsts, strict=True)), []
        for name, fields, width, size in entries:
            end = offsets[width] = (start := offsets[width]) + size
            texts.append(f',{encode_basestring(name)}:{{{fields},"data_offsets":[{start},{end}]}}')
        self._header = _header("".join(texts), {"format": "pt", **(metadata or {})})
        self.nbytes = len(self._header) + total

    def write(self, sink: Sink) -> None:
        write, cast = sink.write, self._cast
        write(self._header)
        for tensor in self._tensors:
            if type(tensor) is np.ndarray or isinstance(tensor, TensorRef):
                array = tensor
            elif isinstance(tensor, TensorRecord):
                array = tensor.to_dense()
            else:
                array = transient_array(tensor)
            for chunk in chunks(array, cast and cast.of(tensor)):
                write(chunk)


@lru_cache(maxsize=1024)  # a model has few
def _layout(dtype: DType, shape: tuple[int, ...]) -> tuple[str, int, int]:
    """Return a tensor's dtype and shape as JSON, the bytes of an element, and those of all."""
    lengths = list(shape)
    if dtype is _HALF_BYTES:
        lengths[-1] *= 2  # the format counts the halves of each byte
    fields = _ENCODER.encode({"dtype": dtype.safetensors_name, "shape": lengths})
    return fields[1:-1], dtype.itemsize, math.prod(shape) * dtype.itemsize


def _header(entries: str, metadata: dict[str, str]) -> bytes:
    """Return the header, given the JSON of the tensors, each after a comma."""
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise UnsupportedValueError(f"metadata must map strings to strings, got {brief(metadata)}")
    text = f'{{"{METADATA}":{_ENCODER.encode(metadata)}{entries}}}'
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
