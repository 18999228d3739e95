"""Dropout. Outside training it returns its input itself, as torch does."""

from __future__ import annotations

from functools import partial

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.support.casting import cast, widen
from ivalue.kernels.support.checks import require, require_kind
from ivalue.kernels.support.seeding import generator
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import BOOL
from ivalue.tensors.bridge import Array

_SELU_SATURATION = 1.7580993408473766


def _rescaled(x: Array, kept: Array, rate: float, keeps_moments: bool = False) -> Array:
    require_kind(x.dtype, "fc")
    if rate == 1:
        return cast(widen(x) * 0, x.dtype)
    if not keeps_moments:
        return cast(widen(x) * kept * (1 / (1 - rate)), x.dtype)
    scale = ((_SELU_SATURATION**2 * rate + 1) * (1 - rate)) ** -0.5
    dropped = np.where(kept, widen(x), -_SELU_SATURATION)
    return cast((dropped + _SELU_SATURATION * rate) * scale, x.dtype)


def _dropout(by_channel: bool, keeps_moments: bool, x: Array, rate: float, training: bool) -> Array:
    if not 0 <= rate <= 1:
        raise OperatorError(f"expected a dropout probability from 0 to 1, got {rate}")
    if not (training and rate and x.size):
        return x
    require(x.ndim >= 2 or not by_channel, "feature dropout needs at least 2 dimensions")
    shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if by_channel else x.shape
    return _rescaled(x, generator(None).random(shape) >= rate, rate, keeps_moments)


dropout = kernel("aten::dropout")(partial(_dropout, False, False))
kernel("aten::feature_dropout")(partial(_dropout, True, False))
kernel("aten::alpha_dropout")(partial(_dropout, False, True))
kernel("aten::feature_alpha_dropout")(partial(_dropout, True, True))


@kernel("aten::native_dropout")
def native_dropout(x: Array, rate: float, training: bool | None) -> tuple[Array, Array]:
    if training is False:
        return x.copy(), np.ones(x.shape, BOOL)
    kept = np.asarray(generator(None).random(x.shape) >= rate)
    return _rescaled(x, kept, rate), kept
