"""The attributes of nodes: their kinds, and which Python values each kind holds."""

from __future__ import annotations

from collections.abc import Callable
from enum import StrEnum
from typing import Any, Self

from ivalue.errors import GraphError, describe
from ivalue.stored import stable_name
from ivalue.tensors.basics import is_tensor
from ivalue.types.model import Type
from ivalue.types.symbols import Symbol
from ivalue.values.objects import Box


@stable_name("ivalue.ir")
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
    """What the parts of a graph need to know of `Graph`, which is built on them."""

    __slots__ = ()

    def clone(self) -> GraphBase:
        raise NotImplementedError


_HOLDS: dict[AttributeKind, Callable[[Any], bool]] = {
    AttributeKind.IVALUE: lambda value: isinstance(value, Box),
    AttributeKind.INT: lambda value: isinstance(value, int) and -(2**63) <= value < 2**63,
    AttributeKind.STRING: lambda value: isinstance(value, str),
    AttributeKind.FLOAT: lambda value: isinstance(value, float),
    AttributeKind.COMPLEX: lambda value: isinstance(value, complex),
    AttributeKind.TYPE: lambda value: isinstance(value, Type),
    AttributeKind.GRAPH: lambda value: isinstance(value, GraphBase),
    AttributeKind.TENSOR: is_tensor,
}
_USUAL_KINDS = {str: AttributeKind.STRING, int: AttributeKind.INT, float: AttributeKind.FLOAT}
_LIST_OF: dict[AttributeKind, AttributeKind] = {
    kind: AttributeKind(kind + "s") for kind in _HOLDS if kind != AttributeKind.IVALUE
}


def _kind_for(name: str, value: Any, wanted: AttributeKind | None) -> AttributeKind:
    """Return the kind that holds `value`: `wanted` if given. An empty list holds ints."""
    if isinstance(value, (list, tuple)):
        for single, kind in _LIST_OF.items():
            if wanted in (None, kind) and all(map(_HOLDS[single], value)):
                return kind
    else:
        for kind, holds in _HOLDS.items():
            if holds(value) and wanted in (None, kind):
                return kind
    expected = "a number, string, tensor, graph, type, a list of one of them, or an IValue"
    if wanted is not None:
        expected = f"a value of kind {str(wanted)!r}"
    raise GraphError(f"expected {expected} for the attribute {name!r}, got {describe(value)}")


class Attributed:
    """The attributes of a node."""

    __slots__ = ("_attributes", "kind")
    _attributes: dict[str, tuple[AttributeKind, Any]]
    kind: Symbol

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of the attributes, by name."""
        return {name: value for name, (_, value) in self._attributes.items()}

    def has_attribute(self, name: str) -> bool:
        return name in self._attributes

    def kind_of(self, name: str) -> AttributeKind:
        if name not in self._attributes:
            raise GraphError(f"{self.kind} has no attribute {name!r}")
        return self._attributes[name][0]

    def attribute(self, name: str, kind: AttributeKind | str | None = None) -> Any:
        """Return an attribute, which must be of `kind` if that is given."""
        if (kind is not None or name not in self._attributes) and kind != self.kind_of(name):
            found = self.kind_of(name)
            raise GraphError(f"expected kind '{kind}' for {name!r} of {self.kind}, got '{found}'")
        return self._attributes[name][1]

    def set_attribute(self, name: str, value: Any, kind: AttributeKind | None = None) -> Self:
        """Set an attribute. Its kind follows from `value` unless given."""
        if kind is None and (usual := _USUAL_KINDS.get(type(value))) and _HOLDS[usual](value):
            self._attributes[name] = usual, value
            return self
        held = list(value) if isinstance(value, (list, tuple)) else value
        self._attributes[name] = _kind_for(name, value, kind), held
        return self

    def remove_attribute(self, name: str) -> None:
        self.kind_of(name)
        del self._attributes[name]

    def copy_attributes(self, other: Attributed) -> None:
        """Take every attribute of another node. Lists and graphs are copied."""
        for name, (kind, held) in other._attributes.items():
            self._attributes[name] = kind, _copied(held)


def _copied(held: Any) -> Any:
    if type(held) is list:
        return list(map(_copied, held))
    return held.clone() if isinstance(held, GraphBase) else held
