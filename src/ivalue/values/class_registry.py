"""The classes that the program lets through files and the wire as themselves."""

from __future__ import annotations

import enum
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, WrapperDescriptorType
from typing import Any, Literal, NamedTuple, TypeVar, overload

from ivalue.errors import ConversionError, RegistrationError, brief, describe
from ivalue.types.model import MethodSignature

C = TypeVar("C", bound=type)
Form = Literal["dataclass", "enum", "named_tuple", "custom_class"]
FACTORIES = (list, dict, set, int, float, str, bool, tuple, OrderedDict, Counter)
"""The classes that may be saved as values, as the factory of a defaultdict is."""
CONTENTS = "[]"
"""In the state of a dataclass that is also a dict or list, the key of what it holds as one."""
_HELD_AS = {(dict, dict), (dict, OrderedDict), (list, list)}
PROTOCOL_ATTRIBUTES = frozenset(
    {
        *("__array__", "__array_interface__", "__array_struct__", "__cuda_array_interface__"),
        *("__dlpack__", "__torch_function__", "__deepcopy__", "__setstate__", "__getstate__"),
        *("__reduce__", "__reduce_ex__"),
    }
)
"""What libraries look up on an instance. Set by a file, some would point NumPy at raw memory."""


class RegisteredClass(NamedTuple):
    """How instances of one class are taken apart and put together again."""

    cls: type[Any]
    name: str
    """The qualified name under which files and messages know it."""
    form: Form
    get_state: Callable[[Any], Any]
    """Gives a dict of a dataclass's fields, an enum's value, a named tuple's items as a tuple, or
    what a custom class's `__getstate__` returns."""
    from_state: Callable[[Any], Any]
    """Checks such a state, which may come from a file, and returns the instance."""
    set_state: Callable[[Any, Any], None] | None = None
    """Fills an instance from `blank`, where the class is mutable."""
    signatures: tuple[MethodSignature, ...] = ()


_by_name: dict[str, RegisteredClass] = {}
_by_class: dict[type, RegisteredClass] = {}

find_by_name: Callable[[str], RegisteredClass | None] = _by_name.get
find_by_class: Callable[[type], RegisteredClass | None] = _by_class.get


def registered_count() -> int:
    """Return a number that grows whenever a class is registered."""
    return len(_by_class)


def add_class(entry: RegisteredClass) -> None:
    """Put a class in the registry. A name or a class can be registered only once."""
    if (taken := find_by_name(entry.name) or find_by_class(entry.cls)) is not None:
        raise RegistrationError(
            f"cannot register {entry.cls.__qualname__} as {entry.name}: "
            f"{taken.cls.__qualname__} is registered as {taken.name} already"
        )
    _by_name[entry.name] = _by_class[entry.cls] = entry


def find_by_type_name(name: str) -> RegisteredClass | None:
    """Return the registered class whose TorchScript type has this name."""
    bare = name.removeprefix("__torch__.")
    return find_by_name(name) or find_by_name(bare) or find_by_name("__main__." + bare)


def type_name(cls: type) -> str:
    """Return the qualified name that TorchScript gives the type of a Python class."""
    if (given := vars(cls).get("_qualified_name")) is not None:
        return str(given)
    entry = find_by_class(cls)
    name = f"{cls.__module__}.{cls.__name__}" if entry is None else entry.name
    return "__torch__." + name.removeprefix("__torch__.").removeprefix("__main__.")


@overload
def register(cls: C, name: str | None = None) -> C: ...
@overload
def register(cls: None = None, name: str | None = None) -> Callable[[C], C]: ...
def register(cls: Any = None, name: str | None = None) -> Any:
    """Let a dataclass, enum or named tuple through files and the wire as itself.

    `name` is the qualified name that they use for it; by default, the one that pickle would.
    Also works as a decorator.
    """
    if cls is None:
        return lambda decorated: register(decorated, name)
    if not isinstance(cls, type):
        raise RegistrationError(f"expected a class, got {describe(cls)}")
    name = name or f"{cls.__module__}.{cls.__qualname__}"
    known = find_by_class(cls)
    if known is None or known.name != name:
        add_class(_describe_class(cls, name))
    return cls


def is_harmless_attribute(cls: type, name: object) -> bool:
    """Whether a file may set `name` on an instance: it hides no method and answers no protocol."""
    return isinstance(name, str) and name not in PROTOCOL_ATTRIBUTES and not hasattr(cls, name)


