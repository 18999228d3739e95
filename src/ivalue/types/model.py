"""The types themselves.

Types are frozen and interned: equal types are one object, so `is`, `==` and `hash` cost nothing
however deep a type is. `str` gives the spelling of annotations, as torch's does.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, Self

from ivalue import limits
from ivalue.errors import ConversionError
from ivalue.stored import stable_name
from ivalue.types.dtypes import DType
from ivalue.types.kinds import Kind

if TYPE_CHECKING:
    from ivalue.types.sizes import Size

CUSTOM_CLASSES = "__torch__.torch.classes."
"""How the name of a class that no archive defines begins."""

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

    def with_parts(self, parts: Sequence[Type]) -> Type:
        """Return the same sort of type around other `parts`."""
        return self

    def is_subtype_of(self, other: Type) -> bool:
        """Whether every value of this type may stand where `other` is expected."""
        return _is_subtype(self, other)

    @property
    def schema_str(self) -> str:
        """The spelling of schemas and graphs: `Dict(str, Tensor?)`."""
        from ivalue.types.printing import schema_text

        return schema_text(self)

    @property
    def exact_str(self) -> str:
        """Like `str`, but with the fields of named tuples, so that it always parses back."""
        from ivalue.types.printing import annotation_text

        return annotation_text(self, exact=True)

    def __str__(self) -> str:
        try:
            return self._text
        except AttributeError:
            from ivalue.types.printing import annotation_text

            _set(self, "_text", annotation_text(self))
            return self._text

    def __repr__(self) -> str:
        return f"Type({self.exact_str!r})"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("types are frozen")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)


@lru_cache(maxsize=1024)
def _is_subtype(sub: Type, base: Type) -> bool:
    from ivalue.types.relations import is_subtype

    return is_subtype(sub, base)


@stable_name("ivalue.types")
class PrimitiveType(Type):
    """A type with nothing inside it. Use the constants of this module."""

    __slots__ = ("name",)
    __match_args__ = ("name",)
    name: str

    def __new__(cls, name: str, kind: Kind | None = None) -> Self:
        return cls._intern(kind, (), name)


@stable_name("ivalue.types")
class TensorType(Type):
    """A tensor, with whatever a graph knows about it. None, also as a size, is unknown.

    A size may be symbolic, as in `Float(batch, 2*n)`; `types/sizes.py` has the expressions.
    """

    __slots__ = ("device", "dtype", "requires_grad", "shape", "strides")
    __match_args__ = ("dtype", "shape", "strides", "requires_grad", "device")
    dtype: DType | None
    shape: tuple[Size | None, ...] | None
    strides: tuple[int, ...] | None
    requires_grad: bool | None
    device: str | None

    def __new__(
        cls,
        dtype: DType | None = None,
        shape: tuple[Size | None, ...] | None = None,
        strides: tuple[int, ...] | None = None,
        requires_grad: bool | None = None,
        device: str | None = None,
    ) -> Self:
        return cls._intern(Kind.TENSOR, (), dtype, shape, strides, requires_grad, device)


@stable_name("ivalue.types")
class ListType(Type):
    """A list. A `size`, as in `int[2]`, lets one number stand for that many equal items."""

    __slots__ = ("item", "size")
    __match_args__ = ("item", "size")
    item: Type
    size: int | None

    def __new__(cls, item: Type, size: int | None = None) -> Self:
        return cls._intern(Kind.LIST, (item,), item, size)

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return ListType(parts[0], self.size)


@stable_name("ivalue.types")
class DictType(Type):
    """A dict that keeps the order of insertion."""

    __slots__ = ("key", "value")
    __match_args__ = ("key", "value")
    key: Type
    value: Type

    def __new__(cls, key: Type, value: Type) -> Self:
        return cls._intern(Kind.DICT, (key, value), key, value)

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return DictType(*parts)


@stable_name("ivalue.types")
class TupleType(Type):
    """A tuple. A named tuple also has a qualified `name` and one of `fields` for each item."""

    __slots__ = ("fields", "items", "name")
    __match_args__ = ("items", "name", "fields")
    items: tuple[Type, ...]
    name: str | None
    fields: tuple[str, ...] | None

    def __new__(
        cls, items: Iterable[Type], name: str | None = None, fields: Iterable[str] | None = None
    ) -> Self:
        items, fields = tuple(items), None if fields is None else tuple(fields)
        if (name is None) != (fields is None) or (
            fields is not None and not len(items) == len(fields) == len(set(fields))
        ):
            raise ConversionError("a named tuple needs a name and one distinct field for each item")
        return cls._intern(Kind.TUPLE, items, items, name, fields)

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return TupleType(parts, self.name, self.fields)


class WrapperType(Type):
    """Base of the types that wrap one `item` type."""

    __slots__ = ("item",)
    __match_args__ = ("item",)
    item: Type
    spelling: ClassVar[str]
    value_kind: ClassVar[Kind | None] = None

    def __new__(cls, item: Type) -> Self:
        return cls._intern(cls.value_kind, (item,), item)

    def with_parts(self, parts: Sequence[Type]) -> Type:
        return type(self)(parts[0])


@stable_name("ivalue.types")
class OptionalType(WrapperType):
    """`item` or None. Build it with `optional`, which gives nested forms their one spelling."""

    __slots__ = ()
    spelling = "Optional"

    def with_parts(self, parts: Sequence[Type]) -> Type:
        from ivalue.types.relations import optional

        return optional(parts[0])


@stable_name("ivalue.types")
class FutureType(WrapperType):
    """A value that is being computed."""

    __slots__ = ()
    spelling, value_kind = "Future", Kind.FUTURE


@stable_name("ivalue.types")
class AwaitType(WrapperType):
    """A value that is computed when first asked for."""

    __slots__ = ()
    spelling = "Await"


@stable_name("ivalue.types")
class RRefType(WrapperType):
    """A reference to a value in another process. It occurs in schemas only."""

    __slots__ = ()
    spelling = "RRef"


@stable_name("ivalue.types")
class UnionType(Type):
    """Any one of `members`. Build it with `union`, which flattens and orders them."""

    __slots__ = ("members",)
    __match_args__ = ("members",)
    members: tuple[Type, ...]

    def __new__(cls, members: tuple[Type, ...]) -> Self:
        return cls._intern(None, members, members)

    def with_parts(self, parts: Sequence[Type]) -> Type:
        from ivalue.types.relations import union

        return union(*parts)


@stable_name("ivalue.types")
class EnumType(Type):
    """An enum, by its qualified name and the type that all its values have."""

    __slots__ = ("name", "value_type")
    __match_args__ = ("name", "value_type")
    name: str
    value_type: Type

    def __new__(cls, name: str, value_type: Type) -> Self:
        return cls._intern(Kind.ENUM, (), name, value_type)


@stable_name("ivalue.types")
class ClassType(Type):
    """A class, by its qualified name. Whoever defines the class knows its members."""

    __slots__ = ("name",)
    __match_args__ = ("name",)
    name: str

    def __new__(cls, name: str) -> Self:
        return cls._intern(Kind.OBJECT, (), name)


@stable_name("ivalue.types")
class MethodSignature(NamedTuple):
    """What an interface asks of one method. `arguments` leaves out self."""

    name: str
    arguments: tuple[Type, ...]
    result: Type


@stable_name("ivalue.types")
class InterfaceType(Type):
    """Any class that has these `methods`."""

    __slots__ = ("methods", "name")
    __match_args__ = ("name", "methods")
    name: str
    methods: tuple[MethodSignature, ...]

    def __new__(cls, name: str, methods: Iterable[MethodSignature] = ()) -> Self:
        return cls._intern(None, (), name, tuple(methods))


@stable_name("ivalue.types")
class TypeVariable(Type):
    """A placeholder in a schema, such as the `t` of `t[]`."""

    __slots__ = ("name",)
    __match_args__ = ("name",)
    name: str

    def __new__(cls, name: str) -> Self:
        return cls._intern(None, (), name)


TENSOR = TensorType()
NONE = PrimitiveType("NoneType", Kind.NONE)
INT = PrimitiveType("int", Kind.INT)
FLOAT = PrimitiveType("float", Kind.DOUBLE)
COMPLEX = PrimitiveType("complex", Kind.COMPLEX)
BOOL = PrimitiveType("bool", Kind.BOOL)
STR = PrimitiveType("str", Kind.STRING)
BYTES = PrimitiveType("bytes", Kind.BLOB)
DEVICE = PrimitiveType("Device", Kind.DEVICE)
STREAM = PrimitiveType("Stream", Kind.STREAM)
GENERATOR = PrimitiveType("Generator", Kind.GENERATOR)
STORAGE = PrimitiveType("Storage", Kind.STORAGE)
CAPSULE = PrimitiveType("Capsule", Kind.CAPSULE)
OPAQUE = PrimitiveType("PyObject", Kind.OPAQUE)
SCALAR = PrimitiveType("number")
ANY = PrimitiveType("Any")
ANY_LIST = PrimitiveType("AnyListType")
ANY_TUPLE = PrimitiveType("AnyTupleType")
ANY_ENUM = PrimitiveType("AnyEnumType")
ANY_CLASS = PrimitiveType("AnyClassType")
FUNCTION = PrimitiveType("Function")
QUANTIZER = PrimitiveType("Quantizer")
QSCHEME = PrimitiveType("QScheme", Kind.INT)

SYM_INT = PrimitiveType("SymInt", Kind.INT)
SYM_FLOAT = PrimitiveType("SymFloat", Kind.DOUBLE)
SYM_BOOL = PrimitiveType("SymBool", Kind.BOOL)
SCALAR_TYPE = PrimitiveType("ScalarType", Kind.INT)
LAYOUT = PrimitiveType("Layout", Kind.INT)
MEMORY_FORMAT = PrimitiveType("MemoryFormat", Kind.INT)

STANDS_FOR: dict[Type, Type] = {
    SYM_INT: INT,
    SYM_FLOAT: FLOAT,
    SYM_BOOL: BOOL,
    SCALAR_TYPE: INT,
    LAYOUT: INT,
    MEMORY_FORMAT: INT,
}
"""Names that schemas use for values of a plainer type."""

PRIMITIVES = {value.name: value for value in globals().values() if isinstance(value, PrimitiveType)}
