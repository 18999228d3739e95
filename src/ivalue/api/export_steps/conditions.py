"""The sizes, ranges and guards of a `.pt2` program, as checks in its ONNX graph.

Outside them the program's graph may be wrong, so the file must refuse such a call too.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from ivalue.backends.onnx.values import Unsupported, Var
from ivalue.backends.onnx.writer import Writer
from ivalue.exported.expressions import (
    Call,
    Expression,
    evaluate,
    size_text,
    solved,
    variables_of,
)
from ivalue.exported.guards import Guards
from ivalue.exported.signature import Signature
from ivalue.types.dtypes import DType

INT64, FLOAT64 = DType.int64, DType.float64


def _floored(g: Writer, x: Var, y: Var) -> Var:
    """An earlier part of the guard may be what keeps the divisor from being 0."""
    return x // g.where(y.eq(0), 1, y) if x.dtype is INT64 else g.op("Floor", x / y)


def _whole(kind: str) -> Callable[[Writer, Var], Var]:
    return lambda g, x: g.cast(g.op(kind, g.cast(x, FLOAT64)), INT64)


_MEANINGS: dict[str, Callable[..., Var]] = {
    "Add": lambda g, *terms: reduce(operator.add, terms),
    "Sub": lambda g, x, y: x - y,
    "Mul Mult": lambda g, *factors: reduce(operator.mul, factors),
    "Div FloatTrueDiv IntTrueDiv TrueDiv": lambda g, x, y: g.cast(x, FLOAT64) / g.cast(y, FLOAT64),
    "FloorDiv CleanDiv": _floored,
    "CeilDiv": lambda g, x, y: -_floored(g, -x, y),
    "Mod PythonMod": lambda g, x, y: x - _floored(g, x, y) * y,
    "Pow PowByNatural FloatPow math.pow": lambda g, *it: g.op(
        "Pow", *[g.cast(x, FLOAT64) for x in it]
    ),
    "sqrt math.sqrt OpaqueUnaryFn_sqrt torch._sym_sqrt": lambda g, x: g.op(
        "Sqrt", g.cast(x, FLOAT64)
    ),
    "USub": lambda g, x: -x,
    "UAdd Identity": lambda g, x: x,
    "Abs abs": lambda g, x: g.op("Abs", x),
    "Max max torch.sym_max": lambda g, *it: g.op("Max", *it),
    "Min min torch.sym_min": lambda g, *it: g.op("Min", *it),
    "floor FloorToInt math.floor": _whole("Floor"),
    "ceiling CeilToInt math.ceil": _whole("Ceil"),
    "round RoundToInt": _whole("Round"),
    "Integer int TruncToInt math.trunc torch.sym_int": lambda g, x: g.cast(x, INT64),
    "Float float ToFloat torch.sym_float": lambda g, x: g.cast(x, FLOAT64),
    "Eq Equality": lambda g, x, y: x.eq(y),
    "NotEq Ne Unequality": lambda g, x, y: ~x.eq(y),
    "Lt StrictLessThan": lambda g, x, y: x < y,
    "LtE Le LessThan": lambda g, x, y: x <= y,
    "Gt StrictGreaterThan": lambda g, x, y: x > y,
    "GtE Ge GreaterThan": lambda g, x, y: x >= y,
    "And": lambda g, *parts: reduce(operator.and_, [g.cast(it, DType.bool) for it in parts]),
    "Or": lambda g, *parts: reduce(operator.or_, [g.cast(it, DType.bool) for it in parts]),
    "Not Invert torch.sym_not": lambda g, x: ~g.cast(x, DType.bool),
    "Where ITE torch.sym_ite": lambda g, holds, x, y: g.where(g.cast(holds, DType.bool), x, y),
}
_FUNCTIONS = {name: meaning for names, meaning in _MEANINGS.items() for name in names.split()}


def _computed(g: Writer, expression: Expression, values: Mapping[Any, Any]) -> Any:
    is_known = not any(isinstance(values[it], Var) for it in variables_of(expression))
    if is_known or not isinstance(expression, Call):
        found = evaluate(expression, values)
        return found if isinstance(found, int | Var) else float(found)
    if expression.function not in _FUNCTIONS:
        raise Unsupported(f"a guard uses {expression.function}")
    operands = [g.var(_computed(g, it, values)) for it in expression.operands]
    dtype = FLOAT64 if any(it.dtype is FLOAT64 for it in operands) else INT64
    return _FUNCTIONS[expression.function](g, *[g.cast(it, dtype) for it in operands])


def _fact(g: Writer, source: Any, leaf: Any) -> Any:
    """The inputs of an ONNX model are contiguous."""
    if source.fact == "size":
        return g.size(leaf, source.axis)
    if source.fact == "stride":
        return math.prod(g.sizes(leaf)[source.axis + 1 :])
    return 0 if source.fact else leaf


def require_conditions(g: Writer, signature: Signature, leaves: Sequence[Any]) -> None:
    """`leaves` has a `Var` or a number for each input of the signature."""

    def require(condition: Expression, values: Mapping[Any, Any], message: str) -> None:
        holds = _computed(g, condition, values)
        g.require(g.cast(holds, DType.bool) if isinstance(holds, Var) else bool(holds), message)

    sizes: list[tuple[Expression, Any]] = []
    for declared, leaf in zip(signature.inputs, leaves, strict=True):
        if declared.dtype is not None:
            sizes += [(size, g.size(leaf, dim)) for dim, size in enumerate(declared.shape)]
        elif declared.name is not None:
            sizes.append((declared.value, leaf))
    values = solved(sizes)
    for size, found in sizes:
        if values.keys() >= set(variables_of(size)) and isinstance(size, Call):
            wanted = _computed(g, size, values)
            if isinstance(found, Var) or isinstance(wanted, Var):
                g.require(g.op("Equal", found, wanted), f"expected a size to be {size_text(size)}")
    for bounds in signature.input_ranges():
        if values.keys() >= set(variables_of(bounds.size)):
            if bounds.least not in (0, -math.inf):
                require(Call("Ge", (bounds.size, bounds.least)), values, f"expected {bounds}")
            if bounds.most < math.inf:
                require(Call("Le", (bounds.size, bounds.most)), values, f"expected {bounds}")
    facts = {it: _fact(g, it, leaves[at]) for it, at in Guards(signature).sources.items()}
    for text, guard in signature.guards.items():
        require(guard, facts, f"expected {text}")
