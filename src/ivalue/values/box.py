"""IValue: one tagged value that can hold any input of an operator."""

from __future__ import annotations

import builtins
import sys
import weakref
from collections.abc import Hashable
from typing import Any, Self, SupportsIndex, TypeVar, cast, overload

from ivalue.errors import ConversionError, KindError, describe
from ivalue.stored import stable_name
from ivalue.tensors.storage import share_storage
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types import model
from ivalue.types.kinds import Kind
from ivalue.types.model import Type
from ivalue.types.relations import erase
from ivalue.values import equality
from ivalue.values.accessors import Accessors
from ivalue.values.conversion import convert, typed
from ivalue.values.inference import infer
from ivalue.values.leaves import TYPE_OF_CLASS, own_type
from ivalue.values.printing import value_text
from ivalue.values.type_hints import to_type

T = TypeVar("T")

_LONGEST_REPR = 100_000


@stable_name("ivalue")
class IValue(Accessors):
    """An immutable pair of a type and a payload. The payload is held as it is, not copied.

    `IValue(x)` infers the type. `IValue(x, type)` converts to a Type, its text or an annotation;
    where that admits several types, as `Optional[int]` does, the value has the one that fits.
    Accessors return the payload itself and never coerce: a wrong kind raises KindError.
    """

    __slots__ = ()
    __match_args__ = ("type", "payload")

    def __init__(
        self, value: Any = None, type: Any = None, *, numbers_as_tensors: bool = False
    ) -> None:
        found = TYPE_OF_CLASS.get(builtins.type(value)) or own_type(value)
        if found is not None and (type is None or type is found):
            self._type, self._payload = found, value
        elif type is None:
            self._type, self._payload = infer(value)
        else:
            self._type, self._payload = typed(value, to_type(type), numbers_as_tensors)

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
    def payload(self) -> Any:
        return self._payload

    def to_python(self) -> Any:
        """Return the payload itself."""
        return self._payload

    @overload
    def to(self, type: builtins.type[T]) -> T: ...
    @overload
    def to(self, type: object) -> Any: ...
    def to(self, type: Any) -> Any:
        """Return the payload itself, if it is a `type` as it stands."""
        wanted = erase(to_type(type))
        if self._type.is_subtype_of(wanted):
            return self._payload
        # Where either side says Any or names an interface, the payload has to decide.
        if _is_vague(self._type) or _is_vague(wanted):
            try:
                if convert(self._payload, wanted) is self._payload:
                    return self._payload
            except ConversionError:
                pass
        raise self._wrong(str(wanted))

    def is_handle(self) -> bool:
        """Whether the payload is shared by reference, as all but None, numbers and devices are."""
        return self._type.kind not in equality.INLINE

    def is_same(self, other: IValue) -> bool:
        """Torch's `is`: handles by identity, inline values by value."""
        if self.kind is not _checked(other).kind:
            return all(
                side._payload is None or side._payload is UNDEFINED for side in (self, other)
            )
        return equality.is_same(self.kind, self._payload, other._payload)

    def equals(self, other: IValue) -> Any:
        """Like `==`, except that two tensors give a tensor of bools."""
        if self.kind is _checked(other).kind is Kind.TENSOR:
            return equality.elementwise_equal(self._payload, other._payload)
        return self == other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, IValue):
            return NotImplemented
        kind = self.kind
        if self._type is not other._type and (
            kind is not other.kind or kind in (Kind.LIST, Kind.DICT)
        ):
            return False
        return equality.payloads_equal(kind, self._payload, other._payload)

    def __hash__(self) -> int:
        return equality.hash_payload(self.kind, self._payload)

    def is_alias_of(self, other: IValue) -> bool:
        """Whether both are one handle, or tensors that share a storage. Inline values never are."""
        if type(other) is IValue and self._type is other._type is model.TENSOR:
            return share_storage(self._payload, other._payload)
        if (kind := self.kind) is not _checked(other).kind:
            return False
        mine = equality.alias_keys(kind, self._payload)
        return not set(mine).isdisjoint(equality.alias_keys(kind, other._payload))

    def alias_key(self) -> Hashable:
        """Return a key that is equal for aliases, for as long as their payloads live."""
        keys = equality.alias_keys(self.kind, self._payload)
        return (self.kind, keys[-1]) if keys else object()

    def overlaps(self, other: IValue) -> bool:
        """Whether a tensor, container or object in one aliases one in the other."""
        return equality.payloads_overlap(self._payload, _checked(other)._payload)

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

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if own_type(self._payload) is self._type is not model.TENSOR:
            return self.__class__, (self._payload,)
        return super().__reduce_ex__(protocol)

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
