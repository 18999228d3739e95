"""The forms of batch normalisation that decomposed programs have, with and without updates."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.kernels.nn.normalization import Maybe, native_batch_norm
from ivalue.operators.kernel_table import kernel
from ivalue.tensors.bridge import Array


@kernel("aten::_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    x: Array, weight: Maybe, bias: Maybe, training: bool, momentum: float, eps: float
) -> tuple[Array, ...]:
    return native_batch_norm(x, weight, bias, None, None, training, momentum, eps)


@kernel("aten::_native_batch_norm_legit_functional")
def batch_norm_functional(
    x: Array, weight: Maybe, bias: Maybe, mean: Array, variance: Array, *options: Any
) -> tuple[Array, ...]:
    statistics = mean.copy(), variance.copy()
    return *native_batch_norm(x, weight, bias, *statistics, *options), *statistics


@kernel("aten::_batch_norm_with_update")
def batch_norm_with_update(
    x: Array, weight: Maybe, bias: Maybe, mean: Array, variance: Array, momentum: float, eps: float
) -> tuple[Array, ...]:
    results = native_batch_norm(x, weight, bias, mean, variance, True, momentum, eps)
    return *results, np.empty(0, np.uint8)  # the last is cuDNN's own space


@kernel("aten::_batch_norm_with_update_functional")
def batch_norm_with_update_functional(
    x: Array, weight: Maybe, bias: Maybe, mean: Array, variance: Array, momentum: float, eps: float
) -> tuple[Array, ...]:
    statistics = mean.copy(), variance.copy()
    return *batch_norm_with_update(x, weight, bias, *statistics, momentum, eps), *statistics
