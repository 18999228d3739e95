"""The values of the constant expressions that torch prints.

They are the literals of the source, read before there is any graph. No operator is run.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Mapping
from typing import Any, Protocol

from ivalue.errors import ConversionError
from ivalue.script.syntax import Line
from ivalue.tensors.devices import Device
from ivalue.types.model import TupleType, Type
from ivalue.values.identity_dict import IdentityDict
from ivalue.values.leaves import INT64
from ivalue.values.objects import make_named_tuple
from ivalue.values.tree.walker import ATOMS

NOT_CONSTANT: Any = object()

_NAMED = {
    "None": None,
    "True": True,
    "False": False,
    "inf": math.inf,
    "nan": math.nan,
    "infj": complex(0, math.inf),
    "nanj": complex(0, math.nan),
}


class Scope(Protocol):
    """What the names in a constant may refer to."""

    constants: list[Any]

    def find_type(self, name: str) -> Type | None: ...
    def enum_members(self, name: str) -> Mapping[str, Any]: ...


def named_constant(name: str, scope: Scope) -> Any:
    """Return the value of `None`, `inf`, `CONSTANTS.c0` or an enum's member; else NOT_CONSTANT."""
    owner, _, last = name.rpartition(".")
    if not owner:
        return _NAMED.get(name, NOT_CONSTANT)
    if owner == "CONSTANTS":
        is_numbered = last.startswith("c") and last[1:].isdecimal() and len(last) < 12
        is_known = is_numbered and int(last[1:]) < len(scope.constants)
        return scope.constants[int(last[1:])] if is_known else NOT_CONSTANT
    return scope.enum_members(owner).get(last, NOT_CONSTANT)


def scalar(line: Line, node: ast.expr) -> Any:
    """Return the string or number that `node` spells, which may be signed or complex."""
    value = _scalar(line, node)
    if type(value) is int and value not in INT64:
        raise line.error("this integer does not fit 64 bits", node)
    return value


def _scalar(line: Line, node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=str()):
            return line.string_of(node)
        case ast.Constant(value=int() | float() | complex() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_number(line, operand)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as sign, right=right):
            real, imaginary = _number(line, left), _number(line, right)
            if type(real) is float and type(imaginary) is complex:
                return complex(real, (-1 if isinstance(sign, ast.Sub) else 1) * imaginary.imag)
    raise line.error("expected a constant", node)


def _number(line: Line, node: ast.expr) -> Any:
    value = _NAMED.get(line.source_of(node)) if isinstance(node, ast.Name) else _scalar(line, node)
    if type(value) not in (int, float, complex):
        raise line.error("expected a number", node)
    return value


def literal(line: Line, scope: Scope) -> Any:
    """Return the value of a default, a class's constant or an enum's member."""
    try:
        return _evaluate(line, line.expression(), scope)
    except RecursionError:
        raise line.error("this constant nests too deeply") from None
    except ConversionError as error:
        raise line.error(str(error)) from None


def _evaluate(line: Line, node: ast.expr, scope: Scope) -> Any:
    def each(nodes: list[Any]) -> list[Any]:
        return [_evaluate(line, item, scope) for item in nodes]

    match node:
        case ast.Name():
            value = named_constant(line.source_of(node), scope)
            if value is not NOT_CONSTANT:
                return value
        case ast.List(elts=items):
            return each(items)
        case ast.Tuple(elts=items):
            return tuple(each(items))
        case ast.Dict(keys=keys, values=values) if None not in keys:
            given = each(keys)
            if not any(isinstance(key, list | tuple | dict | IdentityDict) for key in given):
                is_plain = all(type(key) in ATOMS or type(key) is Device for key in given)
                return (dict if is_plain else IdentityDict)(zip(given, each(values), strict=True))
        case ast.Call(func=ast.Name() as callee, args=arguments, keywords=[]):
            name = line.source_of(callee)
            if name == "annotate" and len(arguments) == 2:
                return each(arguments[1:])[0]
            if name == "torch.device" and len(arguments) == 1:
                return Device(*each(arguments))
            named = scope.find_type(name)
            if isinstance(named, TupleType):
                return make_named_tuple(name, named.fields or (), each(arguments))
    return scalar(line, node)