def built_in_base(cls: type) -> Any:
    """Return the nearest base of `cls` that is written in C and makes its own instances."""
    return next(
        base
        for base in cls.__mro__
        if isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        or isinstance(vars(base).get("__init__"), WrapperDescriptorType)
    )


def blank(cls: type) -> Any:
    """Return an empty instance for `set_state` to fill, with none of the class's own code run."""
    return built_in_base(cls).__new__(cls)


def _describe_class(cls: Any, name: str) -> RegisteredClass:
    if issubclass(cls, enum.Enum):
        return _enum_entry(cls, name)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _named_tuple_entry(cls, name)
    if hasattr(cls, "__dataclass_fields__"):
        return _dataclass_entry(cls, name)
    raise RegistrationError(
        f"expected a dataclass, an enum or a named tuple, got the class {cls.__qualname__}; "
        "use ivalue.custom_class for other classes"
    )


def _enum_entry(cls: type[enum.Enum], name: str) -> RegisteredClass:
    def from_state(value: Any) -> enum.Enum:
        try:
            return cls(value)
        except (ValueError, TypeError):
            raise ConversionError(f"{name} has no member of value {brief(value)}") from None

    return RegisteredClass(cls, name, "enum", lambda member: member.value, from_state)


def _named_tuple_entry(cls: Any, name: str) -> RegisteredClass:
    def from_state(items: Any) -> Any:
        fewest = len(cls._fields) - len(cls._field_defaults)
        if not isinstance(items, tuple | list) or not fewest <= len(items) <= len(cls._fields):
            raise ConversionError(f"{name} has the fields {cls._fields}, got {describe(items)}")
        return cls._make([*items, *(cls._field_defaults[f] for f in cls._fields[len(items) :])])

    return RegisteredClass(cls, name, "named_tuple", tuple, from_state)


def move_contents(contents: Any, instance: Any) -> None:
    """Fill `instance` past its own methods. Were `contents` kept, a file could copy it for ever."""
    base = built_in_base(type(instance))
    if (type(contents), base) not in _HELD_AS:
        raise ConversionError(f"{type(instance).__name__} cannot hold {describe(contents)}")
    if base is list:
        list.extend(instance, contents)
    else:
        for key, value in contents.items():
            base.__setitem__(instance, key, value)
    contents.clear()


def _dataclass_entry(cls: Any, name: str) -> RegisteredClass:
    import dataclasses

    fields = {field.name: field for field in dataclasses.fields(cls)}
    base = built_in_base(cls)
    if base not in (object, dict, OrderedDict, list):
        raise RegistrationError(
            f"cannot register {cls.__qualname__}: its fields do not say what it holds as "
            f"a {base.__name__} (a dataclass may derive from dict, OrderedDict or list)"
        )

    def get_state(instance: Any) -> dict[str, Any]:
        held = {field: getattr(instance, field) for field in fields if hasattr(instance, field)}
        if base is not object:
            held[CONTENTS] = list.copy(instance) if base is list else dict(base.items(instance))
        return held | getattr(instance, "__dict__", {})

    def set_state(instance: Any, state: Any) -> None:
        # These are the other two shapes in which pickle stores a dataclass that has slots.
        if isinstance(state, list) and len(state) == len(fields):
            state = dict(zip(fields, state, strict=True))
        elif isinstance(state, tuple) and len(state) == 2:
            state = {**state[0], **state[1]} if state[0] else state[1]
        if not isinstance(state, Mapping):
            raise ConversionError(f"expected the fields of {name}, got {describe(state)}")
        for key, value in state.items():
            if key in fields:
                object.__setattr__(instance, key, value)
            elif key == CONTENTS:
                move_contents(value, instance)
            elif hasattr(instance, "__dict__") and is_harmless_attribute(cls, key):
                vars(instance)[key] = value  # what __post_init__ added
            else:
                raise ConversionError(f"{name} has no field {brief(key)}")
        for key, field in fields.items():
            if key in state:
                continue
            if field.default is not dataclasses.MISSING:
                object.__setattr__(instance, key, field.default)
            elif field.default_factory is not dataclasses.MISSING:
                object.__setattr__(instance, key, field.default_factory())
            elif field.init:
                raise ConversionError(f"the field {key!r} of {name} is missing")

    def from_state(state: Any) -> Any:
        if base is not object and CONTENTS not in state:
            raise ConversionError(f"what {name} holds as a {base.__name__} is missing")
        instance = base.__new__(cls)
        set_state(instance, state)
        return instance

    return RegisteredClass(cls, name, "dataclass", get_state, from_state, set_state)
