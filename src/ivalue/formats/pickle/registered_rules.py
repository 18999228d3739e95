"""The classes that the program or the script layer has vouched for."""

from __future__ import annotations

from functools import partial
from typing import Any

from ivalue.formats.pickle.builder import Builder, Rule, expect, name_of
from ivalue.formats.reading import Maker
from ivalue.formats.storages import with_data
from ivalue.values.class_registry import (
    RegisteredClass,
    blank,
    built_in_base,
    find_by_name,
    find_by_type_name,
    move_contents,
)
from ivalue.values.foreign import Foreign

_SCALARS = (str, int, float, bool, bytes, type(None))


def _find(name: str) -> RegisteredClass | None:
    return find_by_type_name(name) if name.startswith("__torch__.") else find_by_name(name)


def meaning_of(name: str) -> Rule | None:
    entry = _find(name)
    return None if entry is None else partial(_make_registered, entry)


def make_with(maker: Maker, builder: Builder, *arguments: Any) -> Any:
    made, build = maker.make(*arguments), maker.build
    builder.holders.add(type(made))
    if build is None:
        return made
    return builder.await_state(made, lambda builder, made, state: build(made, state))


def _make_registered(entry: RegisteredClass, builder: Builder, *arguments: Any) -> Any:
    if entry.form == "enum":
        (value,) = arguments
        # Looking a member up hashes the value, and failing to find one prints it.
        parts = builder.items(value) if type(value) in (tuple, list) else [value]
        is_flat = all(type(part) in _SCALARS for part in parts)
        return entry.from_state(value) if is_flat else NotImplemented
    builder.holders.add(entry.cls)
    if entry.form == "named_tuple":
        return entry.from_state(arguments)
    if entry.form == "dataclass" and built_in_base(entry.cls) is not object:
        stand_in = Foreign(entry.name, arguments, form="call" if arguments else "new")
        return builder.await_state(stand_in, partial(_from_contents, entry), required=True)
    if arguments:
        return NotImplemented
    if entry.set_state is None:
        return builder.stand_in(entry.name, (), partial(_from_state, entry), "new")
    made = blank(entry.cls)
    return builder.await_state(made, partial(_set_state, entry), required=True)


def _from_state(entry: RegisteredClass, builder: Builder, stand_in: Any, state: Any) -> Any:
    return entry.from_state(with_data(state, builder.reading))


def _from_contents(entry: RegisteredClass, builder: Builder, stand_in: Any, state: Any) -> Any:
    """Finish a dataclass that is a dict or list. Some repeat their fields as arguments."""
    if stand_in.args and (type(state) is not dict or len(state) < len(stand_in.args)):
        return NotImplemented
    made = blank(entry.cls)
    for contents in filter(None, [stand_in.pickle_items, stand_in.pickle_entries]):
        move_contents(contents, made)
    return _set_state(entry, builder, made, state)


def _set_state(entry: RegisteredClass, builder: Builder, made: Any, state: Any) -> Any:
    assert entry.set_state is not None
    runs_own_code = entry.form == "custom_class"  # which expects tensors, and not refs
    entry.set_state(made, with_data(state, builder.reading) if runs_own_code else state)
    return made


def script_object(builder: Builder) -> Any:
    """Python's pickle of a custom class: the name of the class comes last, beside the state."""
    return builder.stand_in("torch.ScriptObject", (), _finish_script_object, "new")


def _finish_script_object(builder: Builder, stand_in: Any, state: Any) -> Any:
    inner, name = expect(state, tuple)
    entry = _find(expect(name, str)[:4096])
    if entry is None or entry.form != "custom_class":
        builder.reading.foreign_names[name] = None
        return NotImplemented
    builder.holders.add(entry.cls)
    return entry.from_state(with_data(inner, builder.reading))


def get_attribute(builder: Builder, *arguments: Any) -> Any:
    """`getattr` is how some versions of Python pickle enum members, and nested classes."""
    owner = name_of(arguments[0]) if len(arguments) == 2 else None
    if owner is None or type(attribute := arguments[1]) is not str:
        return NotImplemented
    entry = _find(owner)
    if entry is not None and entry.form == "enum":
        return entry.cls.__members__.get(attribute, NotImplemented)
    if len(attribute) > 4096 or find_by_name(f"{owner}.{attribute}") is None:
        return NotImplemented
    return builder.find(owner, attribute)
