"""Values of TorchScript's user-defined types, for which the program has no Python class."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

from ivalue.errors import ConversionError, KindError, brief, printable
from ivalue.stored import stable_name
from ivalue.types.model import ClassType, EnumType, MethodSignature, Type
from ivalue.values.class_registry import PROTOCOL_ATTRIBUTES
from ivalue.values.references import Capsule as Capsule  # where old pickles look for it
from ivalue.values.tree.node import Entries, attribute_entries
from ivalue.values.tree.portable import Portable
from ivalue.values.tree.walker import SAME_PLACE, Visit


class Box(Portable):
    """What the converters need to know of `IValue`, which is built on them."""

    __slots__ = ("__weakref__", "_payload", "_type")
    _type: Type
    _payload: Any

    @classmethod
    def wrap(cls, type: Type, payload: Any) -> Self:
        """Box a payload that is known to have exactly this type. Nothing is checked."""
        box = object.__new__(cls)
        box._type = type
        box._payload = payload
        return box

    def _tree_children(self) -> Entries:
        return [(SAME_PLACE, self._payload)]

    def _tree_copy(self, rebuilder: Any) -> Visit[Any]:
        (payload,) = yield from rebuilder.rebuilt(self._tree_children())
        return self.wrap(self._type, payload)

    def _tree_stand_in(self, preparer: Any) -> Visit[Any]:
        (payload,) = yield from preparer.rebuilt(self._tree_children())
        return preparer.call(self.wrap, self._type, payload)


def payload_of(value: Any) -> Any:
    """Return the payload of a box. Any other value is its own."""
    return value._payload if isinstance(value, Box) else value


class _Fixed:
    """A member of a class that no attribute of an instance can hide. None stands for absence."""

    def __init__(self, member: Any) -> None:
        self._member = member

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._member is None:
            raise AttributeError("this object does not support the protocol")
        return self._member.__get__(instance, owner)

    def __set__(self, instance: object, value: object) -> NoReturn:
        raise AttributeError("this member cannot be assigned")


def _fix_members(cls: type) -> None:
    """Keep the attributes of instances, which a file names, from hiding protocols and methods."""
    for name, member in list(vars(cls).items()):
        is_method = not name.endswith("__")
        if isinstance(member, FunctionType) and (is_method or name in PROTOCOL_ATTRIBUTES):
            setattr(cls, name, _Fixed(member))
    if cls.__base__ is Portable:
        for name in PROTOCOL_ATTRIBUTES - vars(cls).keys():
            setattr(cls, name, _Fixed(getattr(Portable, name, None)))


@stable_name("ivalue")
class Object(Portable):
    """An instance of a TorchScript class: a qualified name and attributes, compared by identity.

    Its attributes read and assign as Python's do, and `vars(obj)` is the dict that holds them.
    Everything else has a leading underscore, as on a named tuple, to leave all names free.
    """

    __slots__ = ("__dict__", "__weakref__", "_class_type")
    _class_type: ClassType

    def __init__(self, name: str | ClassType, attributes: Mapping[str, Any] | None = None) -> None:
        self._class_type = ClassType(name) if isinstance(name, str) else name
        vars(self).update(attributes or {})

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def __init_subclass__(cls) -> None:
        _fix_members(cls)

    def _empty_like(self) -> Self:
        """Return an object of the same class with no attributes yet."""
        empty = object.__new__(type(self))
        object.__setattr__(empty, "_class_type", self._class_type)
        return empty

    def __copy__(self) -> Self:
        made = self._empty_like()
        vars(made).update(vars(self))
        return made

    def _tree_children(self) -> Entries:
        return attribute_entries(vars(self).items())

    def _tree_contents(self) -> Entries:
        return chain(self._tree_children(), self._constants())

    def _tree_copy(self, rebuilder: Any) -> Visit[Any]:
        shell = rebuilder.remember(self, self._empty_like())
        return (yield from rebuilder.with_attributes(shell, self))

    def _tree_stand_in(self, preparer: Any) -> Visit[Any]:
        shell = self._pickled_shell()
        return (yield from preparer.instance(self, shell, dict(vars(self)), _set_attributes))

    def _pickled_shell(self) -> tuple[Any, ...]:
        """Return the callable and the arguments that make this object with no attributes yet."""
        return Object, (self._class_type,)

    def _state_attributes(self) -> Iterable[tuple[str, Any]]:
        """Return the attributes that belong in a state dict."""
        return vars(self).items()

    def _other_weights(self) -> Iterable[tuple[str, Any]]:
        """Return the weights that torch leaves out of a state dict: packed ones and constants."""
        return ()

    def _constants(self) -> Iterable[tuple[str, Any]]:
        """Return the constants of the code, if this object is the one that it was saved for."""
        return ()

    def _signatures(self) -> Iterable[MethodSignature]:
        """Return the methods by which this object may implement an interface."""
        return ()

    def _code_owner(self) -> object:
        """Return what all objects with the same code share, or None where there is no code."""
        return None

    def _code_entries(self) -> dict[str, Any]:
        """Return what this object has besides attributes: its code, and what came with that."""
        return {}

    def _sort_key(self) -> Any:
        """Return what orders this object among others of its class."""
        raise KindError(f"objects of {self._class_type.name} have no order")

    def __repr__(self) -> str:
        return f"<{printable(self._class_type.name)} object>"


_fix_members(Object)


@stable_name()
def _set_attributes(instance: Object, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


@stable_name("ivalue")
class EnumValue:
    """A member of an enum that has no Python class here."""

    __slots__ = ("name", "type", "value")
    type: EnumType
    name: str
    value: Any

    def __init__(self, type: EnumType, name: str, value: Any) -> None:
        for slot, content in ("type", type), ("name", name), ("value", value):
            object.__setattr__(self, slot, content)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("an enum member is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        return EnumValue, (self.type, self.name, self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EnumValue) and (self.type, self.name) == (other.type, other.name)

    def __hash__(self) -> int:
        return hash((self.type, self.name))

    def __repr__(self) -> str:
        return printable(f"{self.type.name}.{self.name}")


class NamedTupleValue(tuple[Any, ...]):
    """Base of the named tuples that a file or message defines.

    Unlike `collections.namedtuple`, making such a class turns no name into source text.
    """

    __slots__ = ()
    _qualified_name: ClassVar[str]
    _fields: ClassVar[tuple[str, ...]]

    def __new__(cls, *items: Any, **named: Any) -> Self:
        rest = cls._fields[len(items) :]
        if len(items) > len(cls._fields) or set(named) != set(rest):
            raise ConversionError(f"{cls._qualified_name} has the fields {brief(cls._fields)}")
        return super().__new__(cls, (*items, *(named[field] for field in rest)))

    @classmethod
    def _make(cls, items: Iterable[Any]) -> Self:
        return cls(*items)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields or name.startswith("__"):
            raise AttributeError(f"{printable(self._qualified_name)} has no field {name!r}")
        return self[self._fields.index(name)]

    def __dir__(self) -> Iterator[str]:
        return iter((*super().__dir__(), *self._fields))

    def __reduce__(self) -> tuple[Any, ...]:
        return make_named_tuple, (self._qualified_name, self._fields, tuple(self))

    def __repr__(self) -> str:
        fields = ", ".join(f"{printable(name)}={item!r}" for name, item in self._asdict().items())
        return f"{type(self).__name__}({fields})"


@lru_cache(maxsize=1024)
def named_tuple_class(name: str, fields: tuple[str, ...]) -> type[NamedTupleValue]:
    """Return the class of named tuples with this qualified name and these fields."""
    members = {"_qualified_name": name, "_fields": fields, "__match_args__": fields}
    # A field wins over the two public methods of tuple, as in any named tuple.
    shadowing: dict[str, Any] = {
        field: property(lambda self, field=field: self[fields.index(field)])  # type: ignore[misc]
        for field in ("count", "index")
        if field in fields
    }
    short_name = printable(name.rpartition(".")[2])
    return type(short_name, (NamedTupleValue,), {"__slots__": (), **members, **shadowing})


@stable_name()
def make_named_tuple(name: str, fields: Iterable[str], items: Iterable[Any]) -> NamedTupleValue:
    """Return a named tuple of a class that the program does not have."""
    return named_tuple_class(name, tuple(fields))(*items)
