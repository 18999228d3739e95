"""The table of forms: how each class is taken apart, and how each tag is built again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ivalue import limits
from ivalue.errors import UnsupportedValueError, WireError, describe, printable
from ivalue.values.keys import KeyGuard
from ivalue.wire.buffers import Flavor, Library

F = TypeVar("F", bound=Callable[..., Any])

OPTIONAL_INT, OPTIONAL_STR, OPTIONAL_DICT = (int, NoneType), (str, NoneType), (dict, NoneType)


class Parts(NamedTuple):
    """What goes into one record, in this order. The keys of `items` serve only to name a path."""

    tag: str
    fields: Sequence[Any] = ()
    items: Iterable[tuple[object, Any]] = ()
    entries: Iterable[tuple[object, Any]] = ()
    """Pairs of which the key is sent too."""


class Elements:
    """Stands for an entry of the array table that no other part of the message refers to."""

    __slots__ = ("flavor", "tensor")

    def __init__(self, tensor: Any, flavor: Flavor = "raw") -> None:
        self.tensor, self.flavor = tensor, flavor


class Receiver:
    """What the builders of one message share.

    Many records can name one large part, so a builder pays for whatever it reads or allocates.
    """

    _allocated = 0

    def __init__(self, library: Library | None, message_bytes: int) -> None:
        self._library, self._message_bytes = library, message_bytes

    @cached_property
    def budget(self) -> KeyGuard:
        return KeyGuard(self._message_bytes)

    @cached_property
    def shared(self) -> dict[object, Any]:
        """Where a builder keeps what it needs again for a later record."""
        return {}

    def wants_torch(self, sent_as_torch: bool) -> bool:
        return sent_as_torch if self._library is None else self._library == "torch"

    def spend_bytes(self, count: int) -> None:
        self._allocated += count
        what = "the content of a message"
        limits.current().check_inflation(self._message_bytes, self._allocated, what)

    def spend_on(self, field: Any) -> None:
        if isinstance(field, str | bytes | list | tuple | dict):
            self.budget.spend(len(field) // 2)
        elif isinstance(field, np.ndarray):
            self.spend_bytes(field.nbytes)

    def admitted(self, keys: list[Any]) -> list[Any]:
        """Return `keys`, unless hashing them would take too long or too deep a stack."""
        self.budget.check_all(keys)
        return keys


class Form(NamedTuple):
    """One tag. `build` gets the receiver, the fields, and the list of the rest if there is one."""

    build: Callable[..., Any]
    fields: tuple[Any, ...]
    """The class or classes of each field; `object` for one that is kept without being read."""
    has_rest: bool

    def read(self, receiver: Receiver, record: list[Any]) -> Any:
        """Check the fields that follow the tag of `record`, and return its value."""
        count = len(self.fields)
        if not count and self.has_rest:
            return self.build(receiver, record[1:])
        if len(record) <= count or (len(record) > count + 1 and not self.has_rest):
            raise WireError(f"expected {count} fields, got {len(record) - 1}")
        fields = record[1 : count + 1]
        for field, expected in zip(fields, self.fields, strict=True):
            if expected is not object:
                if not isinstance(field, expected):
                    classes = expected if isinstance(expected, tuple) else (expected,)
                    names = " or ".join(cls.__name__ for cls in classes)
                    raise WireError(f"expected a field of class {names}, got {describe(field)}")
                receiver.spend_on(field)
        if self.has_rest:
            fields.append(record[count + 1 :])
        return self.build(receiver, *fields)


FORMS: dict[str, Form] = {}
TAKERS: dict[str, Callable[[Any], Parts]] = {}
"""By the name that `class_name` gives, so that no module has to be imported to be looked up."""


def class_name(cls: type) -> str:
    """Name a class by its top package, which stays put when Python moves its private modules."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"


def takes(*classes: str | type) -> Callable[[F], F]:
    """Register the function that takes apart the instances of exactly these classes."""

    def register(take: F) -> F:
        TAKERS.update({cls if isinstance(cls, str) else class_name(cls): take for cls in classes})
        return take

    return register


def builds(tag: str, *fields: Any) -> Callable[[F], F]:
    """Register the builder of a tag. A last field of `...` stands for any number more."""

    def register(build: F) -> F:
        has_rest = ... in fields
        FORMS[tag] = Form(build, fields[:-1] if has_rest else fields, has_rest)
        return build

    return register


def refusal(value: object, advice: str = "") -> UnsupportedValueError:
    cls = type(value)
    name = printable(f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins."))
    return UnsupportedValueError(f"an object of class {name} cannot be sent{advice}")


def named_pairs(rest: list[Any]) -> dict[str, Any]:
    """Return the dict of alternating names and values."""
    names = rest[::2]
    if not {str}.issuperset(map(type, names)):
        raise WireError("expected names, each followed by a value")
    return dict(zip(names, rest[1::2], strict=True))
