"""The table of forms: how each class is taken apart, and how each tag is built again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ivalue import limits
from ivalue.errors import (
    Attribute,
    Error,
    UnsupportedValueError,
    WireError,
    brief,
    describe,
    printable,
)
from ivalue.types.caching import per_class
from ivalue.values.class_registry import is_harmless_attribute
from ivalue.values.keys import KeyGuard
from ivalue.values.tree.walker import SAME_PLACE
from ivalue.wire.array_reading import Library

F = TypeVar("F", bound=Callable[..., Any])

OPTIONAL_INT, OPTIONAL_STR, OPTIONAL_DICT = (int, NoneType), (str, NoneType), (dict, NoneType)
_SIZED = str, bytes, list, tuple, dict
_second = itemgetter(1)


class Parts(NamedTuple):
    """What goes into one record, in this order. The keys of `items` serve only to name a path."""

    tag: str
    fields: Sequence[Any] = ()
    items: Iterable[tuple[object, Any]] = ()
    entries: Iterable[tuple[object, Any]] = ()
    """Pairs of which the key is sent too."""
    attributes: Iterable[tuple[str, Any]] = ()
    """Like `entries`, for keys that a path shows as attributes."""

    def record(self) -> list[Any]:
        tag, fields, items, entries, attributes = self
        record = [tag, *fields]
        if items:
            record += map(_second, items)
        if entries or attributes:
            record += chain.from_iterable(chain(entries, attributes))
        return record

    def steps(self) -> Iterator[tuple[object, Any]]:
        """Yield each part, with the key that names it in a path."""
        yield from ((SAME_PLACE, field) for field in self.fields)
        yield from self.items
        yield from ((key, part) for key, item in self.entries for part in (key, item))
        yield from ((Attribute(name), item) for name, item in self.attributes)


class Receiver:
    """What the builders of one message share.

    Many records can name one large part, so a builder pays for whatever it reads or allocates.
    """

    _allocated = 0

    def __init__(self, library: Library | None, header_bytes: int, sizes: list[int]) -> None:
        self._library, self._header_bytes, self._sizes = library, header_bytes, sizes
        self.tuples: list[tuple[Any, ...]] = []
        """All that the `tuples` records have made so far."""

    @cached_property
    def _message_bytes(self) -> int:
        return sum(self._sizes, self._header_bytes)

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
        if isinstance(field, _SIZED):
            self.budget.spend(len(field) // 2)
        elif isinstance(field, np.ndarray):
            self.spend_bytes(field.nbytes)


FORMS: dict[str, Callable[[Receiver, list[Any]], Any]] = {}
"""By tag, what returns the value of a record."""
TAKERS: dict[str, Callable[[Any], Parts]] = {}
"""By the name that `class_name` gives, so that no module has to be imported to be looked up."""


@per_class
def class_name(cls: type) -> str:
    """Name a class by its top package, which stays put when Python moves its private modules."""
    return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"


def takes(*classes: str | type) -> Callable[[F], F]:
    """Register the function that takes apart the instances of exactly these classes."""

    def register(take: F) -> F:
        TAKERS.update({cls if isinstance(cls, str) else class_name(cls): take for cls in classes})
        return take

    return register


def reads(tag: str) -> Callable[[F], F]:
    """Register the function that is given the receiver and the whole record of a tag."""

    def register(read: F) -> F:
        FORMS[tag] = read
        return read

    return register


def builds(tag: str, *classes: Any) -> Callable[[F], F]:
    """Register the builder of a tag, which is given the receiver and the checked fields.

    Each of `classes` is the class or classes of one field: `object` for a field that is kept
    without being read, and a last `...` for any number more, which the builder gets as one list.
    """
    has_rest = ... in classes
    count = len(classes) - has_rest
    checks = [(at, cls) for at, cls in enumerate(classes[:count], 1) if cls is not object]
    sized = [at for at, cls in checks if cls not in (bool, int, float, OPTIONAL_INT)]

    def register(build: F) -> F:
        @reads(tag)
        def read(receiver: Receiver, record: list[Any]) -> Any:
            if len(record) <= count or (len(record) > count + 1 and not has_rest):
                raise WireError(f"expected {count} fields in a {tag}, got {len(record) - 1}")
            for at, expected in checks:
                if not isinstance(record[at], expected):
                    raise WireError(f"field {at} of a {tag} cannot be {describe(record[at])}")
            for at in sized:
                receiver.spend_on(record[at])
            if not has_rest:
                return build(receiver, *record[1:])
            if not count:
                return build(receiver, record[1:])
            return build(receiver, *record[1 : count + 1], record[count + 1 :])

        return build

    return register


def refusal(value: object, advice: str = "") -> UnsupportedValueError:
    cls = type(value)
    name = printable(f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins."))
    return UnsupportedValueError(f"an object of class {name} cannot be sent{advice}")


def plain(part: Any) -> Any:
    """Return `part`, unless it is of a subclass of arrays: a mask hides elements from checks."""
    if isinstance(part, np.ndarray) and type(part) is not np.ndarray:
        raise WireError(f"expected a plain array, got a {type(part).__name__}")
    return part


def one_run(data: Any) -> Any:
    """Return an array that is a run of bytes. Copying any other could take far longer."""
    if plain(data).dtype != np.uint8 or data.ndim != 1 or not data.flags.c_contiguous:
        raise WireError("expected bytes in one run")
    return data


def named_pairs(rest: list[Any]) -> dict[str, Any]:
    """Return the dict of alternating names and values."""
    names = rest[::2]
    if not {str}.issuperset(map(type, names)):
        raise WireError("expected names, each followed by a value")
    return dict(zip(names, rest[1::2], strict=True))


def harmless(attributes: Mapping[Any, Any], cls: type, error: type[Error]) -> Mapping[Any, Any]:
    """Return `attributes`, unless one would answer for a protocol or hide a member of `cls`."""
    for name in attributes:
        if not is_harmless_attribute(cls, name):
            raise error(f"the attribute {brief(name)} would hide a method")
    return attributes


def attributes_of(holder: object) -> list[tuple[str, Any]]:
    """Return the attributes of `holder` as those of a record."""
    for name in vars(holder):
        if not isinstance(name, str):
            raise UnsupportedValueError(f"the attribute name {brief(name)} cannot be sent")
    return [(str(name), value) for name, value in vars(holder).items()]
