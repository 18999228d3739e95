"""The one table of tensor element types, and torch's other numbered constants.

Operators and graphs pass all of these as their integer `code`. Files name them.
"""

from __future__ import annotations

from enum import Enum
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ivalue.errors import ConversionError
from ivalue.stored import stable_name

Category = Literal["bool", "int", "float", "complex", "quantized", "bits"]


@stable_name("ivalue")
class DType(Enum):
    """A torch dtype, named as torch names it. `DType(6)` and `DType["float32"]` look one up."""

    _value_: int
    code: int
    itemsize: int
    category: Category
    scalar_name: str
    """The C++ name: graphs print it, and the typed storage class is named after it."""
    safetensors_name: str | None

    if not TYPE_CHECKING:  # a checker would take this for the signature of `DType(6)`

        def __new__(cls, code, itemsize, category, scalar_name, safetensors_name=None):
            member = object.__new__(cls)
            member._value_ = member.code = code
            member.itemsize, member.category = itemsize, category
            member.scalar_name, member.safetensors_name = scalar_name, safetensors_name
            return member

    uint8 = 0, 1, "int", "Byte", "U8"
    int8 = 1, 1, "int", "Char", "I8"
    int16 = 2, 2, "int", "Short", "I16"
    int32 = 3, 4, "int", "Int", "I32"
    int64 = 4, 8, "int", "Long", "I64"
    float16 = 5, 2, "float", "Half", "F16"
    float32 = 6, 4, "float", "Float", "F32"
    float64 = 7, 8, "float", "Double", "F64"
    complex32 = 8, 4, "complex", "ComplexHalf"
    complex64 = 9, 8, "complex", "ComplexFloat", "C64"
    complex128 = 10, 16, "complex", "ComplexDouble"
    bool = 11, 1, "bool", "Bool", "BOOL"
    qint8 = 12, 1, "quantized", "QInt8"
    quint8 = 13, 1, "quantized", "QUInt8"
    qint32 = 14, 4, "quantized", "QInt32"
    bfloat16 = 15, 2, "float", "BFloat16", "BF16"
    quint4x2 = 16, 1, "quantized", "QUInt4x2"
    quint2x4 = 17, 1, "quantized", "QUInt2x4"
    bits1x8 = 18, 1, "bits", "Bits1x8"
    bits2x4 = 19, 1, "bits", "Bits2x4"
    bits4x2 = 20, 1, "bits", "Bits4x2"
    bits8 = 21, 1, "bits", "Bits8"
    bits16 = 22, 2, "bits", "Bits16"
    float8_e5m2 = 23, 1, "float", "Float8_e5m2", "F8_E5M2"
    float8_e4m3fn = 24, 1, "float", "Float8_e4m3fn", "F8_E4M3"
    float8_e5m2fnuz = 25, 1, "float", "Float8_e5m2fnuz", "F8_E5M2FNUZ"
    float8_e4m3fnuz = 26, 1, "float", "Float8_e4m3fnuz", "F8_E4M3FNUZ"
    uint16 = 27, 2, "int", "UInt16", "U16"
    uint32 = 28, 4, "int", "UInt32", "U32"
    uint64 = 29, 8, "int", "UInt64", "U64"
    uint1 = 30, 1, "bits", "UInt1"
    uint2 = 31, 1, "bits", "UInt2"
    uint3 = 32, 1, "bits", "UInt3"
    uint4 = 33, 1, "bits", "UInt4"
    uint5 = 34, 1, "bits", "UInt5"
    uint6 = 35, 1, "bits", "UInt6"
    uint7 = 36, 1, "bits", "UInt7"
    int1 = 37, 1, "bits", "Int1"
    int2 = 38, 1, "bits", "Int2"
    int3 = 39, 1, "bits", "Int3"
    int4 = 40, 1, "bits", "Int4"
    int5 = 41, 1, "bits", "Int5"
    int6 = 42, 1, "bits", "Int6"
    int7 = 43, 1, "bits", "Int7"
    float8_e8m0fnu = 44, 1, "float", "Float8_e8m0fnu", "F8_E8M0"
    float4_e2m1fn_x2 = 45, 1, "bits", "Float4_e2m1fn_x2", "F4"
    bcomplex32 = 46, 4, "complex", "BComplex32"  # from torch 2.14

    # Enum hashes its members in Python, which shows in loops over many tensors.
    __hash__ = object.__hash__

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype of arrays of this type; a quantized type gives that of its integers."""
        return numpy_dtype(self)

    @property
    def storage_class(self) -> str | None:
        """The name of torch's typed storage class; newer dtypes have only untyped storage."""
        typed = self.code <= DType.quint2x4.code and self is not DType.complex32
        return self.scalar_name + "Storage" if typed else None

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"torch.{self.name}"


BY_SCALAR_NAME = {dtype.scalar_name: dtype for dtype in DType}
PACKED_BITS = {DType.quint4x2: 4, DType.quint2x4: 2}
"""The width of an element, for the quantized dtypes that pack several in a byte."""


def packed_bytes(dtype: DType, count: int) -> int:
    """Return how many bytes hold `count` elements of one of the dtypes in `PACKED_BITS`."""
    return -(-count * PACKED_BITS[dtype] // 8)


@cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    """Return the NumPy dtype for `dtype`, importing ml_dtypes only where NumPy has none."""
    if dtype.category == "quantized":
        return np.dtype(f"{'u' if dtype.name.startswith('qu') else 'i'}{dtype.itemsize}")
    if dtype.category == "bits":
        # The field's name keeps raw bits apart from integers, so they are saved as they came.
        return np.dtype([(dtype.name, f"u{dtype.itemsize}")])
    if hasattr(np, dtype.name):
        return np.dtype(dtype.name)
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, dtype.name)
    return np.dtype(scalar)


@lru_cache(maxsize=256)  # bounded, since files define dtypes too
def find_dtype(numpy: np.dtype[Any]) -> DType | None:
    """Return the torch dtype of a NumPy dtype in either byte order, or None if it has none."""
    found = DType.__members__.get(numpy.names[0] if numpy.names else numpy.name)
    if found is None or found.category == "quantized":
        return None
    return found if numpy_dtype(found) == numpy.newbyteorder("=") else None


@cache
def dtype_from_code(code: int) -> DType:
    """Return the dtype that operators and graphs pass as `code`."""
    for dtype in DType:
        if dtype.code == code:
            return dtype
    raise ConversionError(f"expected the number of a dtype, got {code}")


class _Constant(Enum):
    _value_: int

    @property
    def code(self) -> int:
        return self._value_

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"torch.{self.name}"


@stable_name("ivalue")
class Layout(_Constant):
    """How a tensor's elements are stored."""

    strided = 0
    sparse_coo = 1
    sparse_csr = 2
    _mkldnn = 3
    sparse_csc = 4
    sparse_bsr = 5
    sparse_bsc = 6
    jagged = 7


@stable_name("ivalue")
class MemoryFormat(_Constant):
    """The order of a dense tensor's dimensions in memory."""

    contiguous_format = 0
    preserve_format = 1
    channels_last = 2
    channels_last_3d = 3


@stable_name("ivalue")
class QScheme(_Constant):
    """How a quantized tensor's integers map to real numbers."""

    per_tensor_affine = 0
    per_channel_affine = 1
    per_tensor_symmetric = 2
    per_channel_symmetric = 3
    per_channel_affine_float_qparams = 4


TorchConstant = DType | Layout | MemoryFormat | QScheme
"""What stands for `torch.float32`, `torch.strided` and their kin where there is no torch."""
