"""Fourier transforms of one dimension.

A short one is a product with a matrix, which runtimes compute several times faster than their DFT.
A longer one is two such products, if its length is known and has two short factors.
"""

from __future__ import annotations

import math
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
def _dft_matrix(size: int, bins: int, division: int, dtype: DType, is_inverse: bool) -> list[Any]:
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


def _long_transform(
    g: Writer, parts: list[Var], like: Var, size: Any, dim: int, division: int, half: bool
) -> Complex:
    """Transform a real part, or both parts, with the rank and the dtype of `like`."""
    factors = range(min(math.isqrt(size), _LONGEST_PRODUCT), 1, -1) if isinstance(size, int) else ()
    rows = next((it for it in factors if not size % it), None)
    if rows is None or not _is_short(size // rows):
        pair = Complex(*parts).packed() if parts[1:] else g.op("Unsqueeze", parts[0], [-1])
        return _by_runtime(g, pair, size, dim, division, half=half)
    order = list(range(like.rank))
    order[dim], order[-1] = order[-1], dim
    parts = [g.op("Transpose", it, perm=order) for it in parts]
    parts = _in_two_steps(g, parts, like.rank, rows, size // rows, division)
    parts = [g.op("Slice", it, [0], [size // 2 + 1], [-1]) if half else it for it in parts]
    return Complex(*(g.op("Transpose", it, perm=order) for it in parts))


def _in_two_steps(
    g: Writer, parts: list[Var], rank: int, rows: int, columns: int, division: int
) -> list[Var]:
    """Fold the last dimension into a matrix, and transform its columns and then its rows."""

    def times(x: list[Var], by: list[Any], kind: str) -> list[Var]:
        (real, imag), *rest = [[g.op(kind, it, part) for part in by] for it in x]
        return [real - rest[0][1], imag + rest[0][0]] if rest else [real, imag]

    def turned(x: list[Var]) -> list[Var]:
        return [g.op("Transpose", it, perm=[*range(rank - 1), rank, rank - 1]) for it in x]

    dtype, kept, size = parts[0].dtype, [0] * (rank - 1), rows * columns
    twiddles = np.exp(-2j * np.pi / size * np.outer(np.arange(columns), np.arange(rows)))
    x = turned([g.op("Reshape", it, [*kept, rows, columns]) for it in parts])
    x = times(x, _dft_matrix(rows, rows, division, dtype, False), "MatMul")
    x = times(x, [it.astype(dtype.numpy) for it in (twiddles.real, twiddles.imag)], "Mul")
    x = times(turned(x), _dft_matrix(columns, columns, division, dtype, False), "MatMul")
    return [g.op("Reshape", it, [*kept, size]) for it in turned(x)]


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
        return _long_transform(g, [x], x, size, dim, division, is_half)
    waves = _dft_matrix(size, size // 2 + 1 if is_half else size, division, x.dtype, False)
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
        x = _long_transform(g, [x.real, x.imag], x.real, size, dims[0], division, False)
    return x if is_forward else Complex(x.imag, x.real)


@rule("_fft_c2r", of=Complex)
def complex_to_real(g: Writer, x: Complex, dims: list[int], division: int, size: Any) -> Var:
    (dim,), dtype = dims, x.real.dtype
    if _is_short(size):
        cosines, sines = _dft_matrix(size, size // 2 + 1, division, dtype, True)
        return _product(g, x.real, dim, cosines) + _product(g, x.imag, dim, sines)
    at = g.op("Range", g.var(0), size, 1)
    mirrored = g.op("Min", at, size - at)
    signs = g.cast(g.op("Sign", at * 2 - size), dtype)
    signs = g.reshape(signs, [-1, *[1] * (x.real.rank - 1 - dim)])
    real, imag = (g.op("Gather", it, mirrored, axis=dim) for it in (x.real, x.imag))
    return _long_transform(g, [real, imag * signs], x.real, size, dim, division, False).real
