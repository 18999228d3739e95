"""`Type`: what all types share. Each sort, in `model`, adds its spelling and its subtypes.

Types are frozen and interned: equal types are one object, so `is`, `==` and `hash` cost nothing
however deep a type is. `str` gives the spelling of annotations, as torch's does.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, ClassVar, Literal, NoReturn, Self

from ivalue import limits
from ivalue.errors import ConversionError
from ivalue.types.kinds import Kind

Style = Literal["annotation", "exact", "schema"]
MethodLookup = Callable[[Any], Iterable[Any]] | None
"""Gives the signatures of a class's methods, which say what interfaces it implements."""

_interned: weakref.WeakValueDictionary[tuple[object, ...], Any] = weakref.WeakValueDictionary()
_interning = threading.RLock()
# Without this, the type of a short-lived value would be built anew each time.
_recent: deque[Type] = deque(maxlen=256)
_HEAVIEST_RECENT = 64
_set = object.__setattr__


class Type:
    """Base of all types. `__match_args__` lists the fields that make each one what it is."""

    __slots__ = ("__weakref__", "_text", "depth", "kind", "parts", "weight")
    __match_args__: ClassVar[tuple[str, ...]] = ()
    spelling: ClassVar[str] = ""
    """What stands before its parts in its text."""

    kind: Kind | None
    """The kind of every value of this type; None where that varies, as for `Optional[int]`."""
    parts: tuple[Type, ...]
    """The types directly inside this one."""
    depth: int
    weight: int
    """How many types its text spells out."""
    _text: str

    @classmethod
    def _intern(cls, kind: Kind | None, parts: tuple[Type, ...], *fields: object) -> Self:
        key = (cls, *fields)
        found: Self | None = _interned.get(key)
        if found is not None:
            return found
        depth, weight = 0, 1
        for part in parts:
            if not isinstance(part, Type):
                raise ConversionError(f"expected a Type, got {type(part).__name__}")
            depth, weight = max(depth, part.depth), weight + part.weight
        limits.current().check("type_depth", depth + 1, "the nesting of a type")
        made = object.__new__(cls)
        names = "kind", "parts", "depth", "weight", *cls.__match_args__
        for name, value in zip(names, (kind, parts, depth + 1, weight, *fields), strict=True):
            _set(made, name, value)
        with _interning:
            winner: Self = _interned.setdefault(key, made)
        if winner.weight <= _HEAVIEST_RECENT:
            _recent.append(winner)
        return winner

    def is_subtype_of(self, other: Type) -> bool:
        """Whether every value of this type may stand where `other` is expected."""
        return _is_subtype(self, other)

    def _fits(self, base: Type, methods_of: MethodLookup) -> bool:
        return self is base or base._admits(self, methods_of)

    def _admits(self, sub: Type, methods_of: MethodLookup) -> bool:
        """Whether another type, which is no union or optional, is a subtype of this one."""
        return False

    @property
    def schema_str(self) -> str:
        """The spelling of schemas and graphs: `Dict(str, Tensor?)`."""
        return self._as_text("schema")

    @property
    def exact_str(self) -> str:
        """Like `str`, but with the fields of named tuples, so that it always parses back."""
        return self._as_text("exact")

    def _as_text(self, style: Style) -> str:
        parts = self._parts_text(style)
        return f"{self.spelling}({parts})" if style == "schema" else f"{self.spelling}[{parts}]"

    def _parts_text(self, style: Style) -> str:
        return ", ".join([part._as_text(style) for part in self.parts])

    def __str__(self) -> str:
        try:
            return self._text
        except AttributeError:
            _set(self, "_text", self._as_text("annotation"))
            return self._text

    def __repr__(self) -> str:
        return f"Type({self.exact_str!r})"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("types are frozen")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)


@lru_cache(maxsize=1024)
def _is_subtype(sub: Type, base: Type) -> bool:
    return sub._fits(base, None)


def definition_text(sort: str, name: str, members: Iterable[str]) -> str:
    """Spell a user's type with what its name leaves out."""
    listed = ", ".join(members)
    return f"{sort}<{name_text(name)}{': ' if listed else ''}{listed}>"


def name_text(name: str) -> str:
    from ivalue.types.lexer import quote  # reading a file needs types, and none of their text

    is_plain = name.isascii() and all(part.isidentifier() for part in name.split("."))
    return name if is_plain else quote(name)
