"""The classical orthogonal polynomials, each by its recurrence."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.kernels.math.error_function import register_in_double
from ivalue.kernels.support.casting import cast
from ivalue.operators.kernel_table import Function
from ivalue.operators.promotion import INT64
from ivalue.tensors.bridge import Array


def _register(name: str, first: Function, following: Function, is_shifted: bool = False) -> None:
    """`first` gives degree 1; `following` gives degree k + 1 from k, x and the two before it."""

    def polynomial(x: Array, degree: Array) -> Any:
        x, degree = 2 * x - 1 if is_shifted else x, cast(degree, INT64)
        earlier, latest = np.ones_like(x), first(x)
        result = np.where(degree == 0, earlier, 0)
        for k in range(1, degree.max(initial=0) + 1):
            result = np.where(degree == k, latest, result)
            earlier, latest = latest, following(k, x, earlier, latest)
        return result

    name = f"special_{'shifted_' * is_shifted}{name}"
    register_in_double(f"{name} {name}.x_scalar {name}.n_scalar", polynomial)


for _kind, _first in {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}.items():
    for _is_shifted in (False, True):
        _register(
            f"chebyshev_polynomial_{_kind}", _first, lambda k, x, p, q: 2 * x * q - p, _is_shifted
        )

_register("hermite_polynomial_h", lambda x: 2 * x, lambda k, x, p, q: 2 * (x * q - k * p))
_register("hermite_polynomial_he", lambda x: x, lambda k, x, p, q: x * q - k * p)
_register(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda k, x, p, q: ((2 * k + 1 - x) * q - k * p) / (k + 1),
)
_register(
    "legendre_polynomial_p", lambda x: x, lambda k, x, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1)
)
