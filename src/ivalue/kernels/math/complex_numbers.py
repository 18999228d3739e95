"""Making complex tensors, taking them apart and conjugating them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.kernels.shape.views import transpose_matrices
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require, require_kind, require_same_dtype
from ivalue.kernels.support.pointwise import aten, nary, register, unary
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import complex_dtype, kind_of, opmath, real_dtype
from ivalue.tensors.bridge import Array


@kernel("aten::complex")
def from_parts(real: Array, imag: Array) -> Array:
    require_same_dtype(real, imag)
    require(real.dtype.char in "efd", f"expected half, float or double parts, got {real.dtype}")
    dtype = complex_dtype(real.dtype)
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), opmath(dtype))
    result.real, result.imag = real, imag
    return cast(result, dtype)


@kernel("aten::polar")
def polar(length: Array, angle: Array) -> Array:
    require_same_dtype(length, angle)
    require(length.dtype.char in "fd", f"expected float or double tensors, got {length.dtype}")
    return from_parts(np.asarray(length * np.cos(angle)), np.asarray(length * np.sin(angle)))


def _angle(x: Array) -> Any:
    if kind_of(x.dtype) == "c":
        return np.angle(x)
    return np.where(np.isnan(x), x, (x < 0) * x.dtype.type(np.pi))


register("angle", nary(_angle, to_float=True))
_conjugate = unary(np.conjugate, "c")


@kernel(*aten("conj _conj conj_physical _conj_physical"))
def conjugate(x: Array) -> Any:
    """An array has no flag for it, so a complex one is conjugated in a copy."""
    return _conjugate(x) if kind_of(x.dtype) == "c" else x


@kernel("aten::matrix_H", "aten::matrix_H.a")
def conjugate_matrix(x: Array) -> Any:
    require(x.ndim in (0, 2), f"expected a matrix, got {x.ndim} dimensions")
    return conjugate(x.T)


kernel(*aten("mH mH.a adjoint"))(lambda x: conjugate(transpose_matrices(x)))


@kernel("aten::view_as_real")
def view_as_real(x: Array) -> Array:
    require_kind(x.dtype, "c")
    return x[..., None].view(real_dtype(x.dtype))


@kernel("aten::view_as_complex")
def view_as_complex(x: Array) -> Array:
    require(x.dtype.char in "efd", f"expected half, float or double pairs, got {x.dtype}")
    require(x.shape[-1:] == (2,), f"expected a last dimension of 2, got shape {list(x.shape)}")
    return x.view(complex_dtype(x.dtype))[..., 0]


kernel("aten::real")(lambda x: view_as_real(x)[..., 0] if kind_of(x.dtype) == "c" else x)
kernel("aten::imag")(lambda x: view_as_real(x)[..., 1])
