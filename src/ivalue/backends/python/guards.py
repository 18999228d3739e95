"""Write the guards of a program as Python conditions."""

from __future__ import annotations

from typing import Any, assert_never

import numpy as np

from ivalue.calls.registry import Backend
from ivalue.ir.guards import Check, Guard
from ivalue.ir.operations import named_operation
from ivalue.passes.specialize.assumptions import TORCH_MODES, torch_modes
from ivalue.tensors.bridge import require_torch
from ivalue.tensors.tensor_record import UNDEFINED

_OTHER_CLASS = "type({0}) is not {h[0]}"
_OTHER_ARRAY = _OTHER_CLASS + " or {0}.shape != {h[1]} or {0}.dtype != {h[2]}"


def mismatch(guard: Guard, tensors: Backend) -> tuple[str, tuple[Any, ...]]:
    """Return the text and helpers of a condition that holds if a guard does not.

    `{0}` is the value at the guard's path, and `{1}` the dict of the call's symbolic sizes.
    """
    check, _, expected = guard
    match check:
        case Check.WEIGHT:
            return "{0} is not {h[0]} or {0}.flags.writeable", (expected,)
        case Check.OBJECT if expected[1] is None:
            return _OTHER_CLASS, expected[:1]
        case Check.OBJECT:
            return _OTHER_CLASS + " or {0}._class_type is not {h[1]}", expected
        case Check.IS:
            return "{0} is not {h[0]}", (expected,)
        case Check.EQUALS:
            # Equal floats may differ in sign, and NaN equals nothing.
            is_odd = type(expected) is float and not expected > 0
            differs = (
                "{0} is not {h[1]} and repr({0}) != repr({h[1]})" if is_odd else "{0} != {h[1]}"
            )
            return f"{_OTHER_CLASS} or {differs}", (type(expected), expected)
        case Check.PRESENT:
            return "{0} is None or {0} is {h[0]}", (UNDEFINED,)
        case Check.CLASS:
            return _OTHER_CLASS, (expected,)
        case Check.LENGTH:
            return _OTHER_CLASS + " or len({0}) != {h[1]}", expected
        case Check.KEYS:
            return _OTHER_CLASS + " or tuple({0}) != {h[1]}", (dict, expected)
        case Check.CONTENTS:
            helpers = np.ndarray, expected.shape, expected.dtype, expected.tobytes()
            return _OTHER_ARRAY + " or {0}.tobytes() != {h[3]}", helpers
        case Check.LAYOUT:
            if expected.is_array:
                return _OTHER_ARRAY + " or {0}.strides != {h[3]}", (np.ndarray, *expected)
            text = "{0}.is_nested or {0}.shape != {h[0]} or {0}.dtype is not {h[1]}"
            return text + " or not {0}.is_cpu", expected[:2]
        case Check.TYPE:
            return _other_type(expected)
        case Check.MODE:
            return "{h[0]}() != {h[1]}", (_reader(expected[0], tensors), expected[1])
        case Check.NUMBER:
            return "{h[0]}.item() != {h[1]} or {h[0]}.requires_grad", expected
    assert_never(check)


def _other_type(type: Any) -> tuple[str, tuple[Any, ...]]:
    shape, dtype = type.shape, type.dtype.numpy
    if all(isinstance(size, int) for size in shape):
        return _OTHER_ARRAY, (np.ndarray, tuple(shape), dtype)
    text = _OTHER_CLASS + f" or {{0}}.dtype != {{h[1]}} or {{0}}.ndim != {len(shape)}"
    helpers = [np.ndarray, dtype]
    for dim, size in enumerate(shape):
        found = f"{{0}}.shape[{dim}]"
        if isinstance(size, int):
            text += f" or {found} != {size}"
        else:  # the size of an argument is a lone symbol
            text += f" or {{1}}.setdefault({{h[{len(helpers)}]}}, {found}) != {found}"
            helpers.append(size.text)
    return text, tuple(helpers)


def _reader(mode: str, tensors: Backend) -> Any:
    if mode == TORCH_MODES:
        return torch_modes
    if tensors == "torch":
        return getattr(require_torch(), mode.removeprefix("aten::"))
    return named_operation(mode).kernel.run
