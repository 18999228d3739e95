"""What scripted code asks about a tensor, and the conversions between tensors and numbers."""

from __future__ import annotations

import math
import threading
from typing import Any

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.checks import require, require_cpu
from ivalue.kernels.support.memory import CONTIGUOUS, has_format
from ivalue.kernels.support.pointwise import aten
from ivalue.kernels.support.strides import element_strides, is_dense, storage_offset
from ivalue.operators.dims import wrap_dim
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import INT64, can_cast, dtype_for, promote_types, result_type
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.bridge import Array
from ivalue.tensors.devices import CPU, Device
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.storage import address_of
from ivalue.tensors.tensor_record import MetaTensor
from ivalue.types.dtypes import DType, Layout


def _dimension(x: Any, dim: int) -> int:
    require(x.shape, "a tensor without dimensions has no size or stride to ask for")
    return wrap_dim(dim, len(x.shape))


@kernel("aten::dim")
def rank(x: Any) -> Any:
    # The shape of a nested tensor only counts its members.
    return 1 + x.parts[0].shape[1] if type(x) is NestedTensor else len(x.shape)


@kernel("aten::size.int", "aten::sym_size.int")
def size(x: Any, dim: int) -> Any:
    try:
        return x.shape[dim]
    except IndexError:
        return x.shape[_dimension(x, dim)]


kernel("aten::size", "aten::sym_size")(lambda x: list(x.shape))
kernel("aten::numel", "aten::sym_numel")(lambda x: math.prod(x.shape))
kernel("aten::len.Tensor")(lambda x: size(x, 0))
kernel("aten::_shape_as_tensor")(lambda x: np.array(x.shape, INT64))
kernel("aten::is_same_size")(lambda x, other: x.shape == other.shape)
kernel("aten::stride", "aten::sym_stride")(element_strides)
kernel("aten::stride.int", "aten::sym_stride.int")(
    lambda x, dim: element_strides(x)[_dimension(x, dim)]
)
kernel("aten::storage_offset", "aten::sym_storage_offset")(storage_offset)
kernel("aten::is_contiguous")(lambda x: has_format(x, CONTIGUOUS))
kernel("aten::is_contiguous.memory_format", "aten::sym_is_contiguous")(has_format)
kernel("aten::is_non_overlapping_and_dense")(is_dense)
kernel("aten::is_set_to")(
    lambda x, y: (address_of(x), x.shape, x.strides) == (address_of(y), y.shape, y.strides)
)

kernel("prim::dtype")(lambda x: dtype_of(x).code)
kernel("aten::element_size", "prim::itemsize")(lambda x: dtype_of(x).itemsize)
kernel("prim::nbytes")(lambda x: dtype_of(x).itemsize * math.prod(x.shape))
kernel("aten::is_floating_point")(lambda x: dtype_of(x).category == "float")
kernel("aten::is_complex")(lambda x: dtype_of(x).category == "complex")
kernel("aten::is_signed")(lambda x: x.dtype.kind not in "ub")


def _code(dtype: Any) -> int:
    return dtype_of(np.empty(0, dtype)).code


kernel(
    *aten(
        "result_type.Tensor result_type.Scalar result_type.Scalar_Tensor result_type.Scalar_Scalar"
    )
)(lambda a, b: _code(result_type(a, b)))
kernel("aten::promote_types")(lambda a, b: _code(promote_types(dtype_for(a), dtype_for(b))))
kernel("aten::can_cast")(lambda a, b: can_cast(dtype_for(a), dtype_for(b)))


def _layout(x: Any) -> Layout:
    return getattr(x, "layout", Layout.strided)


kernel("prim::device")(lambda x: Device("meta") if type(x) is MetaTensor else CPU)
kernel("prim::layout")(lambda x: _layout(x).code)
kernel("prim::is_cpu")(lambda x: type(x) is not MetaTensor)
kernel("prim::is_meta")(lambda x: type(x) is MetaTensor)
kernel("prim::is_nested")(lambda x: type(x) is NestedTensor)
kernel("prim::is_quantized")(lambda x: type(x) is QuantizedTensor)
kernel("prim::is_sparse")(lambda x: _layout(x) is Layout.sparse_coo)
kernel("prim::is_sparse_csr")(lambda x: _layout(x) is Layout.sparse_csr)


def _always(answer: object) -> Function:
    return lambda *arguments: answer


