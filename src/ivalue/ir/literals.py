"""The text of attributes and types inside a graph's text, in both directions."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ivalue import limits
from ivalue.errors import ConversionError
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.bridge import is_torch_tensor, to_numpy
from ivalue.types import model
from ivalue.types.dtypes import BY_SCALAR_NAME, DType
from ivalue.types.lexer import Lexer, quote
from ivalue.types.model import (
    ClassType,
    EnumType,
    InterfaceType,
    ListType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
)
from ivalue.types.parsing import TypeParser
from ivalue.types.relations import alternatives, with_parts
from ivalue.values.objects import Box, EnumValue
from ivalue.values.printing import float_text

_MOST_PRINTED_ELEMENTS = 10
_LONGEST_LITERAL = 100_000
_REAL = r"(?:[0-9]+\.?[0-9]*(?:[eE][-+]?[0-9]+)?|inf|nan)"
_NUMBER = re.compile(rf"(-?{_REAL})(?:([-+]{_REAL})?(j))?(?![\w.])")
_ELIDED = re.compile(r"\[<Tensors>\]|object\([^()\n]{0,200}\)|<[\w. ]{1,200}>")
_SCALAR_TENSOR = re.compile(r"\{([^{}\n:]{1,80})\}")
_DENSE_TENSOR = re.compile(
    r"([^\[\]\n\"%]{0,2000}+)\[ \w*?([A-Z][a-z]\w*)Type\{([0-9,]{0,200})\} \]"
)
_TENSOR_HEADINGS = re.compile(r"\([0-9,]+\.,\.\) =|Columns [0-9]+ to [0-9]+")
# Torch writes a byte above 127 as three negative octal digits, which are the characters below "0".
_SIGNED_OCTAL = re.compile(r"\\(?:(?!000)([-./0][)-0]{2})|.)", re.DOTALL)


class Elided(NamedTuple):
    """A constant whose content the text leaves out, such as a large tensor. It cannot be run."""

    text: str


@lru_cache(maxsize=1024)
def type_text(printed: Type) -> str:
    """Spell a type as graphs do."""
    return _as_in_graphs(printed).schema_str


def _as_in_graphs(printed: Type) -> Type:
    """Replace what graphs spell differently from schemas by a variable named with that text."""
    match printed:
        case TupleType(items, str(), tuple(fields)):
            pairs = zip(map(name_text, fields), map(type_text, items), strict=True)
            return TypeVariable(f"NamedTuple({', '.join(map(' : '.join, pairs))})")
        case ClassType(name) | InterfaceType(name) if "." not in name or name_text(name) != name:
            return TypeVariable(printed.exact_str)
        case EnumType(name):
            return TypeVariable(f"Enum<{name_text(name)}>")
        case model.FutureType(item) | model.AwaitType(item):
            return TypeVariable(f"{printed.spelling}[{type_text(item)}]")
        case model.UnionType(members):
            return TypeVariable(f"Union({', '.join(map(type_text, members))})")
    return with_parts(printed, [_as_in_graphs(part) for part in printed.parts])


def name_text(name: str) -> str:
    """Return a dotted name as it is, and any other text in quotes."""
    return name if name.isascii() and all(map(str.isidentifier, name.split("."))) else quote(name)


class GraphTypeParser(TypeParser):
    """Also reads named tuples as graphs spell them, with their fields but no name."""

    def _atom(self) -> Type:
        lexer = self.lexer
        if not lexer.source.startswith("NamedTuple(", lexer.start):
            return super()._atom()
        lexer.seek(lexer.end + 1)
        pairs = lexer.separated(self._field, ")")
        return TupleType([item for _, item in pairs], "NamedTuple", [name for name, _ in pairs])


def literal_text(value: Any) -> str:
    """Spell the value of an attribute."""
    if isinstance(value, Box):
        is_tensors = isinstance(value._type, ListType) and isinstance(value._type.item, TensorType)
        if is_tensors and isinstance(value._payload, list) and value._payload:
            return "[<Tensors>]"
        return _payload_text(value._payload, [_LONGEST_LITERAL], 0)
    if isinstance(value, list) and value and is_tensor(value[0]):
        return "[<Tensors>]"
    return _payload_text(int(value) if isinstance(value, bool) else value, [math.inf], 0)


def _payload_text(value: Any, items_left: list[float], depth: int) -> str:
    def inner(item: Any) -> str:
        return _payload_text(item, items_left, depth + 1)

    items_left[0] -= 1
    match value:
        case Elided(text):
            return text
        case list() | tuple() | dict() if len(value) > items_left[0] or depth > 32:
            return "<too large to print>"
        case None | bool() | int():
            return repr(value)
        case float():
            return float_text(value)
        case complex():
            return f"{float_text(value.real)}+{float_text(value.imag)}j".replace("+-", "-")
        case str():
            return quote(value)
        case Type():
            return type_text(value)
        case list():
            return f"[{', '.join(map(inner, value))}]"
        case tuple():
            return f"({', '.join(map(inner, value))}{',' * (len(value) == 1)})"
        case dict():
            return "{" + ", ".join(f"{inner(k)}: {inner(v)}" for k, v in value.items()) + "}"
        case EnumValue():
            return name_text(f"{value.type.name}.{value.name}")
    if is_tensor(value):
        return _tensor_text(value) if depth == 0 else "<Tensor>"
    name = type(value).__name__
    return (
        quote(str(value))
        if name.lower() == "device"
        else f"<{re.sub(r'[^0-9A-Za-z_]', '_', name)}>"
    )


def _tensor_text(tensor: Any) -> str:
    is_dense = isinstance(tensor, np.ndarray) or (
        is_torch_tensor(tensor) and str(tensor.layout) == "torch.strided" and not tensor.is_meta
    )
    if not is_dense or math.prod(tensor.shape) > _MOST_PRINTED_ELEMENTS:
        return "<Tensor>"
    dtype = dtype_of(tensor)
    if dtype.category not in ("bool", "int", "float"):
        return "<Tensor>"
    array = to_numpy(tensor)
    items = [
        repr(float(x) if dtype.category == "float" else int(x)).removesuffix(".0")
        for x in array.flat
    ]
    if not array.ndim:
        # The dtype of a bare number is read from its spelling.
        return (
            f"{{{items[0]}{'.0' * (dtype.category == 'float' and items[0].lstrip('-').isdigit())}}}"
        )
    sizes = ",".join(map(str, array.shape))
    return "".join(f" {item} " for item in items) + f"[ CPU{dtype.scalar_name}Type{{{sizes}}} ]"


class LiteralParser:
    """Reads one attribute's value at the lexer's position."""

    def __init__(self, lexer: Lexer, types: TypeParser) -> None:
        self._lexer, self._types = lexer, types

    def parse(self, expected: Type = model.ANY, depth: int = 0) -> Any:
        """Read a value. `expected` tells tensors, enums and floats from what they look like."""
        lexer = self._lexer
        limits.current().check("type_depth", depth, "the nesting of a constant")
        expected = (
            alternatives(expected)[0] if isinstance(expected, model.OptionalType) else expected
        )
        if lexer.kind == "string":
            return self._string()
        if elided := self._match(_ELIDED):
            return Elided(elided[0])
        if (tensor := self._tensor(expected, depth)) is not None:
            return tensor
        if number := self._match(_NUMBER):
            return self._number(number, expected)
        if lexer.text in ("None", "True", "False"):
            return {"None": None, "True": True, "False": False}[lexer.advance()]
        if lexer.text in ("[", "(", "{"):
            return self._container(expected, depth + 1)
        if lexer.accept("annotate"):
            lexer.expect("(")
            annotated = self._types.parse()
            lexer.expect(",")
            value = self.parse(annotated, depth + 1)
            lexer.expect(")")
            return value
        if isinstance(expected, EnumType):
            return EnumValue(expected, lexer.dotted_name().rpartition(".")[2], Elided("<value>"))
        if expected is model.ANY:
            return self._types.parse()
        return self._constructor_call(expected, depth)

    def _constructor_call(self, expected: Type, depth: int) -> Any:
        """Read a device or generator in a container, which torch prints bare or as a call."""
        lexer, start = self._lexer, self._lexer.start
        name = lexer.dotted_name("a constant")
        if name == "torch.device" and lexer.accept("("):
            device = self.parse(model.STR, depth + 1)
            lexer.expect(")")
            return device
        if expected is model.DEVICE:
            return name + (f":{lexer.integer()}" if lexer.accept(":") else "")
        raise lexer.error(f"expected a constant of type {expected}", start)

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._lexer.source, self._lexer.start)
        if match:
            self._lexer.seek(match.end())
        return match

    def _string(self) -> str:
        def unsigned(escape: re.Match[str]) -> str:
            if escape[1] is None:
                return escape[0]
            high, middle, low = (ord(digit) - ord("0") for digit in escape[1])
            return f"\\{(high * 64 + middle * 8 + low) % 256:03o}"

        repaired = _SIGNED_OCTAL.sub(unsigned, self._lexer.text)
        if repaired == self._lexer.text:
            return self._lexer.string()
        self._lexer.advance()
        return Lexer(repaired).string()

    def _number(self, number: re.Match[str], expected: Type) -> complex:
        first, imaginary, is_complex = number.groups()
        if is_complex:
            return (
                complex(float(first), float(imaginary)) if imaginary else complex(0, float(first))
            )
        if expected is model.FLOAT or not first.lstrip("-").isdigit():
            return float(first)
        if len(first) > 21 or not -(2**63) <= int(first) < 2**64:
            raise self._lexer.error("expected an integer of 64 bits", number.start())
        return int(first)

    def _container(self, expected: Type, depth: int) -> Any:
        lexer, parts = self._lexer, expected.parts
        opening = lexer.advance()

        def part(at: int) -> Type:
            return parts[at] if at < len(parts) else model.ANY

        def entry() -> tuple[Any, Any]:
            start, key = lexer.start, self.parse(part(0), depth)
            if not isinstance(key, int | float | complex | str):
                raise lexer.error("expected a number or string as a key", start)
            lexer.expect(":")
            return key, self.parse(part(1), depth)

        if opening == "{":
            return dict(lexer.separated(entry, "}"))
        if opening == "[":
            return lexer.separated(lambda: self.parse(part(0), depth), "]")
        remaining = iter(parts)
        return tuple(lexer.separated(lambda: self.parse(next(remaining, model.ANY), depth), ")"))

    def _tensor(self, expected: Type, depth: int) -> Any:
        """Read `{2.5}` or `1  2 [ CPUFloatType{2} ]`; return None if neither is there."""
        if not (isinstance(expected, TensorType) or (expected is model.ANY and not depth)):
            return None
        start = self._lexer.start
        dtype = expected.dtype if isinstance(expected, TensorType) else None
        if scalar := self._match(_SCALAR_TENSOR):
            body, sizes = scalar[1], ""
            dtype = dtype or (DType.int64 if body.lstrip("-").isdigit() else DType.float64)
        elif dense := self._match(_DENSE_TENSOR):
            body, sizes, dtype = dense[1], dense[3], BY_SCALAR_NAME.get(dense[2])
        else:
            return None
        try:
            return _array(body, sizes, dtype)
        except (ValueError, OverflowError):
            raise self._lexer.error("expected the elements of a tensor", start) from None


def _array(body: str, sizes: str, dtype: DType | None) -> Any:
    if dtype is None or dtype.category not in ("bool", "int", "float"):
        raise ConversionError("no tensor of this dtype is printed in full")
    scale, _, items = _TENSOR_HEADINGS.sub(" ", body).rpartition("*")
    words = items.replace("True", "1").replace("False", "0").split()
    is_exact = not scale and dtype.category == "int" and all(w.lstrip("-").isdigit() for w in words)
    numbers = [int(word) if is_exact else float(word) * float(scale or 1) for word in words]
    with np.errstate(all="ignore"):
        array = np.array(numbers, dtype.numpy).reshape([int(n) for n in sizes.split(",") if n])
    array.flags.writeable = False
    return array
