"""Recover the numbers that an archive holds as something else.

Note [Traced numbers]: the tracer stores the 255.0 of `x / 255.0` as a float64 tensor with no
dimensions, and the file does not say that it was a number. As a tensor it would turn the result
float64 wherever `x` holds integers or has no dimensions. Torch's JIT takes such a second operand
for a number again, and leaves a first operand as it is.

Note [Floats without a point]: torch prints a whole float from 1e10 up to 1e17 as an integer, and
then cannot load the archive. Such a literal is a float wherever an integer does not fit.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.tensors.basics import dtype_of
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import Type
from ivalue.types.relations import is_subtype

TRACED_WITH_NUMBERS = frozenset(
    f"aten::{name}{in_place}"
    for name in ("add", "sub", "mul", "div", "true_divide", "floor_divide")
    for in_place in ("", "_")
)
"""The tracer records other operators with their numbers as they are."""

_DTYPES_OF_NUMBERS = (DType.int64, DType.float64, DType.complex128)


def traced_number(constant: Any) -> Any:
    """Return the number that a constant stands for, or None. See Note [Traced numbers]."""
    has_data = isinstance(constant, np.ndarray) or (
        is_torch_tensor(constant) and not constant.is_meta
    )
    is_number = has_data and not constant.ndim and dtype_of(constant) in _DTYPES_OF_NUMBERS
    return constant.item() if is_number else None


def may_be_float(constant: Any) -> bool:
    """Whether an integer may have been a float. See Note [Floats without a point]."""
    return type(constant) is int and 10**10 <= abs(constant) < 10**17


def wants_float(declared: Type) -> bool:
    """Whether a float fits a type, and an integer does not."""
    return is_subtype(model.FLOAT, declared) and not is_subtype(model.INT, declared)
