"""Run one pickle, with the meanings of the names that are known."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ivalue.errors import FormatError
from ivalue.files.reading import Maker, Reading
from ivalue.files.source import Buffer
from ivalue.files.unpickling import python_rules, registered_rules, torch_rules
from ivalue.files.unpickling.builder import Builder, Constant, Rule, only_named
from ivalue.files.unpickling.machine import Machine
from ivalue.files.unpickling.settling import settle

Resolver = Callable[[str], Maker | None]


def _meaning(reading: Reading, resolve: Resolver | None, name: str) -> Rule | Constant | None:
    package = name.partition(".")[0]
    if package == "__torch__" and resolve is not None and (maker := resolve(name)) is not None:
        return partial(registered_rules.make_with, maker)
    known: Rule | Constant | None
    if package == "torch":
        known = torch_rules.meaning_of(name, reading)
    elif package in ("numpy", "ml_dtypes") or name == "dill._dill._create_array":
        from ivalue.files.unpickling import numpy_rules

        known = numpy_rules.meaning_of(name)
    else:
        known = python_rules.MEANINGS.get(name)
    return known or registered_rules.meaning_of(name)


def _no_storages(saved_id: Any) -> Any:
    raise FormatError(
        "the pickle refers to storages that are not in this file; "
        "if it is the data.pkl of an unzipped checkpoint, open the zip itself"
    )


def unpickle(
    data: Buffer,
    start: int,
    end: int,
    reading: Reading,
    persistent: Callable[[Any], Any] = _no_storages,
    resolve: Resolver | None = None,
) -> tuple[Any, int]:
    """Return the value of the pickle that fills `data[start:end]`, and where it really ends."""
    reading.budget.earn(end - start)
    return unpickle_next(data, start, end, reading, persistent, resolve)


def unpickle_next(
    data: Buffer,
    start: int,
    end: int,
    reading: Reading,
    persistent: Callable[[Any], Any] = _no_storages,
    resolve: Resolver | None = None,
) -> tuple[Any, int]:
    """Like `unpickle`, for one of several pickles, whose bytes the budget has earned already."""
    builder = Builder(reading, partial(_meaning, reading, resolve), persistent)
    machine = Machine(data, start, end, builder)
    return settle(machine.run(), builder), machine.position


def read_table_row(data: Buffer, start: int, end: int, reading: Reading) -> tuple[Any, int]:
    """Like `unpickle_next`, for a pickle that frames a value: its bare classes are not foreign."""
    builder = Builder(reading, partial(_meaning, reading, None), _no_storages)
    machine = Machine(data, start, end, builder)
    return machine.run(), machine.position


class _Skimmer(Builder):
    """Makes no object and fills no container."""

    def _nothing(self, *arguments: Any) -> None:
        return None

    call = new = build = extend = assign = add = make_set = _nothing  # type: ignore[assignment]


def skim(
    data: Buffer, start: int, end: int, reading: Reading, persistent: Callable[[Any], Any]
) -> tuple[Any, int]:
    """Like `unpickle_next`, only to learn which storages a pickle uses and where it ends."""
    machine = Machine(data, start, end, _Skimmer(reading, lambda name: only_named, persistent))
    return machine.run(), machine.position
