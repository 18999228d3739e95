"""IValue: one tagged value that can hold any input of an operator."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Self, cast

from ivalue.errors import ConversionError, KindError, describe
from ivalue.tensors.records import UNDEFINED
from ivalue.types import model
from ivalue.types.kinds import Kind
from ivalue.types.model import ClassType, ListType, Type
from ivalue.types.relations import erase, has_variables, is_subtype
from ivalue.values import comparing
from ivalue.values.annotations import to_type
from ivalue.values.conversion import convert, type_of_converted
from ivalue.values.inference import infer
from ivalue.values.leaves import own_type
from ivalue.values.objects import Box, Capsule, Object
from ivalue.values.printing import value_text
from ivalue.values.registry import find_by_class

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ivalue.tensors.basics import Tensor

_INT_LIST, _DOUBLE_LIST, _BOOL_LIST, _TENSOR_LIST = (
    ListType(item) for item in (model.INT, model.FLOAT, model.BOOL, model.TENSOR)
)
_SCALARS = frozenset({Kind.INT, Kind.DOUBLE, Kind.BOOL, Kind.COMPLEX})
_LONGEST_REPR = 100_000


class IValue(Box):
    """An immutable pair of a type and a payload. The payload is held as it is, not copied.

    `IValue(x)` infers the type. `IValue(x, type)` converts to a Type, its text or an annotation;
    where that admits several types, as `Optional[int]` does, the value has the one that fits.
    Accessors return the payload itself and never coerce: a wrong kind raises KindError.
    """

    __slots__ = ()
    __match_args__ = ("type", "payload")

    def __new__(
        cls, value: Any = None, type: Any = None, *, numbers_as_tensors: bool = False
    ) -> Self:
        found = own_type(value)
        if found is not None and (type is None or type is found):
            box = object.__new__(cls)  # calling `wrap` would cost as much as all the rest
            box._type, box._payload = found, value
            return box
        if type is None:
            return cls.wrap(*infer(value))
        declared = to_type(type)
        payload = convert(value, declared, numbers_as_tensors=numbers_as_tensors)
        is_kept = declared.kind is None and isinstance(value, Box) and payload is value._payload
        if is_kept and (has_variables(declared) or is_subtype(value._type, declared)):
            return cls.wrap(value._type, payload)
        return cls.wrap(type_of_converted(payload, declared), payload)

    @classmethod
    def try_from(cls, value: Any, type: Any = None) -> Self | None:
        """Return the IValue of `value`, or None where it has none."""
        declared = None if type is None else to_type(type)
        try:
            return cls(value, declared)
        except ConversionError:
            return None

    @classmethod
    def opaque(cls, value: Any) -> Self:
        """Hold any Python object without looking at it."""
        return cls.wrap(model.OPAQUE, value)

    @classmethod
    def undefined_tensor(cls) -> Self:
        return cls.wrap(model.TENSOR, UNDEFINED)

    @property
    def type(self) -> Type:
        return self._type

    @property
    def kind(self) -> Kind:
        return cast("Kind", self._type.kind)

    @property
    def payload(self) -> Any:
        return self._payload

    def to_python(self) -> Any:
        """Return the payload itself."""
        return self._payload

    def to(self, type: Any) -> Any:
        """Return the payload itself, if it is a `type` as it stands."""
        wanted = erase(to_type(type))
        if is_subtype(self._type, wanted):
            return self._payload
        # Where either side says Any or names an interface, the payload has to decide.
        if _is_vague(self._type) or _is_vague(wanted):
            try:
                if convert(self._payload, wanted) is self._payload:
                    return self._payload
            except ConversionError:
                pass
        raise self._wrong(str(wanted))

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

    def is_handle(self) -> bool:
        """Whether the payload is shared by reference, as all but None, numbers and devices are."""
        return self._type.kind not in comparing.INLINE

    def is_same(self, other: IValue) -> bool:
        """Torch's `is`: handles by identity, inline values by value."""
        if self.kind is not _checked(other).kind:
            return all(
                side._payload is None or side._payload is UNDEFINED for side in (self, other)
            )
        return comparing.is_same(self.kind, self._payload, other._payload)

    def equals(self, other: IValue) -> Any:
        """Like `==`, except that two tensors give a tensor of bools."""
        if self.kind is _checked(other).kind is Kind.TENSOR:
            return comparing.elementwise_equal(self._payload, other._payload)
        return self == other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, IValue):
            return NotImplemented
        kind = self.kind
        if kind is not other.kind or (
            kind in (Kind.LIST, Kind.DICT) and self._type is not other._type
        ):
            return False
        return comparing.payloads_equal(kind, self._payload, other._payload)

    def __hash__(self) -> int:
        return comparing.hash_payload(self.kind, self._payload)

    def is_alias_of(self, other: IValue) -> bool:
        """Whether both are one handle, or tensors that share a storage. Inline values never are."""
        if self.kind is not _checked(other).kind:
            return False
        mine, theirs = (comparing.alias_keys(self.kind, side._payload) for side in (self, other))
        return not set(mine).isdisjoint(theirs)

    def alias_key(self) -> Hashable:
        """Return a key that is equal for aliases, for as long as their payloads live."""
        keys = comparing.alias_keys(self.kind, self._payload)
        return (self.kind, keys[-1]) if keys else object()

    def overlaps(self, other: IValue) -> bool:
        """Whether a tensor, container or object in one aliases one in the other."""
        return comparing.payloads_overlap(self._payload, _checked(other)._payload)

    def use_count(self) -> int:
        """Return how many other references the payload has; 1 if inline. For diagnostics only."""
        if self._payload is UNDEFINED:
            return 0
        # Leave out this box's reference and the one that the call itself holds.
        return sys.getrefcount(self._payload) - 2 if self.is_handle() else 1

    def weak(self) -> WeakIValue:
        return WeakIValue(self)

    def __copy__(self) -> Self:
        return self.wrap(self._type, self._payload)

    def __repr__(self) -> str:
        return value_text(self._type, self._payload, literal=True, longest=_LONGEST_REPR)

    def __str__(self) -> str:
        return value_text(self._type, self._payload, literal=False, longest=_LONGEST_REPR)


def _checked(other: object) -> IValue:
    if not isinstance(other, IValue):
        raise KindError(f"expected an IValue to compare with, got {describe(other)}")
    return other


def _is_vague(type: Type) -> bool:
    vague = type is model.ANY or isinstance(type, model.InterfaceType | model.TypeVariable)
    return vague or any(map(_is_vague, type.parts))


class WeakIValue:
    """A reference that does not keep its value alive.

    It follows the payload where Python can refer to that weakly, and the box otherwise (as for a
    list, dict, tuple or string). An inline value never expires.
    """

    __slots__ = ("_inline", "_reference", "_type")

    def __init__(self, value: IValue) -> None:
        self._inline = None if value.is_handle() else value
        self._type: Type | None = value.type
        try:
            self._reference = weakref.ref(value.payload)
        except TypeError:
            self._reference, self._type = weakref.ref(value), None

    def lock(self) -> IValue | None:
        """Return the value, or None once it is gone."""
        if self._inline is not None:
            return self._inline
        target = self._reference()
        if target is None or self._type is None:
            return cast("IValue | None", target)
        return IValue.wrap(self._type, target)

    def expired(self) -> bool:
        return self.lock() is None

    def use_count(self) -> int:
        value = self.lock()
        return 0 if value is None else value.use_count()
