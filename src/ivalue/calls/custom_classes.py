"""Python classes under the names of torch's custom classes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from types import MappingProxyType
from typing import Annotated, Any, TypeVar

from ivalue.calls.overloads import Overload
from ivalue.calls.signatures import Signature, as_kernel
from ivalue.errors import (
    ConversionError,
    Error,
    RegistrationError,
    UnsupportedValueError,
    brief,
    describe,
)
from ivalue.operators.kernel_table import Function, Kernel
from ivalue.operators.schemas import Schema
from ivalue.types import model
from ivalue.types.model import ClassType, MethodSignature
from ivalue.types.relations import is_subtype
from ivalue.types.schema import Argument
from ivalue.values.box import IValue
from ivalue.values.class_registry import RegisteredClass, add_class, find_by_class, find_by_name
from ivalue.values.objects import Box
from ivalue.values.tree.pickling import install_pickling

C = TypeVar("C", bound=type)

_PREFIX = "__torch__.torch.classes."
_STATE_PAIR = ("__getstate__", "__setstate__")
_REQUIRED_IF_PRESENT = ("__init__", *_STATE_PAIR)

_methods: dict[type, Mapping[str, Overload]] = {}


class UnknownClassError(RegistrationError, AttributeError):
    """No custom class has this name."""


def custom_class(name: str) -> Callable[[C], C]:
    """Register the decorated class as `__torch__.torch.classes.<name>`, given as "demo.Queue".

    Its constructor and its public methods, static methods and properties get schemas from their
    annotations. With `__getstate__` and `__setstate__`, instances go through files and the wire.
    """
    parts = name.removeprefix(_PREFIX).split(".") if isinstance(name, str) else []
    if len(parts) != 2 or not all(part.isascii() and part.isidentifier() for part in parts):
        raise RegistrationError(f'expected a name such as "demo.Queue", got {describe(name)}')
    class_type = ClassType(_PREFIX + ".".join(parts))

    def register(cls: C) -> C:
        if not isinstance(cls, type):
            raise RegistrationError(f"expected a class, got {describe(cls)}")
        # The class is not registered yet, so its own name has to carry its type.
        itself = Annotated[object, class_type]
        scope = {**sys._getframe(1).f_locals, cls.__name__: itself, "Self": itself}
        methods = _infer_methods(cls, class_type, scope)
        _check_state_pair(class_type.name, methods)
        add_class(_entry(cls, class_type.name, methods))
        _methods[cls] = MappingProxyType(methods)
        if "__setstate__" in methods:
            install_pickling(cls)
        for member_name, member in _members(cls).items():
            if isinstance(member, property) and member.fset is not None:
                setattr(
                    cls,
                    member_name,
                    member.setter(_checked_setter(methods[f"{member_name}_setter"])),
                )
        return cls

    return register


def _checked_setter(method: Overload) -> Function:
    """Check the value alone, since the instance may be of a subclass that is not registered."""
    schema, setter = method.schema, method.__wrapped__
    bind_value = Schema(schema.name, "", schema.arguments[1:], schema.returns).bind

    @wraps(setter)
    def checked(instance: Any, value: Any) -> None:
        bind_value(value)
        setter(instance, value)

    return checked


def _members(cls: type) -> dict[str, Any]:
    """Return the public and special members, with the inherited ones."""
    members = {name: each for base in cls.__mro__[-2::-1] for name, each in vars(base).items()}
    return {name: each for name, each in members.items() if name[0] != "_" or _is_special(name)}


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _functions(cls: type) -> Iterator[tuple[str, Function, bool]]:
    """Yield the name of each method, its function, and whether that takes self."""
    for name, member in _members(cls).items():
        if isinstance(member, property):
            for role, function in ("getter", member.fget), ("setter", member.fset):
                if function is not None:
                    yield f"{name}_{role}", function, True
        elif isinstance(member, staticmethod | classmethod):
            yield name, getattr(cls, name), False
        elif inspect.isfunction(member):
            yield name, member, True


def _infer_methods(cls: type, class_type: ClassType, scope: dict[str, Any]) -> dict[str, Overload]:
    methods: dict[str, Overload] = {}
    for name, function, takes_self in _functions(cls):
        if name in methods:
            raise RegistrationError(f"{cls.__qualname__} has two methods called {name}")
        gives_nothing = name in ("__init__", "__setstate__") or name.endswith("_setter")
        try:
            signature = Signature(function, scope, class_type if takes_self else None)
            result = signature.result(model.NONE if gives_nothing else None)
        except RegistrationError:
            if _is_special(name) and name not in _REQUIRED_IF_PRESENT:
                continue  # such as a __repr__ that only Python needs
            raise
        schema = Schema(name, "", tuple(signature.arguments), (Argument("_0", result),))
        kernel = Kernel(as_kernel(function, schema, signature.adapters), is_builtin=True)
        methods[name] = Overload(schema, kernel)
        methods[name].stand_for(function)
    return methods


def _check_state_pair(name: str, methods: Mapping[str, Overload]) -> None:
    getter, setter = map(methods.get, _STATE_PAIR)
    if getter is None and setter is None:
        return
    if getter is None or setter is None:
        raise RegistrationError(f"{name} needs both of __getstate__ and __setstate__, or neither")
    if len(getter.schema.arguments) != 1:
        raise RegistrationError(f"__getstate__ must take only self, got {getter.schema}")
    if len(setter.schema.arguments) != 2 or setter.schema.binder.positional_count != 2:
        raise RegistrationError(f"__setstate__ must take self and a state, got {setter.schema}")
    given, taken = getter.schema.returns[0].type, setter.schema.arguments[1].type
    if not is_subtype(given, taken):
        raise RegistrationError(
            f"__getstate__ of {name} returns {given}, but its __setstate__ takes {taken}"
        )


def _entry(cls: Any, name: str, methods: Mapping[str, Overload]) -> RegisteredClass:
    def state_method(which: str) -> Overload:
        if which not in methods:
            raise UnsupportedValueError(f"{name} has no __getstate__ and __setstate__")
        return methods[which]

    def get_state(instance: Any) -> Any:
        return state_method("__getstate__")(instance)

    def set_state(instance: Any, state: Any) -> None:
        try:
            state_method("__setstate__")(instance, state)
        except UnsupportedValueError:
            raise
        except Exception as error:  # the state may come from a damaged file
            reason = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise ConversionError(f"{name} refused its state: {reason}") from error

    def from_state(state: Any) -> Any:
        instance = cls.__new__(cls)
        set_state(instance, state)
        return instance

    signatures = tuple(
        MethodSignature(
            schema.name, tuple(each.type for each in schema.arguments[1:]), schema.returns[0].type
        )
        for schema in (method.schema for method in methods.values())
        if schema.arguments and schema.arguments[0].name == "_0"
    )
    filler = set_state if "__setstate__" in methods else None
    return RegisteredClass(cls, name, "custom_class", get_state, from_state, filler, signatures)


def get_custom_class(name: str) -> type[Any]:
    """Return the class that is registered as "demo.Queue", or under its qualified name."""
    entry = find_by_name(_PREFIX + name.removeprefix(_PREFIX)) if isinstance(name, str) else None
    if entry is None or entry.form != "custom_class":
        raise UnknownClassError(f"no custom class is registered as {brief(name)}")
    return entry.cls


def custom_methods(cls: type | str) -> Mapping[str, Overload]:
    """Return the checked methods of a custom class by name. Each takes the instance first.

    A property `x` is the methods `x_getter` and `x_setter`. A static method takes no instance.
    """
    found = get_custom_class(cls) if isinstance(cls, str) else cls
    if not isinstance(found, type) or found not in _methods:
        what = found.__qualname__ if isinstance(found, type) else describe(found)
        raise RegistrationError(f"{what} is not registered with ivalue.custom_class")
    return _methods[found]


def make_custom_class(cls: type | str, /, *args: Any, **kwargs: Any) -> IValue:
    """Construct an instance of a custom class from checked arguments, and return its IValue."""
    methods = custom_methods(cls)
    found: Any = get_custom_class(cls) if isinstance(cls, str) else cls
    if "__init__" not in methods:
        raise RegistrationError(
            f"{found.__qualname__} has no __init__, so it cannot be constructed"
        )
    instance = found.__new__(found)
    (construct := methods["__init__"])(instance, *args, **kwargs)
    return IValue.wrap(construct.schema.arguments[0].declared_type, instance)


def is_custom_class(value: object) -> bool:
    """Whether `value`, plain or an IValue, is an instance of a registered custom class."""
    if isinstance(value, Box):
        return isinstance(value._type, ClassType) and is_custom_class(value._payload)
    entry = find_by_class(type(value))
    return entry is not None and entry.form == "custom_class"


class _Classes:
    """The custom classes as attributes: `classes.demo.Queue`."""

    def __init__(self, namespace: str = "") -> None:
        self.__namespace = namespace

    def __getattr__(self, name: str) -> Any:
        if _is_special(name) or name.startswith("_Classes"):
            raise AttributeError(name)
        return (
            get_custom_class(f"{self.__namespace}.{name}") if self.__namespace else _Classes(name)
        )

    def __dir__(self) -> list[str]:
        entries = filter(None, map(find_by_class, _methods))
        names = [entry.name.removeprefix(_PREFIX).split(".") for entry in entries]
        if not self.__namespace:
            return sorted({namespace for namespace, _ in names})
        return [name for namespace, name in names if namespace == self.__namespace]


classes = _Classes()
