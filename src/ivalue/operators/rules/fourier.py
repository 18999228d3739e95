"""Fourier transforms, whole and short-time."""

from __future__ import annotations

from ivalue.operators.dims import transposed_extent, window_count, wrap_dims
from ivalue.operators.rules.call import Call, Shape
from ivalue.operators.rules.table import (
    complex_valued,
    floating,
    promoted,
    real,
    rule,
    same_dtype,
    tensor,
)
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, is_nonnegative, unknown

_COMPLEX, _REAL = complex_valued(same_dtype), real(floating(same_dtype))


def _transformed(call: Call) -> Shape:
    shape, name = call.shape, call.schema.name.removeprefix("aten::fft_").rstrip("2n")
    sizes, dims = call.size(1), call["dim"]
    if isinstance(dims, int):
        sizes, dims = None if sizes is None else [sizes], [dims]
    axes = wrap_dims(range(-len(sizes or shape), 0) if dims is None else dims, len(shape))
    if name in ("irfft", "hfft"):
        shape[axes[-1]] = 2 * (shape[axes[-1]] - 1)
    for axis, size in zip(axes, sizes or (), strict=False):
        if size != -1:
            shape[axis] = size if "n" in call or is_nonnegative(size) else unknown()
    if name in ("rfft", "ihfft"):
        shape[axes[-1]] = shape[axes[-1]] // 2 + 1
    return shape


def _with_last(call: Call, size: Size) -> Shape:
    shape = call.shape
    shape[call["dim"][-1]] = size
    return shape


def _half_spectrum(call: Call) -> Shape:
    size = call.shape[call["dim"][-1]]
    return _with_last(call, size // 2 + 1 if call["onesided"] else size)


def _hop(call: Call) -> Size:
    hop: Size = call.size("hop_length") if call.has("hop_length") else call.size("n_fft") // 4
    return hop


_SIGNAL = promoted(0, "window")


def _spectrogram(call: Call) -> Shape:
    (*batch, length), size = call.shape, call.size("n_fft")
    is_complex = _SIGNAL(call).category == "complex"
    bins = size // 2 + 1 if call.get("onesided", not is_complex) else size
    reach, padding = size, size // 2 if call.get("center") else 0
    if call.get("align_to_window") and call.has("win_length"):
        padding = (size - call.size("win_length")) // 2
    frames = window_count(length, reach, _hop(call), padding)
    return [*batch, bins, frames, *[2] * (not call.get("return_complex", is_complex))]


def _spectrogram_dtype(call: Call) -> DType:
    is_complex = call.get("return_complex", _SIGNAL(call).category == "complex")
    return (complex_valued if is_complex else real)(_SIGNAL)(call)


def _signal(call: Call) -> Shape:
    (*batch, _, frames), size = call.shape, call.size("n_fft")
    if call.has("length"):
        return [*batch, call.size("length")]
    return [*batch, transposed_extent(frames, size, _hop(call), size // 2 * call["center"], 0)]


def _signal_dtype(call: Call) -> DType:
    return _SIGNAL(call) if call["return_complex"] else real(_SIGNAL)(call)


for _name in "fft", "ifft", "rfft", "ihfft", "irfft", "hfft":
    _dtype = _REAL if _name in ("irfft", "hfft") else _COMPLEX
    rule(f"fft_{_name} fft_{_name}2 fft_{_name}n", tensor(_transformed, _dtype))
rule("fft_fftshift fft_ifftshift", tensor())
rule("stft", tensor(_spectrogram, _spectrogram_dtype))
rule("istft", tensor(_signal, _signal_dtype))
rule("_fft_c2c", tensor())
rule("_fft_r2c", tensor(_half_spectrum, _COMPLEX))
rule("_fft_c2r", tensor(lambda call: _with_last(call, call.size("last_dim_size")), _REAL))
