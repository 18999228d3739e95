"""The harmless classes of the standard library. Each is imported when a file holds one."""

from __future__ import annotations

import os
import re
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial
from types import SimpleNamespace
from typing import Any

from ivalue.formats.pickle.builder import (
    RUN_RULES,
    Builder,
    Constant,
    Rule,
    expect,
    name_of,
    only_named,
)
from ivalue.formats.pickle.registered_rules import get_attribute
from ivalue.formats.storages import id_text
from ivalue.values.class_registry import FACTORIES
from ivalue.values.identity_dict import IdentityDict

_FACTORIES = {f"{cls.__module__}.{cls.__name__}": cls for cls in FACTORIES}


def _ordered_dict(builder: Builder, *entries: Any) -> Any:
    return _mapping(OrderedDict, builder, *entries) if entries else OrderedDict()


RUN_RULES[_ordered_dict] = lambda builder, calls: [
    _ordered_dict(builder, *entries) if entries else OrderedDict() for entries in calls
]


def _mapping(cls: type, builder: Builder, entries: Any = ()) -> Any:
    if type(entries) in (dict, IdentityDict):
        entries = list(entries.items())
    items: list[Any] = []
    for pair in builder.items(entries):
        key, value = expect(pair, list, tuple)
        items += key, value
    return builder.assign(cls(), items)


def _default_dict(builder: Builder, factory: Any = None) -> Any:
    if factory is not None and name_of(factory) not in _FACTORIES:
        return NotImplemented
    return defaultdict(None if factory is None else _FACTORIES[factory.name])


def _deque(builder: Builder, items: Any = (), longest: Any = None) -> Any:
    made = deque[Any]((), expect(longest, int, type(None)))
    builder.extend(made, builder.items(items))
    return made


def _set(cls: type, builder: Builder, items: Any = ()) -> Any:
    items = builder.items(items)
    return builder.make_set(cls, items) if items else cls()  # every module has an empty one


def _encode(builder: Builder, text: Any, encoding: Any = None) -> Any:
    if type(encoding) is not str or encoding not in ("latin1", "latin-1"):
        return NotImplemented
    builder.budget.spend_bytes(len(expect(text, str)))
    return builder.keep(text.encode("latin-1"))


def _bytes(cls: type, builder: Builder, *arguments: Any) -> Any:
    if len(arguments) == 2:
        data = _encode(builder, *arguments)
        return data if data is NotImplemented else cls(data)
    return cls(*map(builder.raw_bytes, arguments))


def _from_scalars(cls: type, allowed: tuple[type, ...], builder: Builder, *arguments: Any) -> Any:
    return cls(*arguments) if all(type(part) in allowed for part in arguments) else NotImplemented


def _reconstruct(builder: Builder, cls: Any, base: Any, state: Any) -> Any:
    """How protocols 0 and 1 spell `cls.__new__`."""
    if name_of(base) == "builtins.object":
        return builder.new(cls, ())
    if name_of(base) == "builtins.tuple":
        return builder.new(cls, expect(state, tuple))
    if name_of(base) not in _FACTORIES:
        return NotImplemented
    made = builder.foreign(cls, (), "new")
    if type(state) is dict:
        made.pickle_entries = state
    elif type(state) is list:
        made.pickle_items = state
    else:
        made.args = (state,)
    return made


def _with_attributes(builder: Builder, made: Any, state: Any) -> Any:
    builder.set_attributes(made, state)
    return made


def _namespace(cls: type, builder: Builder) -> Any:
    builder.holders.add(cls)
    return builder.await_state(cls(), _with_attributes)


def _argparse_namespace(builder: Builder) -> Any:
    import argparse

    return _namespace(argparse.Namespace, builder)


