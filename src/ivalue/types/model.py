"""The sorts of type, each with its spellings and its subtypes. Torch's rules hold."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from ivalue.errors import ConversionError
from ivalue.stored import stable_name
from ivalue.types.base import MethodLookup, Style, Type as Type, definition_text, name_text
from ivalue.types.dtypes import DType
from ivalue.types.kinds import Kind

if TYPE_CHECKING:
    from ivalue.types.sizes import Size

CUSTOM_CLASSES = "__torch__.torch.classes."
"""How the name of a class that no archive defines begins."""


@stable_name("ivalue.types")
class PrimitiveType(Type):
    """A type with nothing inside it. Use the constants of this module."""

    __slots__ = ("name",)
    __match_args__ = ("name",)
    name: str

    def __new__(cls, name: str, kind: Kind | None = None) -> Self:
        return cls._intern(kind, (), name)

    def _as_text(self, style: Style) -> str:
        return "Scalar" if self is SCALAR and style == "schema" else self.name

    def _admits(self, sub: Type, methods_of: MethodLookup) -> bool:
        base, sub = STANDS_FOR.get(self, self), STANDS_FOR.get(sub, sub)
        if base is SCALAR:
            return sub in NUMBERS
        return base is sub or isinstance(sub, _FAMILIES.get(base, ()))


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

    def merged(self, other: TensorType) -> TensorType:
        """Return what both types know."""
        shape, mine, theirs = None, self.shape, other.shape
        if mine is not None and theirs is not None and len(mine) == len(theirs):
            shape = tuple(a if a == b else None for a, b in zip(mine, theirs, strict=True))
        return TensorType(
            self.dtype if self.dtype is other.dtype else None,
            shape,
            self.strides if self.strides == other.strides else None,
            self.requires_grad if self.requires_grad == other.requires_grad else None,
            self.device if self.device == other.device else None,
        )

    def _admits(self, sub: Type, methods_of: MethodLookup) -> bool:
        return isinstance(sub, TensorType) and sub.merged(self) is self

    def _as_text(self, style: Style) -> str:
        if style == "annotation":
            return "Tensor"
        name = "" if self.dtype is None else self.dtype.scalar_name
        if self.shape is None:
            return name + "Tensor"
        details = ["*" if size is None else str(size) for size in self.shape]
        if self.strides:
            details.append(f"strides={list(self.strides)}")
        if self.requires_grad is not None:
            details.append(f"requires_grad={self.requires_grad:d}")
        if self.device is not None:
            details.append(f"device={self.device}")
        return f"{name or 'Tensor'}({', '.join(details)})"


class _Invariant(Type):
    """Base of the mutable containers, whose parts must be of the very types that are expected."""

    __slots__ = ()

    def _admits(self, sub: Type, methods_of: MethodLookup) -> bool:
        return _have_same_values(sub, self)


@stable_name("ivalue.types")
class ListType(_Invariant):
    """A list. A `size`, as in `int[2]`, lets one number stand for that many equal items."""

    __slots__ = ("item", "size")
    __match_args__ = ("item", "size")
    item: Type
    size: int | None

    def __new__(cls, item: Type, size: int | None = None) -> Self:
        return cls._intern(Kind.LIST, (item,), item, size)

    def _as_text(self, style: Style) -> str:
        item = self.item._as_text(style)
        if self.size is not None:
            return f"{item}[{self.size}]"
        return f"{item}[]" if style == "schema" else f"List[{item}]"


@stable_name("ivalue.types")
class DictType(_Invariant):
    """A dict that keeps the order of insertion."""

    __slots__ = ("key", "value")
    __match_args__ = ("key", "value")
    key: Type
    value: Type
    spelling = "Dict"

    def __new__(cls, key: Type, value: Type) -> Self:
        return cls._intern(Kind.DICT, (key, value), key, value)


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

    def _admits(self, sub: Type, methods_of: MethodLookup) -> bool:
        return (
            isinstance(sub, TupleType)
            and self.fields in (None, sub.fields)
            and len(sub.items) == len(self.items)
            and all(a._fits(b, methods_of) for a, b in zip(sub.items, self.items, strict=True))
        )

    def _as_text(self, style: Style) -> str:
        if self.name is None:
            parts = self._parts_text(style)
            return f"({parts})" if style == "schema" else f"Tuple[{parts or '()'}]"
        pairs = zip(self.fields or (), self.items, strict=True)
        fields = (f"{name_text(field)}: {item.exact_str}" for field, item in pairs)
        return definition_text("NamedTuple", self.name, fields) if style == "exact" else self.name


class WrapperType(Type):
    """Base of the types that wrap one `item` type."""

    __slots__ = ("item",)
    __match_args__ = ("item",)
    item: Type
    value_kind: ClassVar[Kind | None] = None

    def __new__(cls, item: Type) -> Self:
        return cls._intern(cls.value_kind, (item,), item)

    def _admits(self, sub: Type, methods_of: MethodLookup) -> bool:
        return type(sub) is type(self) and sub.parts[0]._fits(self.item, methods_of)


class ChoiceType(Type):
    """Base of the types whose values are those of their `members`."""

    __slots__ = ()
    if TYPE_CHECKING:

        @property
        def members(self) -> tuple[Type, ...]: ...

    def _fits(self, base: Type, methods_of: MethodLookup) -> bool:
        return self is base or all(member._fits(base, methods_of) for member in self.members)

    def _admits(self, sub: Type, methods_of: MethodLookup) -> bool:
        return any(sub._fits(member, methods_of) for member in self.members)


@stable_name("ivalue.types")
class OptionalType(ChoiceType, WrapperType):
    """`item` or None. Build it with `optional`, which gives nested forms their one spelling."""

    __slots__ = ()
    spelling = "Optional"

    @property
    def members(self) -> tuple[Type, ...]:
        return self.item, NONE

    def _as_text(self, style: Style) -> str:
        return f"{self.item.schema_str}?" if style == "schema" else super()._as_text(style)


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
class RRefType(_Invariant, WrapperType):
    """A reference to a value in another process. It occurs in schemas only."""

    __slots__ = ()
    spelling = "RRef"


@stable_name("ivalue.types")
class UnionType(ChoiceType):
    """Any one of `members`. Build it with `union`, which flattens and orders them."""

    __slots__ = ("members",)
    __match_args__ = ("members",)
    members: tuple[Type, ...]
    spelling = "Union"

    def __new__(cls, members: tuple[Type, ...]) -> Self:
        return cls._intern(None, members, members)


@stable_name("ivalue.types")
class EnumType(Type):
    """An enum, by its qualified name and the type that all its values have."""

    __slots__ = ("name", "value_type")
    __match_args__ = ("name", "value_type")
    name: str
    value_type: Type

    def __new__(cls, name: str, value_type: Type) -> Self:
        return cls._intern(Kind.ENUM, (), name, value_type)

    def _as_text(self, style: Style) -> str:
        if style == "exact":
            return definition_text("Enum", self.name, [self.value_type.exact_str])
        return f"Enum<{self.name}>" if style == "schema" else self.name


@stable_name("ivalue.types")
class ClassType(Type):
    """A class, by its qualified name. Whoever defines the class knows its members."""

    __slots__ = ("name",)
    __match_args__ = ("name",)
    name: str

    def __new__(cls, name: str) -> Self:
        return cls._intern(Kind.OBJECT, (), name)

    def _as_text(self, style: Style) -> str:
        name = self.name
        is_plain = style != "exact" or (name.startswith("__torch__.") and name_text(name) == name)
        return name if is_plain else definition_text("Class", name, ())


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

    def is_implemented_by(self, methods: Iterable[MethodSignature]) -> bool:
        """Whether `methods` accept at least, and return at most, what it declares."""
        offered = {method.name: method for method in methods}
        return all(
            (method := offered.get(needed.name)) is not None
            and TupleType(needed.arguments).is_subtype_of(TupleType(method.arguments))
            and method.result.is_subtype_of(needed.result)
            for needed in self.methods
        )

    def _admits(self, sub: Type, methods_of: MethodLookup) -> bool:
        if isinstance(sub, ClassType) and methods_of is not None:
            return self.is_implemented_by(methods_of(sub))
        return isinstance(sub, InterfaceType) and self.is_implemented_by(sub.methods)

    def _as_text(self, style: Style) -> str:
        signatures = (
            f"{name_text(name)}({', '.join(it.exact_str for it in takes)}) -> {gives.exact_str}"
            for name, takes, gives in self.methods
        )
        return (
            definition_text("Interface", self.name, signatures) if style == "exact" else self.name
        )


@stable_name("ivalue.types")
class TypeVariable(Type):
    """A placeholder in a schema, such as the `t` of `t[]`."""

    __slots__ = ("name",)
    __match_args__ = ("name",)
    name: str

    def __new__(cls, name: str) -> Self:
        return cls._intern(None, (), name)

    def _as_text(self, style: Style) -> str:
        return self.name


def _have_same_values(a: Type, b: Type) -> bool:
    """Whether two types differ at most in list sizes, tensor details and schema-only names."""
    if STANDS_FOR.get(a, a) is STANDS_FOR.get(b, b):
        return True
    if type(a) is not type(b) or len(a.parts) != len(b.parts):
        return False
    if isinstance(a, UnionType):  # such details can change the order of its members
        return all(any(_have_same_values(it, other) for other in b.parts) for it in a.parts)
    if isinstance(a, TupleType) and TupleType(b.parts, a.name, a.fields) is not b:
        return False
    return all(map(_have_same_values, a.parts, b.parts)) if a.parts else isinstance(a, TensorType)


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
NUMBERS: tuple[Type, ...] = (INT, FLOAT, COMPLEX)
"""What a Scalar may be."""
_FAMILIES: dict[Type, type[Type]] = {
    ANY: Type,
    ANY_LIST: ListType,
    ANY_TUPLE: TupleType,
    ANY_ENUM: EnumType,
    ANY_CLASS: ClassType,
}
