"""Read types from text. One grammar takes the spellings of annotations, schemas and graphs."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache

from ivalue import limits
from ivalue.errors import ConversionError, describe
from ivalue.types import model
from ivalue.types.dtypes import BY_SCALAR_NAME, DType
from ivalue.types.lexer import Lexer
from ivalue.types.model import (
    AwaitType,
    ClassType,
    DictType,
    EnumType,
    FutureType,
    InterfaceType,
    ListType,
    MethodSignature,
    RRefType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
)
from ivalue.types.relations import optional, union
from ivalue.types.size_parsing import read_size
from ivalue.types.sizes import Size

_NAMED: dict[str, Type] = {
    **model.PRIMITIVES,
    "Tensor": model.TENSOR,
    "torch.Tensor": model.TENSOR,
    "Scalar": model.SCALAR,
    "None": model.NONE,
    "torch.device": model.DEVICE,
    "DeviceIndex": model.INT,
    "Dimname": model.STR,
}
_GENERIC: dict[str, tuple[int | None, Callable[..., Type]]] = {
    "List": (1, ListType),
    "Dict": (2, DictType),
    "Tuple": (None, lambda *items: TupleType(items)),
    "Optional": (1, optional),
    "Union": (None, union),
    "Future": (1, FutureType),
    "Await": (1, AwaitType),
    "RRef": (1, RRefType),
}
_GENERIC |= {name.lower(): _GENERIC[name] for name in ("List", "Dict", "Tuple")}
_BROADCASTING = re.compile(r"BroadcastingList([0-9]{1,3})")
_CLOSERS = {"[": "]", "(": ")"}
_MAX_LIST_SIZE = 1024

Resolver = Callable[[str], Type | None]


def parse_type(text: str, resolve: Resolver | None = None) -> Type:
    """Parse `Dict[str, Optional[Tensor]]` or `Dict(str, Tensor?)`.

    A dotted name is a class, unless `resolve` returns another type for it.
    """
    if not isinstance(text, str):
        raise ConversionError(f"expected the text of a type, got {describe(text)}")
    if resolve is None and len(text) < 256:
        return _parse_short(text)
    return TypeParser(Lexer(text), resolve).parse_whole()


@lru_cache(maxsize=1024)
def _parse_short(text: str) -> Type:
    return TypeParser(Lexer(text)).parse_whole()


class TypeParser:
    """Reads one type at the lexer's position; the parsers of schemas and graphs build on it."""

    def __init__(self, lexer: Lexer, resolve: Resolver | None = None) -> None:
        self.lexer = lexer
        self._resolve = resolve
        self._depth = 0
        self._limits = limits.current()

    def parse_whole(self) -> Type:
        parsed = self.parse()
        self.lexer.expect_end()
        return parsed

    def parse(self) -> Type:
        lexer = self.lexer
        self._depth += 1
        if self._depth > self._limits.type_depth:
            raise self._limits.exceeded("type_depth", "the nesting of a type")
        start = lexer.start
        try:
            parsed = self._atom()
        except ConversionError as error:
            raise lexer.error(str(error), start) from None
        while True:
            self.after_part(parsed)
            if lexer.text not in ("?", "[", "|"):
                self._depth -= 1
                return parsed
            suffix = lexer.advance()
            if suffix == "[":
                parsed = ListType(parsed, None if lexer.text == "]" else self._list_size())
                lexer.expect("]")
            else:
                parsed = optional(parsed) if suffix == "?" else union(parsed, self.parse())

    def after_part(self, parsed: Type) -> None:
        """Called after a type and after each of its suffixes, where schemas put alias sets."""

    def _list_size(self) -> int:
        start, size = self.lexer.start, self.lexer.integer()
        if not 0 <= size <= _MAX_LIST_SIZE:
            raise self.lexer.error(f"a list's size must be 0 to {_MAX_LIST_SIZE}", start)
        return size

    def _atom(self) -> Type:
        lexer = self.lexer
        if lexer.accept("("):
            return TupleType(lexer.separated(self.parse, ")"))
        start = lexer.start
        name = lexer.dotted_name("a type").removeprefix("typing.")
        if name in _NAMED and lexer.text != "(":
            return _NAMED[name]
        if name in _GENERIC and lexer.text in _CLOSERS:
            return self._generic(name, start)
        if name in ("NamedTuple", "Enum", "Interface", "Class") and lexer.accept("<"):
            return self._defined(name)
        if (sized := _BROADCASTING.fullmatch(name)) and lexer.accept("["):
            item = self.parse()
            lexer.expect("]")
            return ListType(item, int(sized[1]))
        if name in BY_SCALAR_NAME or name == "Tensor":
            return self._tensor(BY_SCALAR_NAME.get(name))
        if name.endswith("Tensor") and name.removesuffix("Tensor") in BY_SCALAR_NAME:
            return self._tensor(BY_SCALAR_NAME[name.removesuffix("Tensor")])
        return _NAMED.get(name) or self._user_type(name, start)

    def _user_type(self, name: str, start: int) -> Type:
        if self._resolve is not None and (resolved := self._resolve(name)) is not None:
            return resolved
        if "." in name:
            return ClassType(name)
        if name[0].islower() and name not in _GENERIC:
            return TypeVariable(name)
        raise self.lexer.error(f"unknown type {name[:80]!r}", start)

    def _generic(self, name: str, start: int) -> Type:
        lexer = self.lexer
        count, build = _GENERIC[name]
        close = _CLOSERS[lexer.advance()]
        is_empty_tuple = lexer.source.startswith("()]", lexer.start) and name.lower() == "tuple"
        parts = lexer.separated(self.parse, close)
        if count is not None and len(parts) != count:
            raise lexer.error(f"expected {count} type(s) in {name}, got {len(parts)}", start)
        return build() if is_empty_tuple else build(*parts)

    def _defined(self, sort: str) -> Type:
        """Read the rest of `Enum<name: int>`, `NamedTuple<name: x: int>` and their kin."""
        lexer = self.lexer
        name = self._name()
        detailed = sort != "Class" and lexer.accept(":")
        if sort == "NamedTuple":
            pairs = lexer.separated(self._field, ">")
            return TupleType([item for _, item in pairs], name, [field for field, _ in pairs])
        if sort == "Interface":
            return InterfaceType(name, lexer.separated(self._method, ">"))
        value_type = self.parse() if detailed else None
        lexer.expect(">")
        if sort == "Class":
            return ClassType(name)
        known = self._resolve(name) if self._resolve and not detailed else None
        return known or EnumType(name, value_type or model.ANY)

    def _name(self) -> str:
        return self.lexer.string() if self.lexer.kind == "string" else self.lexer.dotted_name()

    def _field(self) -> tuple[str, Type]:
        name = self._name()
        self.lexer.expect(":")
        return name, self.parse()

    def _method(self) -> MethodSignature:
        name = self._name()
        self.lexer.expect("(")
        arguments = self.lexer.separated(self.parse, ")")
        self.lexer.expect("->")
        return MethodSignature(name, tuple(arguments), self.parse())

    def _tensor(self, dtype: DType | None) -> Type:
        """Read what graphs add to a tensor: `(2, *, n + 1, strides=[3, 1], requires_grad=0)`."""
        lexer = self.lexer
        if not lexer.accept("("):
            return TensorType(dtype)
        shape: list[Size | None] = []
        strides = requires_grad = device = None

        def detail() -> None:
            nonlocal strides, requires_grad, device
            if lexer.accept("*"):
                shape.append(None)
            elif lexer.accept("SS"):  # torch's symbols do not outlive its process
                lexer.expect("(")
                lexer.separated(lexer.integer, ")")
                shape.append(None)
            elif lexer.text not in ("strides", "requires_grad", "device"):
                size = read_size(lexer)
                shape.append(None if str(size) == "*" else size)
            else:
                key = lexer.advance()
                lexer.expect("=")
                if key == "strides":
                    lexer.expect("[")
                    strides = tuple(lexer.separated(lexer.integer, "]"))
                elif key == "requires_grad":
                    requires_grad = bool(lexer.integer())
                else:
                    device = lexer.take("name", "a device")
                    device += f":{lexer.integer()}" if lexer.accept(":") else ""

        lexer.separated(detail, ")")
        return TensorType(dtype, tuple(shape), strides, requires_grad, device)
