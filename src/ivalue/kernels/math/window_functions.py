"""The windows of signal processing."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.kernels.math.special import scaled_bessel
from ivalue.kernels.shape.creation import chosen_dtype
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require, require_kind
from ivalue.kernels.support.pointwise import aten
from ivalue.operators.kernel_table import Function, kernel
from ivalue.operators.promotion import FLOAT32
from ivalue.tensors.bridge import Array


def _window(shape: Function, *defaults: float) -> Function:
    """Make a kernel of a function of the position, from 0 to 1, and of the window's parameters."""

    def run(length: int, *arguments: Any) -> Array:
        given = arguments[:-4]
        is_periodic, *parameters = given + (True, *defaults)[len(given) :]
        dtype = chosen_dtype(FLOAT32, *arguments[-4:])
        require_kind(dtype, "f")
        require(length >= 0, f"expected a window length from 0 up, got {length}")
        if length <= 1:
            return np.ones(length, dtype)
        return cast(shape(np.arange(length) / (length - 1 + is_periodic), *parameters), dtype)

    return run


def _raised_cosine(at: Array, alpha: float, beta: float) -> Any:
    return alpha - beta * np.cos(2 * np.pi * at)


def _kaiser(at: Array, beta: float) -> Any:
    beta = abs(beta)
    x = beta * np.sqrt(abs(1 - (2 * at - 1) ** 2))
    return scaled_bessel(0, x) / scaled_bessel(0, np.array(beta)) * np.exp(x - beta)


kernel(*aten("hann_window hann_window.periodic"))(_window(_raised_cosine, 0.5, 0.5))
kernel(
    *aten("hamming_window hamming_window.periodic hamming_window.periodic_alpha"),
    "aten::hamming_window.periodic_alpha_beta",
)(_window(_raised_cosine, 0.54, 0.46))
kernel(*aten("bartlett_window bartlett_window.periodic"))(_window(lambda at: 1 - abs(2 * at - 1)))
kernel(*aten("blackman_window blackman_window.periodic"))(
    _window(lambda at: _raised_cosine(at, 0.42, 0.5) + 0.08 * np.cos(4 * np.pi * at))
)
kernel(*aten("kaiser_window kaiser_window.periodic kaiser_window.beta"))(_window(_kaiser, 12.0))
