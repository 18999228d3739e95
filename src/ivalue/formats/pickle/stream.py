"""Pickles and raw bytes that follow one another in a file."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ivalue.formats.pickle.builder import Builder, Meanings, Persistent, no_storages, only_named
from ivalue.formats.pickle.finishing import finish
from ivalue.formats.pickle.machine import Machine
from ivalue.formats.reading import Reading
from ivalue.storage.source import Source


def audited(source: Source, start: int, builder: Builder) -> AbstractContextManager[None]:
    """Let the audit, if there is one, watch `builder` run the pickle at `start`."""
    if builder.reading.audit is None:
        return nullcontext()
    return builder.reading.audit.watching(source, start, builder)


class _Skimmer(Builder):
    """Makes no object and fills no container."""

    def _nothing(self, *arguments: Any) -> None:
        return None

    call = new = build = extend = assign = add = make_set = _nothing  # type: ignore[assignment]

    def call_all(self, callees: Sequence[Any], calls: Sequence[Any]) -> list[Any]:
        return [None] * len(calls)


class PickleStream:
    """Reads from `position` on. The budget of `reading` allows for these bytes already."""

    def __init__(self, source: Source, reading: Reading, meanings: Meanings) -> None:
        self.source, self.reading, self.position = source, reading, 0
        self._meanings = meanings

    def _run(self, builder: Builder) -> Any:
        machine = Machine(self.source, self.position, builder)
        value = machine.run()
        self.position = machine.offset
        return value

    def value(self, persistent: Persistent = no_storages) -> Any:
        builder = Builder(self.reading, self._meanings, persistent)
        with audited(self.source, self.position, builder):
            return finish(self._run(builder), builder)

    def table_row(self) -> Any:
        """Like `value`, for a pickle that frames a value: its bare classes are not foreign."""
        builder = Builder(self.reading, self._meanings, no_storages)
        with audited(self.source, self.position, builder):
            return self._run(builder)

    def skim(self, persistent: Persistent) -> None:
        """Pass a pickle, only to learn which storages it uses."""
        self._run(_Skimmer(self.reading, lambda name: only_named, persistent))

    def take(self, count: int) -> bytes:
        self.position += count
        return self.source.read(self.position - count, count)
