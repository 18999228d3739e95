"""Fourier transforms, and the short-time transform with its inverse."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.kernels.shape.padding import pad, pad_constant
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require, require_kind, require_rank, require_shape
from ivalue.kernels.support.windows import add_patches, make_window, patches, positions
from ivalue.operators.dims import wrap_dims
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import FLOAT32, dtype_for, floating, kind_of, opmath
from ivalue.tensors.bridge import Array

Ints = Sequence[int] | None
_OPPOSITE: dict[str | None, Any] = {
    None: "forward",
    "backward": "forward",
    "forward": "backward",
    "ortho": "ortho",
}


def _transformable(x: Array) -> Array:
    x = cast(x, floating(x.dtype))
    if opmath(x.dtype) != x.dtype:
        raise OperatorError(f"the Fourier transform does not take dtype {x.dtype}")
    return x


def _transform(name: str, x: Array, sizes: Ints, dims: Ints, norm: str | None) -> Array:
    """Apply the transform that torch's `fft.<name>n` does."""
    require(norm in _OPPOSITE, f"there is no normalization {brief(norm)}")
    x = _transformable(x)
    if name in ("rfft", "ihfft"):
        require_kind(x.dtype, "f")
    axes = wrap_dims(range(-len(sizes or x.shape), 0) if dims is None else dims, x.ndim)
    require(sizes is None or len(sizes) == len(axes), "expected one size for each dimension")
    require(axes or name in ("fft", "ifft"), "expected at least one dimension to transform")
    whole = [x.shape[axis] for axis in axes]
    if name in ("irfft", "hfft"):
        whole[-1] = 2 * (whole[-1] - 1)
    lengths = [n if given == -1 else given for n, given in zip(whole, sizes or whole, strict=True)]
    require(min(lengths, default=1) > 0, f"cannot transform {lengths} points")
    result: Array
    if name == "hfft":
        result = np.fft.irfftn(x.conj(), lengths, axes, _OPPOSITE[norm])
    elif name == "ihfft":
        result = np.fft.rfftn(x, lengths, axes, _OPPOSITE[norm]).conj()
    else:
        result = getattr(np.fft, name + "n")(x, lengths, axes, norm)
    return result if axes else x.astype(np.result_type(x, np.complex64))


def _transform_line(name: str, x: Array, size: int | None, dim: int, norm: str | None) -> Array:
    require(size is None or size > 0, f"cannot transform {size} points")
    return _transform(name, x, None if size is None else [size], [dim], norm)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    kernel(f"aten::fft_{_name}")(partial(_transform_line, _name))
    kernel(f"aten::fft_{_name}2", f"aten::fft_{_name}n")(partial(_transform, _name))


def _norm(number: int, is_forward: bool) -> str:
    """The lower operators say by what to divide: nothing, the root of the length, or the length."""
    require(0 <= number <= 2, f"there is no normalization {number}")
    return ("backward", "ortho", "forward")[number if is_forward else 2 - number]


@kernel("aten::_fft_c2c")
def _complex_to_complex(x: Array, dims: Sequence[int], norm: int, is_forward: bool) -> Array:
    require_kind(x.dtype, "c")
    return _transform("fft" if is_forward else "ifft", x, None, dims, _norm(norm, is_forward))


@kernel("aten::_fft_r2c")
def _real_to_complex(x: Array, dims: Sequence[int], norm: int, is_onesided: bool) -> Array:
    require_kind(x.dtype, "f")
    return _transform("rfft" if is_onesided else "fft", x, None, dims, _norm(norm, True))


@kernel("aten::_fft_c2r")
def _complex_to_real(x: Array, dims: Sequence[int], norm: int, length: int) -> Array:
    require_kind(x.dtype, "c")
    return _transform("irfft", x, [-1] * (len(dims) - 1) + [length], dims, _norm(norm, False))


def _shift(name: str, x: Array, dims: Ints) -> Array:
    axes = wrap_dims(range(x.ndim) if dims is None else dims, x.ndim)
    return np.asarray(getattr(np.fft, name)(x, axes)) if x.ndim else x.copy()


