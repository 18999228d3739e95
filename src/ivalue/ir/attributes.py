"""The attributes of nodes: their kinds, and which Python values each kind holds."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from typing import Any

from ivalue.errors import GraphError, describe
from ivalue.tensors.basics import is_tensor
from ivalue.types.model import Type
from ivalue.values.objects import Box


class AttributeKind(StrEnum):
    """What an attribute holds. Each member equals torch's short name for it."""

    FLOAT = "f"
    FLOATS = "fs"
    COMPLEX = "c"
    COMPLEXES = "cs"
    INT = "i"
    INTS = "is"
    STRING = "s"
    STRINGS = "ss"
    TENSOR = "t"
    TENSORS = "ts"
    GRAPH = "g"
    GRAPHS = "gs"
    TYPE = "ty"
    TYPES = "tys"
    IVALUE = "ival"


class GraphBase:
    """What attributes need to know of `Graph`, which is built on them."""

    __slots__ = ()


_HOLDS: dict[AttributeKind, Callable[[Any], bool]] = {
    AttributeKind.INT: lambda value: isinstance(value, int) and -(2**63) <= value < 2**63,
    AttributeKind.STRING: lambda value: isinstance(value, str),
    AttributeKind.FLOAT: lambda value: isinstance(value, float),
    AttributeKind.COMPLEX: lambda value: isinstance(value, complex),
    AttributeKind.IVALUE: lambda value: isinstance(value, Box),
    AttributeKind.TYPE: lambda value: isinstance(value, Type),
    AttributeKind.GRAPH: lambda value: isinstance(value, GraphBase),
    AttributeKind.TENSOR: is_tensor,
}
_LIST_OF: dict[AttributeKind, AttributeKind] = {
    kind: AttributeKind(kind + "s") for kind in _HOLDS if kind != AttributeKind.IVALUE
}


def attribute_kind(name: str, value: Any, wanted: AttributeKind | None = None) -> AttributeKind:
    """Return the kind that holds `value`: `wanted` if given. An empty list holds ints."""
    is_list = isinstance(value, list | tuple)
    for single, holds in _HOLDS.items():
        kind = _LIST_OF.get(single) if is_list else single
        if (
            kind
            and wanted in (None, kind)
            and (all(map(holds, value)) if is_list else holds(value))
        ):
            return kind
    expected = "a number, string, tensor, graph, type, a list of one of them, or an IValue"
    if wanted is not None:
        expected = f"a value of kind {str(wanted)!r}"
    raise GraphError(f"expected {expected} for the attribute {name!r}, got {describe(value)}")
