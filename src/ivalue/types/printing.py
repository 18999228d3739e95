"""Write types as text, in the spelling of annotations or of schemas."""

from __future__ import annotations

from collections.abc import Iterable

from ivalue.types.lexer import quote
from ivalue.types.model import (
    SCALAR,
    ClassType,
    DictType,
    EnumType,
    InterfaceType,
    ListType,
    OptionalType,
    PrimitiveType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    UnionType,
    WrapperType,
)


def annotation_text(printed: Type, *, exact: bool = False) -> str:
    """Spell a type as annotations do. `exact` adds what the name of a user's type leaves out."""
    if exact and (definition := _definition_text(printed)) is not None:
        return definition
    parts = ", ".join(annotation_text(part, exact=exact) for part in printed.parts)
    match printed:
        case TensorType():
            return _tensor_text(printed) if exact else "Tensor"
        case ListType(size=size):
            return f"List[{parts}]" if size is None else f"{parts}[{size}]"
        case DictType():
            return f"Dict[{parts}]"
        case TupleType(name=None):
            return f"Tuple[{parts or '()'}]"
        case UnionType():
            return f"Union[{parts}]"
        case WrapperType():
            return f"{printed.spelling}[{parts}]"
    return _name_of(printed)


def schema_text(printed: Type) -> str:
    """Spell a type as schemas and graphs do."""
    parts = ", ".join(map(schema_text, printed.parts))
    match printed:
        case TensorType():
            return _tensor_text(printed)
        case ListType(size=size):
            return f"{parts}[{'' if size is None else size}]"
        case DictType():
            return f"Dict({parts})"
        case TupleType(name=None):
            return f"({parts})"
        case UnionType():
            return f"Union({parts})"
        case OptionalType():
            return f"{parts}?"
        case WrapperType():
            return f"{printed.spelling}({parts})"
        case EnumType(name):
            return f"Enum<{name}>"
    return "Scalar" if printed is SCALAR else _name_of(printed)


def _name_of(printed: Type) -> str:
    named = PrimitiveType, TupleType, EnumType, ClassType, InterfaceType, TypeVariable
    assert isinstance(printed, named)
    return str(printed.name)


def _definition_text(printed: Type) -> str | None:
    match printed:
        case TupleType(items, str(name), tuple(fields)):
            pairs = zip(fields, items, strict=True)
            return _defined("NamedTuple", name, (f"{_name(f)}: {t.exact_str}" for f, t in pairs))
        case EnumType(name, value_type):
            return _defined("Enum", name, [value_type.exact_str])
        case InterfaceType(name, methods):
            signatures = (
                f"{_name(method)}({', '.join(t.exact_str for t in takes)}) -> {gives.exact_str}"
                for method, takes, gives in methods
            )
            return _defined("Interface", name, signatures)
        case ClassType(name) if not name.startswith("__torch__.") or _name(name) != name:
            return _defined("Class", name, ())
    return None


def _defined(sort: str, name: str, members: Iterable[str]) -> str:
    listed = ", ".join(members)
    return f"{sort}<{_name(name)}{': ' if listed else ''}{listed}>"


def _name(name: str) -> str:
    plain = name.isascii() and all(part.isidentifier() for part in name.split("."))
    return name if plain else quote(name)


def _tensor_text(tensor: TensorType) -> str:
    name = "" if tensor.dtype is None else tensor.dtype.scalar_name
    if tensor.shape is None:
        return name + "Tensor"
    details = ["*" if size is None else str(size) for size in tensor.shape]
    if tensor.strides:
        details.append(f"strides={list(tensor.strides)}")
    if tensor.requires_grad is not None:
        details.append(f"requires_grad={tensor.requires_grad:d}")
    if tensor.device is not None:
        details.append(f"device={tensor.device}")
    return f"{name or 'Tensor'}({', '.join(details)})"
