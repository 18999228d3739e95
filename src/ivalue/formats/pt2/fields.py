"""Read the fields of a program's JSON: its unions, its enums and the layouts of its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ivalue.errors import Error, FormatError, brief, describe
from ivalue.tensors.devices import Device
from ivalue.types.dtypes import DType, Layout, MemoryFormat

T = TypeVar("T")
Json = dict[str, Any]

# The JSON numbers these in its own way.
_FIRST_DTYPES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool "
    "bfloat16"
)
_LATER_DTYPES = (
    "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu uint32 uint64"
)
_LAYOUTS = "sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc _mkldnn strided"
_MEMORY_FORMATS = "contiguous_format channels_last channels_last_3d preserve_format"
DTYPES = {
    number: DType[name]
    for first, names in ((1, _FIRST_DTYPES), (28, _LATER_DTYPES))
    for number, name in enumerate(names.split(), first)
}
LAYOUTS = {number: Layout[name] for number, name in enumerate(_LAYOUTS.split(), 1)}
MEMORY_FORMATS = {at: MemoryFormat[name] for at, name in enumerate(_MEMORY_FORMATS.split(), 1)}


@contextmanager
def well_formed(what: str) -> Iterator[None]:
    """Report a field that is absent or of another kind, so that readers need not test each."""
    try:
        yield
    except Error:
        raise
    except KeyError as error:
        raise FormatError(f"{what} is damaged: it lacks {brief(error.args[0])}") from None
    except RecursionError:
        raise FormatError(f"{what} nests too deeply") from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise FormatError(f"{what} is damaged: {str(error)[:200]}") from None


def expect(value: Any, cls: type[T]) -> T:
    """Return a field that has to be of exactly this class."""
    if type(value) is not cls or (isinstance(value, int) and value.bit_length() > 64):
        raise FormatError(f"expected a field of type {cls.__name__}, got {describe(value)}")
    return value


def choice(union: Json) -> tuple[str, Any]:
    """Return the one key of a union, and its value."""
    if len(union) != 1:
        raise FormatError(f"expected a union with one key, got {brief(list(union))}")
    (entry,) = union.items()
    return entry


def member_of(table: dict[int, T], number: Any, what: str) -> T:
    if expect(number, int) not in table:
        raise FormatError(f"the {what} number {number} is not known")
    return table[number]


def device_of(field: Json) -> Device:
    index = field.get("index")
    return Device(expect(field["type"], str), None if index is None else expect(index, int))


def graphs_in(graph: Json) -> Iterator[Json]:
    """Yield a graph and all those inside it."""
    pending = [graph]
    while pending:
        yield (graph := pending.pop())
        for node in graph["nodes"]:
            if not node["target"].startswith("torch.ops.aten."):
                arguments = (each["arg"] for each in node["inputs"])
                pending += [it["as_graph"]["graph"] for it in arguments if "as_graph" in it]
