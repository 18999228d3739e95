"""TorchScript's built-ins on strings.

A string there is bytes: lengths and indices count UTF-8 bytes, and only ASCII letters have a
case. A byte cut out of a longer character is held as a lone surrogate until it is joined again.
"""

from __future__ import annotations

import operator
import re
from typing import Any

from ivalue.errors import OperatorError, brief
from ivalue.kernels.builtins.numbers import builtin
from ivalue.operators.kernel_table import Function
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import Array, array_dtype
from ivalue.tensors.dlpack import transient_array
from ivalue.tensors.torch_records import as_record
from ivalue.types.model import ANY
from ivalue.values.printing import value_text

_LONGEST_TEXT = 1 << 24
_MOST_ELEMENTS = 1000


def _encoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_encoded, value))
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def _decoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_decoded, value))
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def _on_bytes(name: str, function: Function, overloads: str = "-") -> None:
    builtin(name, overloads)(lambda *arguments: _decoded(function(*map(_encoded, arguments))))


def _within(method: Function) -> Function:
    """Adapt a search whose negative `end` counts from one past the end, so that -1 is all."""

    def run(text: bytes, part: bytes, start: int, end: int) -> Any:
        return method(text, part, start, max(0, len(text) + end + 1) if end < 0 else end)

    return run


def _character(text: bytes, index: int) -> bytes:
    if not -len(text) <= index < len(text):
        raise OperatorError(f"string index {index} is out of range for length {len(text)}")
    return bytes([text[index]])


def _chr(code: int) -> str:
    if not 0 <= code < 128:
        raise OperatorError(f"chr() takes 0 to 127, got {code}")
    return chr(code)


for _name in ("lower", "upper", "swapcase", "capitalize", "title", "zfill", "expandtabs"):
    _on_bytes(_name, getattr(bytes, _name))
for _name in ("strip", "lstrip", "rstrip", "splitlines"):
    _on_bytes(_name, getattr(bytes, _name))
for _name in ("center", "ljust", "rjust", "replace", "partition", "rpartition", "rsplit", "join"):
    _on_bytes(_name, getattr(bytes, _name))
for _name in ("isalnum", "isalpha", "isdigit", "isspace", "islower", "isupper", "istitle"):
    _on_bytes(_name, getattr(bytes, _name))
for _name in ("find", "rfind", "rindex", "count", "startswith", "endswith"):
    _on_bytes(_name, _within(getattr(bytes, _name)))
for _name in ("add", "lt", "le", "gt", "ge"):
    _on_bytes(_name, getattr(operator, _name), "str")
_on_bytes("index", _within(bytes.index), "str")
_on_bytes("isdecimal", bytes.isdigit)
_on_bytes("isnumeric", bytes.isdigit)
_on_bytes("split", bytes.split, "str")
_on_bytes("len", len, "str")
_on_bytes("ord", ord)
_on_bytes("list", lambda text: [bytes([byte]) for byte in text])
_on_bytes("slice", lambda text, start, end, step: text[start:end:step], "str")
_on_bytes("__getitem__", _character, "str")
_on_bytes("prim::StringIndex", _character)
builtin("eq", "str")(operator.eq)
builtin("ne", "str")(operator.ne)
builtin("isidentifier")(lambda text: text.isascii() and text.isidentifier())
builtin("isprintable")(lambda text: text.isascii() and text.isprintable())
builtin("chr")(_chr)
builtin("bin")(bin)
builtin("oct")(oct)
builtin("hex")(hex)


def _tensor_text(array: Array) -> str:
    """Lay a tensor out much as libtorch does: its rows, then its dtype and shape."""
    dtype, items = array_dtype(array), tuple(array.flat[:_MOST_ELEMENTS].tolist())
    place = {"float": " %.5g", "bool": " %d"}.get(dtype.category, " %s")
    width = array.shape[-1] if array.ndim > 1 and items else 1
    rows, rest = divmod(len(items), width)
    layout = (place * min(width, len(items)) + "\n") * rows + place * rest
    ellipsis = " ...\n" * (array.size > _MOST_ELEMENTS)
    shape = ",".join(map(str, array.shape))
    return f"{layout % items}{ellipsis}[ CPU{dtype.scalar_name}Type{{{shape}}} ]"


@builtin("str")
def display_text(value: Any) -> str:
    """Format a value as TorchScript's `str` and `print` do."""
    if is_tensor(value) and as_record(value) is None:
        return _tensor_text(transient_array(value))
    return value_text(ANY, value, literal=False, longest=_LONGEST_TEXT)


@builtin("format")
def _format(template: str, *values: Any) -> str:
    first, *rest = template.split("{}")
    if len(rest) > len(values):
        raise OperatorError(f"too few arguments for the format string {brief(template)}")
    return first + "".join(map(operator.add, map(display_text, values), rest))


@builtin("percentFormat")
def _percent_format(template: str, *values: Any) -> str:
    is_packed = len(values) == 1 and isinstance(values[0], tuple)  # as archives pass several
    pending = list(reversed(values[0] if is_packed else values))

    def fill(match: re.Match[str]) -> str:
        code = match[1]
        if code == "%":
            return "%"
        if not pending:
            raise OperatorError(f"too few arguments for the format string {brief(template)}")
        value = pending.pop()
        if code == "s":
            return display_text(value)
        if not code or code not in "dieEfFc":
            raise OperatorError(f"the specifier %{code} is not supported in format strings")
        return str(operator.mod("%" + code, value))

    text = re.sub(r"%(.?)", fill, template, flags=re.DOTALL)
    if pending:
        raise OperatorError(f"too many arguments for the format string {brief(template)}")
    return text
