"""Sizes and guards. Torch evaluates their text as Python; here it is parsed and stays data.

A size is the `repr` of a sympy expression, such as `Mul(Integer(2), Symbol('s0'))`. A guard is
Python over the arguments of a call, such as `L['x'].size()[0] % 4 == 0`.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.errors import FormatError, brief

_LONGEST = 100_000
_NO_PLAIN_TEXT = re.compile(r'[^ -~\w]|["\\#]')
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}(e[-+]?\d{1,4})?|inf|nan)")


class Symbol(NamedTuple):
    name: str


class Source(NamedTuple):
    """Something that a guard reads from the call: an argument, or one fact about a tensor."""

    path: tuple[str | int, ...]
    fact: str = ""
    """"size", "stride" or "storage_offset"."""
    axis: int = 0


class Call(NamedTuple):
    function: str
    operands: tuple[Expression, ...]


Expression = int | float | Symbol | Source | Call


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, float) or isinstance(exponent, float | Fraction):
        return math.pow(base, exponent)
    bits = (max(abs(base.numerator), base.denominator).bit_length() - 1) * abs(exponent)
    limits.current().check("integer_bits", bits, "a power in a size or guard")
    return base**exponent if exponent >= 0 else Fraction(base) ** exponent


def _is_dense(*layout: int) -> int:
    """Whether sizes and strides, given in one row, cover memory with no gap and no overlap."""
    rank, expected = len(layout) // 2, 1
    for stride, size in sorted(zip(layout[rank:], layout[:rank], strict=True)):
        if size != 1 and stride != expected:
            return 0
        expected *= size
    return 1


def _piecewise(*pairs: tuple[Any, Any]) -> Any:
    return next((value for value, holds in pairs if holds), math.nan)


_MEANINGS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Sub": operator.sub,
    "Mul Mult": lambda *factors: reduce(lambda a, b: _bounded(a * b), factors, 1),
    "Div FloatTrueDiv IntTrueDiv TrueDiv": operator.truediv,
    "Rational": Fraction,
    "FloorDiv CleanDiv": operator.floordiv,
    "CeilDiv": lambda a, b: -(-a // b),
    "Mod PythonMod": operator.mod,
    "ModularIndexing": lambda base, divisor, modulus: base // divisor % modulus,
    "Pow PowByNatural FloatPow math.pow": _power,
    "LShift": lambda a, b: a * _power(2, b),
    "RShift": operator.rshift,
    "BitAnd BitwiseFn_bitwise_and": operator.and_,
    "BitOr BitwiseFn_bitwise_or": operator.or_,
    "BitXor BitwiseFn_bitwise_xor": operator.xor,
    "USub": operator.neg,
    "UAdd Identity": lambda value: value,
    "Abs abs": abs,
    "Max max torch.sym_max": max,
    "Min min torch.sym_min": min,
    "floor FloorToInt math.floor": math.floor,
    "ceiling CeilToInt math.ceil": math.ceil,
    "Integer int TruncToInt math.trunc torch.sym_int cast_symbool_to_symint_guardless": int,
    "TruncToFloat": lambda value: float(int(value)),
    "Float float ToFloat torch.sym_float": float,
    "round RoundToInt RoundDecimal": lambda value, *digits: (
        round(float(value), *digits) if digits else round(value)
    ),
    "Eq Equality": operator.eq,
    "NotEq Ne Unequality": operator.ne,
    "Lt StrictLessThan": operator.lt,
    "LtE Le LessThan": operator.le,
    "Gt StrictGreaterThan": operator.gt,
    "GtE Ge GreaterThan": operator.ge,
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Not Invert torch.sym_not": operator.not_,
    "Where ITE torch.sym_ite": lambda holds, then, otherwise: then if holds else otherwise,
    "Piecewise": _piecewise,
    "ExprCondPair": lambda *pair: pair,
    "IsNonOverlappingAndDenseIndicator": _is_dense,
    "math.isnan": math.isnan,
}
_MATH = "sqrt exp log log2 sin cos tan sinh cosh tanh asin acos atan"
_MEANINGS |= {
    f"{name} math.{name} OpaqueUnaryFn_{name} torch._sym_{name}": getattr(math, name)
    for name in _MATH.split()
}
_FUNCTIONS = {name: meaning for names, meaning in _MEANINGS.items() for name in names.split()}
_CONSTANTS: dict[str, Any] = {"true": True, "false": False}
_CONSTANTS |= dict.fromkeys(("nan", "math.nan", "zoo"), math.nan)
_CONSTANTS |= dict.fromkeys(("oo", "int_oo", "inf", "math.inf"), math.inf)
_FACTS = ("size", "stride", "storage_offset")


class UnsafeTextError(FormatError):
    """Text that should be a size or a guard is some other Python, which torch would run."""


@lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    """Return the expression that a size or a guard spells."""
    try:
        # Torch pastes a guard between quotes, which these characters could end.
        if len(text) > _LONGEST or _NO_PLAIN_TEXT.search(text):
            raise ValueError
        return _expression(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise UnsafeTextError(f"expected arithmetic on sizes, got {brief(text)}") from None


def _dotted(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(module), name):
            return f"{module}.{name}"
    return ""


def _call(function: str | ast.AST, *operands: ast.expr) -> Call:
    name = function if isinstance(function, str) else type(function).__name__
    if name not in _FUNCTIONS:
        raise ValueError
    return Call(name, tuple(map(_expression, operands)))


def _expression(node: ast.expr) -> Expression:
    """Raise ValueError for all that is not listed here."""
    if (name := _dotted(node)) in _CONSTANTS:
        constant: float = _CONSTANTS[name]
        return constant
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name() if re.fullmatch(r"[a-z]{1,3}\d+", name):
            return Symbol(name)
        case ast.BinOp(left, function, right):
            return _call(function, left, right)
        case ast.UnaryOp(sign, operand):
            return _call(sign, operand)
        case ast.BoolOp(joining, operands):
            return _call(joining, *operands)
        case ast.IfExp(test, then, otherwise):
            return _call("Where", test, then, otherwise)
        case ast.Tuple([value, holds]):
            return _call("ExprCondPair", value, holds)
        case ast.Compare(left, relations, others) if len(others) == 1:
            return _call(relations[0], left, others[0])
        case ast.Call(callee, arguments, keywords) if _dotted(callee):
            if not all(it.arg and _is_number(it.value) for it in keywords):
                raise ValueError
            return _named_call(_dotted(callee), arguments)
        case ast.Call(ast.Attribute(owner, "storage_offset"), [], []):
            return Source(_path(owner), "storage_offset")
        case ast.Subscript(ast.Call(ast.Attribute(owner, fact), [], []), ast.Constant(int(axis))):
            if fact in _FACTS:
                return Source(_path(owner), fact, axis)
    return Source(_path(node))


def _is_number(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | None)


def _named_call(name: str, arguments: list[ast.expr]) -> Expression:
    match name, arguments:
        case "Symbol", [ast.Constant(str(symbol))] if re.fullmatch(r"[A-Za-z]\w*", symbol):
            return Symbol(symbol)
        case "Float" | "float", [ast.Constant(str(digits))] if _NUMBER.fullmatch(digits):
            return float(digits)
    return _call(name, *arguments)


def _is_plain(key: str) -> bool:
    """Torch replaces each `L[...]` in a guard's text, and changes the quotes around a quote."""
    return "'" not in key and "L[" not in key


