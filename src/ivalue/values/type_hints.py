"""Turn Python annotations into types."""

from __future__ import annotations

import collections.abc
import enum
import numbers
import types
import typing
from functools import lru_cache
from typing import Any

import numpy as np

from ivalue.errors import ConversionError
from ivalue.tensors.basics import Tensor
from ivalue.tensors.devices import Device, Size, Stream
from ivalue.tensors.storage import Storage
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.types import model
from ivalue.types.dtypes import DType, Layout, MemoryFormat, QScheme
from ivalue.types.model import (
    ANY,
    ClassType,
    DictType,
    FutureType,
    InterfaceType,
    ListType,
    MethodSignature,
    TupleType,
    Type,
    TypeVariable,
)
from ivalue.types.parsing import parse_type
from ivalue.types.relations import union
from ivalue.values.class_registry import (
    find_by_class,
    find_by_type_name,
    registered_count,
    type_name,
)
from ivalue.values.leaves import ATOM_TYPES, enum_type
from ivalue.values.objects import Box, Capsule, Object

_PLAIN: dict[Any, Type] = {
    **ATOM_TYPES,
    None: model.NONE,
    Any: ANY,
    object: ANY,
    Tensor: model.TENSOR,
    np.ndarray: model.TENSOR,
    numbers.Number: model.SCALAR,
    list: model.ANY_LIST,
    tuple: model.ANY_TUPLE,
    dict: DictType(ANY, ANY),
    enum.Enum: model.ANY_ENUM,
    Object: model.ANY_CLASS,
    Capsule: model.CAPSULE,
    Device: model.DEVICE,
    Stream: model.STREAM,
    Storage: model.STORAGE,
    Size: ListType(model.INT),
    np.dtype: model.SCALAR_TYPE,
    DType: model.SCALAR_TYPE,
    Layout: model.LAYOUT,
    MemoryFormat: model.MEMORY_FORMAT,
    QScheme: model.QSCHEME,
}
# By top package and class name, so that nothing has to be imported to know them.
_BY_NAME: dict[tuple[str, str], Type] = {
    ("torch", "Tensor"): model.TENSOR,
    ("torch", "Parameter"): model.TENSOR,
    ("torch", "device"): model.DEVICE,
    ("torch", "Stream"): model.STREAM,
    ("torch", "Generator"): model.GENERATOR,
    ("torch", "UntypedStorage"): model.STORAGE,
    ("torch", "TypedStorage"): model.STORAGE,
    ("torch", "Size"): ListType(model.INT),
    ("torch", "dtype"): model.SCALAR_TYPE,
    ("torch", "layout"): model.LAYOUT,
    ("torch", "memory_format"): model.MEMORY_FORMAT,
    ("torch", "qscheme"): model.QSCHEME,
    ("torch", "SymInt"): model.SYM_INT,
    ("torch", "Future"): FutureType(ANY),
    ("numpy", "Generator"): model.GENERATOR,
    ("concurrent", "Future"): FutureType(ANY),
}
_LISTS = (list, collections.abc.Sequence, collections.abc.MutableSequence)
_DICTS = (dict, collections.OrderedDict, collections.abc.Mapping, collections.abc.MutableMapping)


def to_type(annotation: Any) -> Type:
    """Return the type for a Type, its text in either syntax, or a Python annotation."""
    if isinstance(annotation, Type):
        return annotation
    if isinstance(annotation, str):
        return parse_type(annotation, _registered_type if "." in annotation else None)
    try:
        hash(annotation)
    except TypeError:
        return _convert_whole.__wrapped__(annotation, 0)
    return _convert_whole(annotation, registered_count())


@lru_cache(maxsize=1024)
def _convert_whole(annotation: Any, registered: int) -> Type:
    """`registered` only keys the cache: registering a class may change its type."""
    try:
        return _convert(annotation)
    except RecursionError:
        raise ConversionError(f"the annotation {annotation!r} contains itself") from None


def _registered_type(name: str) -> Type | None:
    entry = find_by_type_name(name)
    return None if entry is None else _class_type(entry.cls)


def _convert(annotation: Any) -> Type:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, Type | str):
        return to_type(annotation)
    if isinstance(annotation, typing.ForwardRef):
        return to_type(annotation.__forward_arg__)
    if isinstance(annotation, typing.TypeVar):
        return TypeVariable(annotation.__name__[0].lower() + annotation.__name__[1:])
    if origin in (typing.Annotated, typing.Final):
        exact = [extra for extra in arguments[1:] if isinstance(extra, Type)]
        return exact[0] if exact else _convert(arguments[0])
    if origin is typing.Literal:
        return union(*(_convert(type(choice)) for choice in arguments))
    if origin in (np.ndarray, np.dtype):
        return _PLAIN[origin]
    if hasattr(annotation, "__supertype__"):  # NewType
        return _convert(annotation.__supertype__)
    if type(origin or annotation).__name__ == "TypeAliasType":
        return _convert((origin or annotation).__value__)
    if origin is None or not hasattr(annotation, "__args__"):  # a class, or a bare typing.List
        return _class_type(origin or annotation)
    if origin is tuple and arguments[-1:] == (...,):
        return ListType(_convert(arguments[0]))
    parts = [_convert(argument) for argument in arguments]
    if origin in (typing.Union, types.UnionType):
        return union(*parts)
    if origin is tuple:
        return TupleType(parts)
    if origin in _LISTS and len(parts) == 1:
        return ListType(parts[0])
    if origin in _DICTS and len(parts) == 2:
        return DictType(*parts)
    if origin.__name__ == "Future" and len(parts) == 1:
        return FutureType(parts[0])
    raise ConversionError(f"the annotation {annotation!r} has no type")


def _class_type(cls: Any) -> Type:
    if isinstance(cls, collections.abc.Hashable) and cls in _PLAIN:
        return _PLAIN[cls]
    if not isinstance(cls, type):
        raise ConversionError(f"expected a type, its text or an annotation, got {cls!r}")
    if (known := _BY_NAME.get((cls.__module__.partition(".")[0], cls.__name__))) is not None:
        return known
    if issubclass(cls, Box | TensorRecord):
        return ANY if issubclass(cls, Box) else model.TENSOR
    if issubclass(cls, enum.Enum):
        return enum_type(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        hints = typing.get_type_hints(cls, include_extras=True)
        items = [_convert(hints.get(field, Any)) for field in cls._fields]
        return TupleType(items, type_name(cls), cls._fields)
    if getattr(cls, "_is_protocol", False):
        public = [(name, member) for name, member in vars(cls).items() if name[0] != "_"]
        return InterfaceType(type_name(cls), [_signature(*pair) for pair in public])
    if find_by_class(cls) is None:
        raise ConversionError(
            f"the class {cls.__qualname__} has no type: "
            "register it with ivalue.register or ivalue.custom_class"
        )
    return ClassType(type_name(cls))


def _signature(name: str, method: Any) -> MethodSignature:
    hints = typing.get_type_hints(method, include_extras=True)
    result = _convert(hints.pop("return", None))
    return MethodSignature(name, tuple(map(_convert, hints.values())), result)