def _frequencies(name: str, size: int, spacing: float, code: int | None, *_placement: Any) -> Array:
    dtype = FLOAT32 if code is None else dtype_for(code)
    require_kind(dtype, "fc")
    return cast(getattr(np.fft, name)(size, spacing), dtype)


for _name in ("fftshift", "ifftshift"):
    kernel(f"aten::fft_{_name}")(partial(_shift, _name))
for _name in ("fftfreq", "rfftfreq"):
    kernel(f"aten::fft_{_name}")(partial(_frequencies, _name))


def _taper(size: int, length: int | None, window: Array | None, like: Array) -> Array:
    """Return the window, by default a box, centred in `size` points."""
    length = size if length is None else length
    require(0 < length <= size, f"expected a win_length from 1 to {size}, got {length}")
    require_shape(window, "a window", (length,))
    left = (size - length) // 2
    taper = np.ones(length, like.real.dtype) if window is None else window
    return pad_constant(taper, [left, size - length - left])


@kernel("aten::stft")
def stft(
    x: Array,
    size: int,
    hop: int | None,
    length: int | None,
    window: Array | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None = None,
) -> Array:
    require_kind(x.dtype, "fc")
    require_rank(x, "a signal", 1, 2)
    taper = _taper(size, length, window, x)
    is_complex = "c" in (kind_of(x.dtype), kind_of(taper.dtype))
    require(is_complex or return_complex is not None, "return_complex must be given for real input")
    require(not (is_complex and onesided), "a complex signal has no one-sided transform")
    require(size <= x.shape[-1], f"a signal of {x.shape[-1]} points is shorter than n_fft")
    if align_to_window:
        x = pad_constant(x, [(size - (length or size)) // 2] * 2)
    sliding = make_window([size], [size // 4 if hop is None else hop], [0], [1])
    frames = patches(sliding, np.ascontiguousarray(x), positions(sliding, x.shape[-1:])).mT
    frames = np.multiply(frames, taper, order="C")
    name = "fft" if is_complex or onesided is False else "rfft"
    spectra = _transform_line(name, frames, None, -1, "ortho" if normalized else None).mT
    return spectra[..., None].view(spectra.real.dtype) if return_complex is False else spectra


@kernel("aten::stft.center")
def _centred_stft(
    x: Array,
    size: int,
    hop: int | None,
    length: int | None,
    window: Array | None,
    center: bool,
    pad_mode: str,
    *options: Any,
) -> Array:
    require(not center or options[3] is None, "align_to_window needs center=False")
    padded = pad(x[None], [size // 2] * 2, pad_mode)[0] if center else x
    return stft(padded, size, hop, length, window, *options)


@kernel("aten::istft")
def istft(
    spectra: Array,
    size: int,
    hop: int | None,
    length: int | None,
    window: Array | None,
    center: bool,
    normalized: bool,
    onesided: bool | None,
    total: int | None,
    return_complex: bool,
) -> Array:
    require_kind(spectra.dtype, "c")
    require_rank(spectra, "a spectrogram", 2, 3)
    (bins, count), hop = spectra.shape[-2:], size // 4 if hop is None else hop
    onesided = bins != size if onesided is None else onesided
    require(spectra.size and bins == (size // 2 + 1 if onesided else size), "n_fft does not fit")
    require(0 < hop <= (length or size), "expected a hop_length from 1 to win_length")
    require(not (onesided and return_complex), "a one-sided spectrogram has a real signal")
    taper = _taper(size, length, window, spectra)
    require(return_complex or kind_of(taper.dtype) != "c", "a complex window needs return_complex")
    name, norm = "ifft" if return_complex else "irfft", "ortho" if normalized else None
    frames = _transform_line(name, spectra, size, -2, norm) * taper[:, None]
    sliding, extent = make_window([size], [hop], [0], [1]), (size + hop * (count - 1),)
    start = size // 2 * center
    kept = np.s_[..., start : extent[0] - start if total is None else start + total]
    envelope = add_patches(sliding, np.broadcast_to(taper[:, None] ** 2, (size, count)), extent)[
        kept
    ]
    require((abs(envelope) >= 1e-11).all(), "the windows leave gaps, so there is no inverse")
    signal = add_patches(sliding, frames, extent)[kept] / envelope
    return pad_constant(signal, [0, 0 if total is None else total - len(envelope)])
