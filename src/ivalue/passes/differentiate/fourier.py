"""Derivatives of Fourier transforms, whose matrices are symmetric. `g` is the gradient of `r`."""

from __future__ import annotations

from ivalue.passes.builder.handles import Tensor
from ivalue.passes.decompose.operands import along, arange, where
from ivalue.passes.decompose.rules.fourier import complex_to_complex, real_to_complex
from ivalue.passes.decompose.rules.windows import fitted
from ivalue.passes.differentiate.table import derivatives
from ivalue.types.sizes import Size


def _from_real(g: Tensor, r: Tensor, x: Tensor, dims: list[int], division: int, _: bool) -> Tensor:
    (dim,) = dims
    return complex_to_complex(fitted(g, dim, x.shape[dim]), dims, division, True)


def _to_real(g: Tensor, r: Tensor, x: Tensor, dims: list[int], division: int, size: Size) -> Tensor:
    """All frequencies but the lowest and Nyquist's stand for their mirror images too."""
    (dim,) = dims
    at = along(arange(x.shape[dim]), dim, x.rank)
    spectrum = real_to_complex(g, dims, division, True).conj()
    return where(at.eq(0) | (at * 2).eq(size), spectrum, spectrum * 2)


derivatives("_fft_c2c", lambda g, r, x, *options: complex_to_complex(g, *options))
derivatives("_fft_r2c", _from_real)
derivatives("_fft_c2r", _to_real)
