"""Turn NumPy functions into kernels that promote, broadcast and round as torch does.

Each kernel made here takes `out=`, as `Kernel.takes_out` describes it.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy import ndarray

from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require_kind
from ivalue.kernels.support.half_precision import FEW_HALVES, FLOAT16
from ivalue.kernels.support.pieces import PIECE, fill_in_pieces
from ivalue.operators.kernel_table import Call, Function, Shaper, kernel
from ivalue.operators.promotion import (
    BOOL,
    Dtype,
    Operand,
    floating,
    kind_of,
    opmath,
    real_dtype,
    result_type,
)
from ivalue.tensors.bridge import Array

# The dtypes in which NumPy's own rules agree with torch's, and the numbers that leave them as is.
_AGREEING: dict[str, dict[Dtype, tuple[type, ...]]] = {
    "b": {BOOL: (bool,)},
    "i": {np.dtype(np.int64): (int,), np.dtype(np.int32): (int,), np.dtype(np.uint8): ()},
    "f": {np.dtype(np.float32): (float, int), np.dtype(np.float64): (float, int)},
    "c": {},
}
_EXACT_IN_HALF = (np.add, np.subtract, np.multiply, np.divide)
"""These compute float16 in float32 and round once, as torch does."""
_shapers: dict[Function, Shaper] = {}


def aten(names: str) -> list[str]:
    """Expand a list of overloads: "add.Tensor relu" gives "aten::add.Tensor", "aten::relu"."""
    return [f"aten::{name}" for name in names.split()]


def register(names: str, run: Function) -> Function:
    """Register a kernel that takes `out=` for the aten overloads in `names`."""
    return kernel(*aten(names), takes_out=True, shaped=_shapers.get(run))(run)


def direct_call(run: Function, *operands: Operand) -> Call | None:
    """Return the `Kernel.shaped` call of a kernel that `unary` or `binary` made."""
    return _shapers[run](*operands)


def _shaper(function: Function, kinds: str, to_float: bool) -> Shaper:
    def shaped(*operands: Operand) -> Call | None:
        dtype = floating(result_type(*operands)) if to_float else result_type(*operands)
        if dtype not in _direct(kinds, to_float) or not any(map(np.ndim, operands)):
            return None
        arrays = tuple(
            each if type(each) is ndarray and each.flags.writeable else cast(each, dtype)
            for each in operands
        )
        if all(x.dtype == dtype for x in arrays):
            return Call(function, arrays, True)
        return Call(
            lambda *xs, out=...: function(*[cast(x, dtype) for x in xs], out=out), arrays, True
        )

    return shaped


@cache
def _direct(kinds: str, to_float: bool) -> dict[Dtype, tuple[type, ...]]:
    kept = [kind for kind in kinds if not (to_float and kind in "bi")]
    return {dtype: numbers for kind in kept for dtype, numbers in _AGREEING[kind].items()}


def nary(
    function: Function, kinds: str = "bifc", *, to_float: bool = False, compares: bool = False
) -> Function:
    """Make a kernel of a function of arrays that all have one dtype, float32 or wider if floating.

    The promoted dtype must be of one of `kinds`. With `to_float`, integers are promoted to
    float32. A function that `compares` sees numbers rounded to that dtype; any other sees
    those after the first operand at the precision that it computes in.
    """

    def run(*operands: Operand, out: Any = ...) -> Array:
        dtype = floating(result_type(*operands)) if to_float else result_type(*operands)
        require_kind(dtype, kinds)
        work = opmath(dtype)
        if work != dtype:
            operands = tuple(
                each if at and not compares and not np.ndim(each) else cast(each, dtype)
                for at, each in enumerate(operands)
            )
        result = np.asarray(function(*[cast(each, work) for each in operands]))
        if result.dtype is dtype or result.dtype == BOOL:
            return result
        return cast(result, dtype if kind_of(result.dtype) == "c" else real_dtype(dtype))

    return run


def unary(function: Function, kinds: str = "bifc", *, to_float: bool = False) -> Function:
    """Like `nary`, for a ufunc of one array, or a function that takes `out=` as a ufunc does."""
    general, direct = nary(function, kinds, to_float=to_float), _direct(kinds, to_float)

    def run(x: Array, out: Any = ...) -> Any:
        return function(x, out=out) if x.dtype in direct else general(x)

    _shapers[run] = _shaper(function, kinds, to_float)
    return run


def binary(
    function: Function, kinds: str = "bifc", *, to_float: bool = False, compares: bool = False
) -> Function:
    """Like `nary`, for a ufunc of two operands, of which either may be a number."""
    general = nary(function, kinds, to_float=to_float, compares=compares)
    direct = _direct(kinds, to_float)
    half = FLOAT16 if function in _EXACT_IN_HALF else None

    def run(a: Operand, b: Operand, out: Any = ...) -> Any:
        if compares:
            out = ...
        try:
            if type(a) is not ndarray:
                if type(b) is ndarray and type(a) in direct.get(b.dtype, ()):
                    return function(a, b, out=out)
            elif (dtype := a.dtype) in direct:
                if b.dtype is dtype if type(b) is ndarray else type(b) in direct[dtype]:
                    return function(a, b, out=out)
                # Traced models keep their numbers in zero-dimensional tensors.
                if type(b) is ndarray and a.ndim > b.ndim == 0 and type(b.item()) in direct[dtype]:
                    return function(a, b.item(), out=out)
            elif type(b) is ndarray and dtype is half is b.dtype and a.size + b.size < FEW_HALVES:
                return function(a, b, out=out) if a.ndim and b.ndim else general(a, b)
        except (OverflowError, ValueError):
            pass  # a number must wrap around, or the result is larger than `out`
        return general(a, b)

    _shapers[run] = _shaper(function, kinds, to_float)
    return run


def blockwise(function: Function, most_at_once: int = PIECE) -> Function:
    """Run `function(x, out=)`, which makes many passes over its data, on cache-sized pieces."""

    def run(x: Array, out: Any = ...) -> Any:
        if x.size <= most_at_once or not x.flags.forc:
            return function(x, out=out)
        result = x if out is x else np.empty_like(x)
        return fill_in_pieces(lambda source, target: function(source, out=target), x, result)

    return run
