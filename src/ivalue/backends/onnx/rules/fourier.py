"""Fourier transforms of one dimension.

A short one is a product with a matrix, which runtimes compute several times faster than their DFT.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Complex, Var
from ivalue.backends.onnx.writer import Writer
from ivalue.types.dtypes import DType

_LONGEST_PRODUCT = 512


def _is_short(size: Any) -> bool:
    return isinstance(size, int) and size <= _LONGEST_PRODUCT


@lru_cache(maxsize=8)
def _waves(size: int, bins: int, division: int, dtype: DType, is_inverse: bool) -> list[Any]:
    """Return both parts of the forward transform's matrix, or of the one from half a spectrum."""
    roots = np.fft.fft(np.arange(size) == 1 % size) / size ** (division / 2)
    waves = roots[np.outer(np.arange(size), np.arange(bins)) % size]
    if is_inverse:  # a bin stands for its mirror image too, unless it is its own
        is_own = 2 * np.arange(bins) % size == 0
        waves = np.where(is_own, waves.real, 2 * waves).T
    return [np.ascontiguousarray(it, dtype.numpy) for it in (waves.real, waves.imag)]


def _product(g: Writer, x: Var, dim: int, matrix: Any) -> Var:
    if dim == x.rank - 1:
        return g.op("MatMul", x, matrix)
    order = list(range(x.rank))
    order[dim], order[-1] = order[-1], dim
    return g.op("Transpose", g.op("Transpose", x, perm=order) @ matrix, perm=order)


def _by_runtime(g: Writer, pair: Var, size: Any, dim: int, division: int, *, half: bool) -> Complex:
    """For a length that is no power of two, the runtime loses digits, so it is given more."""
    is_exact = isinstance(size, int) and size.bit_count() == 1
    wide = pair if is_exact else g.cast(pair, DType.float64)
    spectrum = g.op("DFT", wide, None, dim, onesided=int(half))
    if division:
        length = g.cast(size, wide.dtype)
        spectrum /= g.op("Sqrt", length) if division == 1 else length
    return Complex.of_pair(g.cast(spectrum, pair.dtype))


@rule("_fft_r2c")
def real_to_complex(g: Writer, x: Var, dims: list[int], division: int, is_half: bool) -> Complex:
    size = g.size(x, dim := dims[0])
    if not _is_short(size):
        return _by_runtime(g, g.op("Unsqueeze", x, [-1]), size, dim, division, half=is_half)
    waves = _waves(size, size // 2 + 1 if is_half else size, division, x.dtype, False)
    return Complex(*(_product(g, x, dim, it) for it in waves))


@rule("_fft_c2c", of=Complex)
def complex_to_complex(
    g: Writer, x: Complex, dims: list[int], division: int, is_forward: bool
) -> Complex:
    """The inverse is the forward transform with the parts exchanged, before it and after."""
    size, x = g.size(x.real, dims[0]), x if is_forward else Complex(x.imag, x.real)
    if _is_short(size):
        a, b = (real_to_complex(g, it, dims, division, False) for it in (x.real, x.imag))
        x = Complex(a.real - b.imag, a.imag + b.real)
    else:
        x = _by_runtime(g, x.packed(), size, dims[0], division, half=False)
    return x if is_forward else Complex(x.imag, x.real)


@rule("_fft_c2r", of=Complex)
def complex_to_real(g: Writer, x: Complex, dims: list[int], division: int, size: Any) -> Var:
    (dim,), dtype = dims, x.real.dtype
    if _is_short(size):
        cosines, sines = _waves(size, size // 2 + 1, division, dtype, True)
        return _product(g, x.real, dim, cosines) + _product(g, x.imag, dim, sines)
    at = g.op("Range", g.var(0), size, 1)
    mirrored = g.op("Min", at, size - at)
    signs = g.cast(g.op("Sign", at * 2 - size), dtype)
    signs = g.reshape(signs, [-1, *[1] * (x.real.rank - 1 - dim)])
    real, imag = (g.op("Gather", it, mirrored, axis=dim) for it in (x.real, x.imag))
    return _by_runtime(
        g, Complex(real, imag * signs).packed(), size, dim, division, half=False
    ).real