def _path(name: str, builder: Builder, *parts: Any) -> Any:
    import pathlib

    builder.budget.spend(sum(len(expect(part, str)) + 1 for part in parts) // 2)
    # Only this system's own paths can be concrete.
    is_alien = name == ("PosixPath" if os.name == "nt" else "WindowsPath")
    return getattr(pathlib, "Pure" + name if is_alien else name)(*parts)


def _moment(name: str, builder: Builder, state: Any, zone: Any = None) -> Any:
    import datetime

    if zone is not None and not isinstance(zone, datetime.tzinfo):
        return NotImplemented
    made = getattr(datetime, name)(builder.raw_bytes(state), *[zone] * (zone is not None))
    return made.replace()  # the packed form is taken on trust, where this checks each field


def _time_delta(builder: Builder, *arguments: Any) -> Any:
    import datetime

    return _from_scalars(datetime.timedelta, (int,), builder, *arguments)


def _time_zone(builder: Builder, *arguments: Any) -> Any:
    import datetime

    return _from_scalars(datetime.timezone, (datetime.timedelta, str), builder, *arguments)


def _named_zone(builder: Builder, key: Any, is_cached: Any = None) -> Any:
    from ivalue.values.time_zones import find_zone

    return (find_zone(key) if type(key) is str else None) or NotImplemented


def _get_attribute(builder: Builder, owner: Any = None, *names: Any) -> Any:
    """`getattr` is how a class method is pickled."""
    is_zone = name_of(owner) == "zoneinfo.ZoneInfo" and list(map(type, names)) == [str]
    if is_zone and names[0] == "_unpickle":
        return builder.find("zoneinfo", "ZoneInfo._unpickle")
    return get_attribute(builder, owner, *names)


def _decimal(builder: Builder, text: Any) -> Any:
    import decimal

    return decimal.Decimal(text) if len(expect(text, str)) <= 1000 else NotImplemented


def _fraction(builder: Builder, *arguments: Any) -> Any:
    import fractions

    if len(arguments) == 1 and re.fullmatch(r"-?\d{1,999}(/\d{1,999})?", expect(arguments[0], str)):
        arguments = tuple(map(int, arguments[0].split("/")))
    builder.budget.spend(sum(expect(part, int).bit_length() for part in arguments) // 8)
    return fractions.Fraction(*arguments)


def _uuid(builder: Builder, stand_in: Any, state: Any) -> Any:
    import uuid

    return uuid.UUID(int=expect(expect(state, dict)["int"], int))


def _random(builder: Builder, stand_in: Any, state: Any) -> Any:
    import random

    version, words, spare = expect(state, tuple)
    words = tuple(expect(word, int) for word in builder.items(words))
    made = random.Random(0)
    made.setstate((expect(version, int), words, expect(spare, float, type(None))))
    return made


def _array(builder: Builder, code: Any, items: Any = ()) -> Any:
    import array

    if expect(code, str) not in array.typecodes:  # such as the "c" of Python 2
        return NotImplemented
    numbers = [expect(item, int, float, str) for item in builder.items(items)]
    return array.array(code, numbers)


def _packed_array(builder: Builder, cls: Any, code: Any, machine_format: Any, data: Any) -> Any:
    import array

    if name_of(cls) != "array.array":
        return NotImplemented
    rebuild = vars(array)["_array_reconstructor"]
    return rebuild(
        array.array, expect(code, str), expect(machine_format, int), builder.raw_bytes(data)
    )


def _builtin_class(builder: Builder, name: Any) -> Any:
    """dill, which some libraries save with, spells the built-in classes as calls."""
    short = id_text(name).removesuffix("Type").lower()
    is_known = short != "getattr" and f"builtins.{short}" in MEANINGS
    return builder.find("builtins", short) if is_known else NotImplemented


def _made_from_state(name: str, finish: Rule, form: Any, builder: Builder) -> Any:
    return builder.stand_in(name, (), finish, form)


_PATHS = ("Path", "PosixPath", "WindowsPath", "PurePath", "PurePosixPath", "PureWindowsPath")

MEANINGS: dict[str, Rule | Constant] = {
    **dict.fromkeys([*_FACTORIES, "builtins.object"], only_named),
    "builtins.Ellipsis": Constant(Ellipsis),
    "builtins.bytes": partial(_bytes, bytes),
    "builtins.bytearray": partial(_bytes, bytearray),
    "builtins.complex": partial(_from_scalars, complex, (float, int)),
    "builtins.range": partial(_from_scalars, range, (int,)),
    "builtins.slice": partial(_from_scalars, slice, (int, type(None))),
    "builtins.set": partial(_set, set),
    "builtins.frozenset": partial(_set, frozenset),
    "builtins.getattr": _get_attribute,
    "dill._dill._load_type": _builtin_class,
    "dill.dill._load_type": _builtin_class,
    "_codecs.encode": _encode,
    "copyreg._reconstructor": _reconstruct,
    "copyreg.__newobj__": lambda builder, cls, *arguments: builder.new(cls, arguments),
    "collections.OrderedDict": _ordered_dict,
    "collections.Counter": partial(_mapping, Counter),
    "collections.defaultdict": _default_dict,
    "collections.deque": _deque,
    "argparse.Namespace": _argparse_namespace,
    "types.SimpleNamespace": partial(_namespace, SimpleNamespace),
    **{
        f"pathlib.{place}{name}": partial(_path, name)
        for name in _PATHS
        for place in ("", "_local.")
    },
    **{f"datetime.{name}": partial(_moment, name) for name in ("date", "time", "datetime")},
    "datetime.timedelta": _time_delta,
    "datetime.timezone": _time_zone,
    "zoneinfo.ZoneInfo": _named_zone,
    "zoneinfo.ZoneInfo._unpickle": _named_zone,
    "decimal.Decimal": _decimal,
    "fractions.Fraction": _fraction,
    "uuid.UUID": partial(_made_from_state, "uuid.UUID", _uuid, "new"),
    "random.Random": partial(_made_from_state, "random.Random", _random, "call"),
    "array.array": _array,
    "array._array_reconstructor": _packed_array,
}