# Arrays live on the CPU, record no gradients and carry no lazy conjugation or negation.
_ELSEWHERE = ("cuda", "ipu", "maia", "mkldnn", "mps", "mtia", "vulkan", "xla", "xpu")
kernel(*[f"prim::is_{place}" for place in _ELSEWHERE], "prim::requires_grad")(_always(False))
kernel(*aten("is_conj is_neg is_pinned is_distributed is_inference retains_grad"))(_always(False))
kernel(*aten("is_autocast_enabled is_autocast_cpu_enabled"))(_always(False))
kernel("aten::is_leaf")(_always(True))
kernel("aten::get_device")(_always(-1))
kernel("prim::name", "prim::grad")(_always(None))
kernel("aten::retain_grad")(_always(None))
kernel("aten::_get_cpu_capability")(_always("DEFAULT"))
kernel("aten::requires_grad_")(lambda x, requires_grad: x)
kernel("aten::_autocast_to_full_precision")(
    lambda x, on_cuda, on_cpu: _autocast(
        x, on_cpu, (DType.float16, DType.bfloat16), DType.float32.code
    )
)
kernel("aten::_autocast_to_reduced_precision")(
    lambda x, on_cuda, on_cpu, cuda_code, cpu_code: _autocast(x, on_cpu, (DType.float32,), cpu_code)
)
kernel("aten::get_autocast_dtype")(
    lambda device: (DType.bfloat16 if device == "cpu" else DType.float16).code
)


def _autocast(x: Array, is_enabled: bool, sources: tuple[DType, ...], code: int) -> Array:
    is_eligible = is_enabled and dtype_of(x) in sources
    return x.astype(dtype_for(code), copy=False) if is_eligible else x


class _GradMode(threading.local):
    """Scripted code may set it and read it back. It starts off, as in torch's inference mode."""

    is_enabled = False


_grad_mode = _GradMode()
kernel("aten::is_grad_enabled")(lambda: _grad_mode.is_enabled)
kernel("aten::set_grad_enabled")(lambda value: setattr(_grad_mode, "is_enabled", value))


@kernel("aten::item", "aten::_local_scalar_dense")
def item(x: Array) -> Any:
    if x.size != 1:
        raise OperatorError(f"expected a tensor with one element, got {x.size} elements")
    return x.item()


def _real(x: Array) -> Any:
    number = item(x)
    if type(number) is complex:
        require(not number.imag, f"the value {number} is not a real number")
        return number.real
    return number


@kernel("aten::Int.Tensor")
def to_int(x: Array) -> int:
    number = int(_real(x))
    if not -(2**63) <= number < 2**63:
        raise OperatorError(f"the value {item(x)} cannot be converted to int64 without overflow")
    return number


kernel("aten::Float.Tensor")(lambda x: float(_real(x)))
kernel("aten::Bool.Tensor", "aten::is_nonzero")(lambda x: bool(item(x)))


@kernel("aten::ScalarImplicit")
def implicit_number(x: Array) -> Any:
    if x.ndim:
        raise OperatorError(f"expected a tensor without dimensions as a number, got {x.ndim}")
    return x.item()


@kernel("aten::IntImplicit")
def implicit_int(x: Array) -> int:
    number = implicit_number(x)
    if type(number) is not int:
        raise OperatorError(f"expected a tensor of integers as an int, got dtype {x.dtype}")
    return number


kernel("aten::FloatImplicit")(lambda x: float(implicit_number(x)))
kernel("aten::ComplexImplicit")(lambda x: complex(implicit_number(x)))
kernel("prim::NumToTensor.Scalar", "prim::NumToTensor.bool")(np.array)


@kernel(
    "aten::Complex.Tensor_Tensor",
    *[f"aten::Complex.Tensor_{other}" for other in ("bool", "int", "float")],
    *[f"aten::Complex.{other}_Tensor" for other in ("bool", "int", "float")],
)
def to_complex(real: Any, imag: Any) -> complex:
    return complex(_real(np.asarray(real)), _real(np.asarray(imag)))


@kernel("aten::_assert_async", "aten::_assert_async.msg")
def assert_true(x: Array, message: str = "expected a tensor that is not zero") -> None:
    require(item(x), message)


kernel("aten::_assert_scalar")(require)


@kernel("aten::sym_constrain_range")
def require_range(number: Any, least: int | None, most: int | None) -> None:
    require(least is None or number >= least, f"expected at least {least}, got {number}")
    require(most is None or number <= most, f"expected at most {most}, got {number}")


@kernel("aten::sym_constrain_range_for_size")
def require_size(number: Any, least: int | None, most: int | None) -> None:
    require_range(number, least or 0, most)


@kernel("aten::_linalg_check_errors")
def require_solved(info: Array, name: str, _is_matrix: bool) -> None:
    require(not info.any(), f"{name}: the matrix is singular, or not positive definite")


@kernel("aten::_assert_tensor_metadata")
def assert_metadata(
    x: Array, shape: Any, strides: Any, code: int | None, device: Any, layout: int | None
) -> None:
    require_cpu(device, layout)
    found = (list(x.shape), element_strides(x), dtype_of(x).code)
    for wanted, actual in zip((shape, strides, code), found, strict=True):
        require(wanted in (None, actual), f"expected a tensor with {wanted}, got {actual}")