def _path(node: ast.expr) -> tuple[str | int, ...]:
    match node:
        case ast.Subscript(ast.Name("L"), ast.Constant(str(name))) if _is_plain(name):
            return (name,)
        case ast.Subscript(owner, ast.Constant(str() | int() as key)) if _is_plain(str(key)):
            return (*_path(owner), key)
        case ast.Attribute(owner, name) if not name.startswith("__"):
            return (*_path(owner), name)
    raise ValueError


def variables_of(expression: Expression) -> Iterator[Symbol | Source]:
    if isinstance(expression, Symbol | Source):
        yield expression
    elif isinstance(expression, Call):
        for operand in expression.operands:
            yield from variables_of(operand)


def _bounded(number: Any) -> Any:
    if isinstance(number, int | Fraction):
        bits = max(abs(number.numerator), number.denominator).bit_length()
        limits.current().check("integer_bits", bits, "a number in a size or guard")
    elif not isinstance(number, float):
        raise TypeError("expected a number")
    return number


def evaluate(expression: Expression, values: Mapping[Any, Any]) -> Any:
    """Return the number or truth of an expression, given those of all its variables."""
    if isinstance(expression, Symbol | Source):
        return values[expression]
    if not isinstance(expression, Call):
        return expression
    operands = (evaluate(operand, values) for operand in expression.operands)
    if expression.function in ("And", "Or"):  # a later part may divide by what an earlier one tests
        return all(operands) if expression.function == "And" else any(operands)
    result = _FUNCTIONS[expression.function](*operands)
    return result if expression.function == "ExprCondPair" else _bounded(result)


def solved(pairs: Sequence[tuple[Expression, Any]]) -> dict[Any, Any]:
    """Return the values of symbols, from sizes and what a call gives for them.

    Only a size that is linear in a symbol tells its value. That is rounded down, so the caller must
    still compare each size with what was given.
    """
    values: dict[Any, Any] = {}
    for size, found in sorted(pairs, key=lambda it: not isinstance(it[0], Symbol)):
        unknown = list(set(variables_of(size)) - values.keys())
        if unknown == [size]:
            values[size] = found
        elif len(unknown) == 1:
            with suppress(ArithmeticError, TypeError):  # such as for a value that only a run knows
                two, three, far = (evaluate(size, values | {unknown[0]: it}) for it in (2, 3, 1009))
                if (slope := three - two) and far == two + 1007 * slope:
                    values[unknown[0]] = (found - (two - 2 * slope)) // slope
    return values


_SIGNS = {"Add": " + ", "Sub": " - ", "Mul": "*", "Mult": "*", "FloorDiv": "//"}


def size_text(expression: Expression) -> str:
    """Return a size as a person would write it."""
    if isinstance(expression, Symbol):
        return expression.name
    if not isinstance(expression, Call):
        return str(expression)
    name, parts = expression.function, list(map(size_text, expression.operands))
    if name in ("Integer", "USub") and len(parts) == 1:
        return "-" * (name == "USub") + parts[0]
    if name not in _SIGNS:
        return f"{name}({', '.join(parts)})"
    parts = [f"({it})" if name != "Add" and re.search("[ /]", it) else it for it in parts]
    return _SIGNS[name].join(parts).replace("+ -", "- ")
