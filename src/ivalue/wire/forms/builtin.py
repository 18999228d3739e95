"""Forms of Python's own numbers, strings and containers."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import UnsupportedValueError, WireError, brief, describe
from ivalue.tensors.bridge import Array
from ivalue.tensors.exported_buffers import LARGE_BYTES
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import IdentityDict
from ivalue.wire.array_writing import Elements
from ivalue.wire.forms.table import (
    OPTIONAL_DICT,
    OPTIONAL_INT,
    Parts,
    Receiver,
    builds,
    harmless,
    one_run,
    reads,
    takes,
)

_COLLECTIONS: dict[type, str] = {list: "list", tuple: "tuple", set: "set", frozenset: "frozenset"}
_MAPPINGS: dict[type, str] = {dict: "dict", IdentityDict: "identity_dict", Counter: "counter"}
# The classes that may travel as values, as the factory of a defaultdict does.
_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        *(bool, int, float, complex, str, bytes, bytearray, object, slice, range),
        *(list, tuple, set, frozenset, dict, OrderedDict, Counter, defaultdict, deque),
    )
}


def _filled(receiver: Receiver, mapping: Any, rest: list[Any]) -> Any:
    keys = rest[::2]
    if not receiver.budget.check_all(keys):  # torch's tensors can be keys, and arrays cannot
        mapping = IdentityDict()
    if len(rest) % 2:
        raise WireError("expected keys, each followed by a value")
    receiver.budget.fill(mapping, keys, rest[1::2])
    return mapping


@reads("value")
def _value(receiver: Receiver, record: list[Any]) -> Any:
    _, value = record
    return value


@takes(int)
def take_int(number: int) -> Parts:
    limits.current().check("integer_bits", number.bit_length(), "an integer")
    return Parts("int", [number.to_bytes(number.bit_length() // 8 + 1, signed=True)])


@builds("int", bytes)
def _int(receiver: Receiver, data: bytes) -> int:
    number = int.from_bytes(data, signed=True)
    limits.current().check("integer_bits", number.bit_length(), "an integer")
    return number


@takes(complex)
def _take_complex(number: complex) -> Parts:
    return Parts("complex", [number.real, number.imag])


@builds("complex", float, float)
def _complex(receiver: Receiver, real: float, imaginary: float) -> complex:
    return complex(real, imaginary)


@takes(str)
def _take_str(text: str) -> Parts:
    return Parts("str", [text.encode(errors="surrogatepass")])


@builds("str", bytes)
def _str(receiver: Receiver, data: bytes) -> str:
    return data.decode(errors="surrogatepass")


@takes(bytes, bytearray)
def _take_bytes(data: bytes | bytearray) -> Parts:
    # A bytearray cannot be resized while an array views it.
    viewed = data if len(data) >= LARGE_BYTES else bytes(data)
    return Parts(type(data).__name__, [Elements(np.frombuffer(viewed, np.uint8))])


@builds("bytes", np.ndarray)
def _bytes(receiver: Receiver, data: Array) -> bytes:
    return bytes(one_run(data).data)


@builds("bytearray", np.ndarray)
def _bytearray(receiver: Receiver, data: Array) -> bytearray:
    return bytearray(one_run(data).data)


@takes(*_COLLECTIONS)
def _take_collection(items: Any) -> Parts:
    return Parts(_COLLECTIONS[type(items)], items=enumerate(items))


@reads("list")
def _list(receiver: Receiver, record: list[Any]) -> list[Any]:
    return record[1:]


@reads("tuple")
def _tuple(receiver: Receiver, record: list[Any]) -> tuple[Any, ...]:
    return tuple(record[1:])


@builds("tuples", int, list)
def _tuples(receiver: Receiver, length: int, items: list[Any]) -> list[tuple[Any, ...]]:
    if not 0 < length <= len(items) or len(items) % length:
        raise WireError(f"{len(items)} items do not make tuples of {length}")
    receiver.budget.spend(len(items) // length)
    made = list(zip(*[iter(items)] * length, strict=False))
    receiver.tuples += made
    return made


@builds("set", ...)
def _set(receiver: Receiver, items: list[Any]) -> set[Any]:
    if not receiver.budget.check_all(items):
        raise WireError("a set cannot hold an unhashable item, such as a tensor made an array")
    made: set[Any] = set()
    receiver.budget.fill(made, items)
    return made


@builds("frozenset", ...)
def _frozenset(receiver: Receiver, items: list[Any]) -> frozenset[Any]:
    return frozenset(_set(receiver, items))


@takes(deque)
def _take_deque(items: deque[Any]) -> Parts:
    return Parts("deque", [items.maxlen], enumerate(items))


@builds("deque", OPTIONAL_INT, ...)
def _deque(receiver: Receiver, longest: int | None, items: list[Any]) -> deque[Any]:
    return deque(items, longest)


@takes(*_MAPPINGS)
def _take_mapping(mapping: Any) -> Parts:
    return Parts(_MAPPINGS[type(mapping)], entries=mapping.items())


@builds("dict", ...)
def _dict(receiver: Receiver, rest: list[Any]) -> Any:
    return _filled(receiver, {}, rest)


@builds("identity_dict", ...)
def _identity_dict(receiver: Receiver, rest: list[Any]) -> Any:
    return _filled(receiver, IdentityDict(), rest)


@builds("counter", ...)
def _counter(receiver: Receiver, rest: list[Any]) -> Any:
    return _filled(receiver, Counter(), rest)


@takes(OrderedDict)
def _take_ordered_dict(mapping: OrderedDict[Any, Any]) -> Parts:
    attributes = harmless(vars(mapping), OrderedDict, UnsupportedValueError)
    return Parts("ordered_dict", [attributes or None], entries=mapping.items())


@builds("ordered_dict", OPTIONAL_DICT, ...)
def _ordered_dict(receiver: Receiver, attributes: dict[Any, Any] | None, rest: list[Any]) -> Any:
    mapping: Any = OrderedDict()
    vars(mapping).update(harmless(attributes or {}, OrderedDict, WireError))
    return _filled(receiver, mapping, rest)


@takes(defaultdict)
def _take_default_dict(mapping: defaultdict[Any, Any]) -> Parts:
    factory = mapping.default_factory
    if not (factory is None or isinstance(factory, type | Foreign)):
        raise UnsupportedValueError("a defaultdict whose factory is a function cannot be sent")
    return Parts("default_dict", [factory], entries=mapping.items())


@builds("default_dict", object, ...)
def _default_dict(receiver: Receiver, factory: Any, rest: list[Any]) -> Any:
    if not (factory is None or isinstance(factory, type | Foreign)):
        raise WireError(f"expected the factory of a defaultdict, got {describe(factory)}")
    mapping: Any = defaultdict()
    mapping.default_factory = factory
    return _filled(receiver, mapping, rest)


@takes(type)
def _take_class(cls: type) -> Parts:
    if cls in np.sctypeDict.values():
        return Parts("numpy_class", [np.dtype(cls)])
    if _CLASSES.get(cls.__name__) is not cls:
        raise UnsupportedValueError(f"the class {cls.__qualname__} cannot be sent")
    return Parts("class", [cls.__name__])


@builds("class", str)
def _class(receiver: Receiver, name: str) -> type:
    if name not in _CLASSES:
        raise WireError(f"expected the name of a built-in class, got {brief(name)}")
    return _CLASSES[name]


@takes(range, slice)
def _take_interval(interval: range | slice) -> Parts:
    return Parts(type(interval).__name__, [interval.start, interval.stop, interval.step])


@builds("range", int, int, int)
def _range(receiver: Receiver, *bounds: int) -> range:
    return range(*bounds)


@builds("slice", object, object, object)
def _slice(receiver: Receiver, *bounds: Any) -> slice:
    return slice(*bounds)


@takes(type(...))
def _take_ellipsis(_: object) -> Parts:
    return Parts("ellipsis")


@builds("ellipsis")
def _ellipsis(receiver: Receiver) -> Any:
    return ...
