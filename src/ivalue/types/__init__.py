"""Types, dtypes, symbols and schemas. This package knows nothing of values."""

from typing import TYPE_CHECKING

from ivalue.types.model import (
    AwaitType,
    ClassType,
    DictType,
    EnumType,
    FutureType,
    InterfaceType,
    ListType,
    MethodSignature,
    OptionalType,
    PrimitiveType,
    RRefType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    UnionType,
)
from ivalue.types.relations import is_subtype, optional, unify, union

if TYPE_CHECKING:
    from ivalue.types.schema import AliasInfo, Argument
else:

    def __getattr__(name: str) -> object:
        """Import schemas on use: reading a file needs dtypes, and no schema."""
        if name not in ("AliasInfo", "Argument"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ivalue.types import schema

        return getattr(schema, name)


__all__ = [
    "AliasInfo",
    "Argument",
    "AwaitType",
    "ClassType",
    "DictType",
    "EnumType",
    "FutureType",
    "InterfaceType",
    "ListType",
    "MethodSignature",
    "OptionalType",
    "PrimitiveType",
    "RRefType",
    "TensorType",
    "TupleType",
    "Type",
    "TypeVariable",
    "UnionType",
    "is_subtype",
    "optional",
    "unify",
    "union",
]
