"""The `is_x()` and `to_x()` of each kind of IValue."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from ivalue.errors import KindError
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types import model
from ivalue.types.kinds import Kind
from ivalue.types.model import ClassType, ListType, Type
from ivalue.values.class_registry import find_by_class
from ivalue.values.objects import Box, Capsule, Object

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ivalue.tensors.basics import Tensor

_INT_LIST, _DOUBLE_LIST, _BOOL_LIST, _TENSOR_LIST = (
    ListType(item) for item in (model.INT, model.FLOAT, model.BOOL, model.TENSOR)
)
_SCALARS = frozenset({Kind.INT, Kind.DOUBLE, Kind.BOOL, Kind.COMPLEX})


class Accessors(Box):
    """Each `to_x()` returns the payload itself and never coerces: a wrong kind raises KindError."""

    __slots__ = ()

    @property
    def kind(self) -> Kind:
        return self._type.kind  # type: ignore[return-value]  # the type of a value has a kind

    def _wrong(self, wanted: str) -> KindError:
        return KindError(f"expected {wanted}, got {self.kind.name} of type {self._type}")

    def _as(self, kind: Kind) -> Any:
        if self._type.kind is not kind:
            raise self._wrong(kind.name)
        return self._payload

    def _as_list(self, wanted: Type) -> Any:
        if self._type is not wanted:
            raise self._wrong(str(wanted))
        return self._payload

    def is_none(self) -> bool:
        return self._type.kind is Kind.NONE

    def to_none(self) -> None:
        self._as(Kind.NONE)

    def is_tensor(self) -> bool:
        return self._type.kind is Kind.TENSOR

    def to_tensor(self) -> Tensor:
        return self._as(Kind.TENSOR)

    def is_storage(self) -> bool:
        return self._type.kind is Kind.STORAGE

    def to_storage(self) -> Any:
        return self._as(Kind.STORAGE)

    def is_double(self) -> bool:
        return self._type.kind is Kind.DOUBLE

    def to_double(self) -> float:
        return cast("float", self._as(Kind.DOUBLE))

    def is_complex(self) -> bool:
        return self._type.kind is Kind.COMPLEX

    def to_complex(self) -> complex:
        return cast("complex", self._as(Kind.COMPLEX))

    def is_int(self) -> bool:
        return self._type.kind is Kind.INT

    def to_int(self) -> int:
        return cast("int", self._as(Kind.INT))

    def is_bool(self) -> bool:
        return self._type.kind is Kind.BOOL

    def to_bool(self) -> bool:
        return cast("bool", self._as(Kind.BOOL))

    def is_string(self) -> bool:
        return self._type.kind is Kind.STRING

    def to_string(self) -> str:
        return cast("str", self._as(Kind.STRING))

    def is_blob(self) -> bool:
        return self._type.kind is Kind.BLOB

    def to_blob(self) -> bytes:
        return cast("bytes", self._as(Kind.BLOB))

    def is_tuple(self) -> bool:
        return self._type.kind is Kind.TUPLE

    def to_tuple(self) -> tuple[Any, ...]:
        return cast("tuple[Any, ...]", self._as(Kind.TUPLE))

    def is_list(self) -> bool:
        return self._type.kind is Kind.LIST

    def to_list(self) -> list[Any]:
        return cast("list[Any]", self._as(Kind.LIST))

    def is_dict(self) -> bool:
        return self._type.kind is Kind.DICT

    def to_dict(self) -> dict[Any, Any]:
        return cast("dict[Any, Any]", self._as(Kind.DICT))

    def is_device(self) -> bool:
        return self._type.kind is Kind.DEVICE

    def to_device(self) -> Any:
        return self._as(Kind.DEVICE)

    def is_stream(self) -> bool:
        return self._type.kind is Kind.STREAM

    def to_stream(self) -> Any:
        return self._as(Kind.STREAM)

    def is_generator(self) -> bool:
        return self._type.kind is Kind.GENERATOR

    def to_generator(self) -> Any:
        return self._as(Kind.GENERATOR)

    def is_future(self) -> bool:
        return self._type.kind is Kind.FUTURE

    def to_future(self) -> Future[Any]:
        return cast("Future[Any]", self._as(Kind.FUTURE))

    def is_enum(self) -> bool:
        return self._type.kind is Kind.ENUM

    def to_enum(self) -> Any:
        return self._as(Kind.ENUM)

    def is_capsule(self) -> bool:
        return self._type.kind is Kind.CAPSULE

    def to_capsule(self) -> Capsule:
        return cast("Capsule", self._as(Kind.CAPSULE))

    def is_opaque(self) -> bool:
        return self._type.kind is Kind.OPAQUE

    def to_opaque(self) -> Any:
        return self._as(Kind.OPAQUE)

    def is_int_list(self) -> bool:
        return self._type is _INT_LIST

    def to_int_list(self) -> list[int]:
        return cast("list[int]", self._as_list(_INT_LIST))

    def is_double_list(self) -> bool:
        return self._type is _DOUBLE_LIST

    def to_double_list(self) -> list[float]:
        return cast("list[float]", self._as_list(_DOUBLE_LIST))

    def is_bool_list(self) -> bool:
        return self._type is _BOOL_LIST

    def to_bool_list(self) -> list[bool]:
        return cast("list[bool]", self._as_list(_BOOL_LIST))

    def is_tensor_list(self) -> bool:
        return self._type is _TENSOR_LIST

    def to_tensor_list(self) -> list[Tensor]:
        return cast("list[Tensor]", self._as_list(_TENSOR_LIST))

    def is_object(self) -> bool:
        return self._type.kind is Kind.OBJECT

    def to_object(self) -> Object:
        """Return the Object. For an instance of a registered class, return one that describes it.

        A custom class gives the one attribute `capsule`, and a dataclass its fields.
        """
        instance = self._as(Kind.OBJECT)
        entry = find_by_class(instance.__class__)
        if entry is None:
            return cast("Object", instance)
        is_custom = entry.form == "custom_class"
        attributes = {"capsule": Capsule(instance)} if is_custom else entry.get_state(instance)
        return Object(cast("ClassType", self._type), attributes)

    def is_scalar(self) -> bool:
        return self._type.kind in _SCALARS

    def to_scalar(self) -> bool | int | float | complex:
        if not self.is_scalar():
            raise self._wrong("a number")
        return cast("complex", self._payload)

    def is_undefined_tensor(self) -> bool:
        return self._payload is UNDEFINED
