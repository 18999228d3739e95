"""Fourier transforms. All become `_fft_c2c`, `_fft_r2c` and `_fft_c2r` of one dimension each."""

from __future__ import annotations

from functools import partial
from typing import Any

from ivalue.passes.builder.handles import Tensor, call, emit, emit_tensor
from ivalue.passes.decompose.operands import (
    cast,
    common_dtype,
    dim_of,
    floating,
    full,
    is_complex,
)
from ivalue.passes.decompose.rules.windows import constant_pad, fitted, pad
from ivalue.passes.decompose.table import decomposition, normal_form
from ivalue.types.sizes import Size, UndecidedError

# By what the forward transform divides: nothing, the root of the length, or the length.
_DIVISIONS = {None: 0, "backward": 0, "ortho": 1, "forward": 2}


def _as_complex(x: Tensor) -> Tensor:
    return cast(x, common_dtype(x, 1j))


@normal_form("_fft_c2c")
def complex_to_complex(x: Tensor, dims: list[int], division: int, is_forward: bool) -> Tensor:
    for dim in dims:
        x = emit("_fft_c2c.", x, [dim_of(x, dim)], division, is_forward)
    return x


@normal_form("_fft_r2c")
def real_to_complex(x: Tensor, dims: list[int], division: int, is_onesided: bool) -> Tensor:
    x = emit("_fft_r2c.", x, [dim_of(x, dims[-1])], division, is_onesided)
    return complex_to_complex(x, dims[:-1], division, True)


@normal_form("_fft_c2r")
def complex_to_real(x: Tensor, dims: list[int], division: int, size: Size) -> Tensor:
    dim = dim_of(x, dims[-1])
    x = complex_to_complex(fitted(x, dim, size // 2 + 1), dims[:-1], division, False)
    return emit_tensor("_fft_c2r.", x, [dim], division, size)


def transform(name: str, x: Tensor, size: Size | None, dim: int, norm: str | None) -> Tensor:
    x, dim, is_forward = floating(x), dim_of(x, dim), not name.startswith("i")
    division = _DIVISIONS[norm] if is_forward else 2 - _DIVISIONS[norm]
    if name in ("irfft", "hfft"):
        size = 2 * (x.shape[dim] - 1) if size is None else size
        x = _as_complex(x)
        return complex_to_real(x.conj() if is_forward else x, [dim], division, size)
    x = x if size is None else fitted(x, dim, size)
    if is_complex(x):
        return complex_to_complex(x, [dim], division, is_forward)
    spectrum = real_to_complex(x, [dim], division, name in ("rfft", "ihfft"))
    return spectrum if is_forward else spectrum.conj()


def _along_each(
    names: tuple[str, str], x: Tensor, sizes: Any, dims: Any, norm: str | None
) -> Tensor:
    """`names` are for the last dimension and for the others."""
    count = x.rank if sizes is None else len(sizes)
    dims = list(range(x.rank - count, x.rank)) if dims is None else dims
    if not dims:
        raise UndecidedError("a dimension to transform")
    lengths = [None if it == -1 else it for it in sizes or [-1] * len(dims)]
    steps = [(names[1], *it) for it in zip(lengths[:-1], dims[:-1], strict=True)]
    last = names[0], lengths[-1], dims[-1]
    for name, length, dim in [*steps, last] if names[0] in ("irfft", "hfft") else [last, *steps]:
        x = transform(name, x, length, dim, norm)
    return x


for _name in "fft", "ifft", "rfft", "irfft", "hfft", "ihfft":
    _names = _name, "ifft" if _name.startswith("i") else "fft"
    decomposition(f"fft_{_name}")(partial(transform, _name))
    decomposition(f"fft_{_name}2 fft_{_name}n")(partial(_along_each, _names))


def _taper(size: Size, length: Size | None, window: Tensor | None, like: Tensor) -> Tensor:
    """Return the window, by default a box, centred in `size` points."""
    if window is None:
        window = full([size if length is None else length], 1, like.real().dtype)
    spare = size - window.shape[0]
    return constant_pad(window, [spare // 2, spare - spare // 2], 0)


@decomposition("stft")
def stft(
    x: Tensor, size: Size, hop: Size | None, length: Size | None, window: Tensor | None, *rest: Any
) -> Tensor:
    is_normalized, is_onesided, gives_complex, aligns_to_window = rest
    if aligns_to_window and length is not None:
        x = constant_pad(x, [(size - length) // 2] * 2, 0)
    frames = x.unfold(-1, size, size // 4 if hop is None else hop) * _taper(size, length, window, x)
    name = "fft" if is_complex(frames) or is_onesided is False else "rfft"
    spectra = transform(name, frames, None, -1, "ortho" if is_normalized else None).mT()
    return spectra.view_as_real() if gives_complex is False else spectra


@decomposition("stft.center")
def centred_stft(x: Tensor, size: Size, *options: Any) -> Tensor:
    hop, length, window, is_centred, mode, *rest = options
    x = pad(x[None], [size // 2] * 2, mode)[0] if is_centred else x
    return stft(x, size, hop, length, window, *rest)


def _overlap_added(frames: Tensor, hop: Size) -> Tensor:
    """Add up rows that start `hop` apart."""
    *batch, count, size = frames.shape
    extent = size + hop * (count - 1)
    if not isinstance(parts := (size + hop - 1) // hop, int) or parts > 16:
        return frames.mT().col2im([1, extent], [1, size], [1, 1], [0, 0], [1, hop])[..., 0, 0, :]
    pieces = fitted(frames, frames.rank - 1, parts * hop).reshape([*batch, count, parts, hop])
    shifted = [
        constant_pad(pieces[..., at, :], [0, 0, at, parts - 1 - at], 0) for at in range(parts)
    ]
    return sum(shifted[1:], shifted[0]).flatten(-2)[..., :extent]


@decomposition("istft")
def istft(
    x: Tensor, size: Size, hop: Size | None, length: Size | None, window: Tensor | None, *rest: Any
) -> Tensor:
    is_centred, is_normalized, _, total, gives_complex = rest
    hop, taper = size // 4 if hop is None else hop, _taper(size, length, window, x)
    name, norm = "ifft" if gives_complex else "irfft", "ortho" if is_normalized else None
    signal = _overlap_added(transform(name, x.mT(), size, -1, norm) * taper, hop)
    start = size // 2 * is_centred
    kept = slice(start, signal.shape[-1] - start if total is None else start + total)
    envelope = _overlap_added((taper * taper).expand([x.shape[-1], size]), hop)[kept]
    has_no_gap = call("Bool.Tensor", ~(envelope.abs() < 1e-11).any())
    emit("_assert_scalar.", has_no_gap, "the windows leave gaps, so there is no inverse")
    signal = signal[..., kept] / envelope
    return signal if total is None else fitted(signal, signal.rank - 1, total)
