"""Types, dtypes, symbols and schemas. This package knows nothing of values."""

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
from ivalue.types.schema import AliasInfo, Argument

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
