"""Run one pickle, with the meanings of the names that are known."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ivalue.formats.pickle import python_rules, registered_rules, torch_rules
from ivalue.formats.pickle.builder import Builder, Constant, Persistent, Rule, no_storages
from ivalue.formats.pickle.cost import budgeted_size
from ivalue.formats.pickle.finishing import finish
from ivalue.formats.pickle.machine import Machine
from ivalue.formats.pickle.stream import PickleStream, audited
from ivalue.formats.pickle.tensor_rules import dense
from ivalue.formats.reading import Maker, Reading
from ivalue.storage.source import Source, source_in_memory

Resolver = Callable[[str], Maker | None]


def _meaning(reading: Reading, resolve: Resolver | None, name: str) -> Rule | Constant | None:
    package = name.partition(".")[0]
    if package == "__torch__" and resolve is not None and (maker := resolve(name)) is not None:
        return partial(registered_rules.make_with, maker)
    known: Rule | Constant | None
    if package == "torch":
        known = torch_rules.meaning_of(name, reading)
    elif name == "torch_npu.utils.storage._rebuild_npu_tensor":
        known = _npu_tensor
    elif package in ("numpy", "ml_dtypes") or name == "dill._dill._create_array":
        from ivalue.formats.pickle import numpy_rules

        known = numpy_rules.meaning_of(name)
    else:
        known = python_rules.MEANINGS.get(name)
    return known or registered_rules.meaning_of(name)


def _npu_tensor(builder: Builder, *arguments: Any) -> Any:
    """torch_npu adds the layout that the tensor had on its device. The saved data is plain."""
    return dense(builder, *arguments[:6])


def unpickle(
    data: bytes,
    reading: Reading,
    persistent: Persistent = no_storages,
    resolve: Resolver | None = None,
) -> tuple[Any, int]:
    """Return the value of the pickle that `data` starts with, and where it ends."""
    reading.budget.allow_for(budgeted_size(data))
    builder = Builder(reading, partial(_meaning, reading, resolve), persistent)
    machine = Machine(source := source_in_memory(data), 0, builder, data)
    with audited(source, 0, builder):
        return finish(machine.run(), builder), machine.offset


def pickles_in(source: Source, reading: Reading) -> PickleStream:
    """Return the stream of the pickles that `source` starts with."""
    return PickleStream(source, reading, partial(_meaning, reading, None))
