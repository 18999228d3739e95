"""Report the names in a pickle with their places and arguments, and look into its bytes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ivalue.errors import FormatError, LimitError
from ivalue.formats.audit.danger import GETATTR, danger_of
from ivalue.formats.audit.findings import AuditLog
from ivalue.formats.audit.tracing import Node, Trace, arguments_text
from ivalue.formats.file_kinds import HEAD_BYTES, format_of, is_unmarked_pickle
from ivalue.formats.pickle.builder import Builder
from ivalue.storage.source import Source, source_in_memory

_MOST_CALLS = 10
"""Of one name in one pickle, with different arguments."""
_MOST_COMPARED = 200
START_BYTES = 64 << 10
"""How much of a file that is no pickle is searched for dangerous names."""
_NAMES_A_GLOBAL = re.compile(rb"[ci][\w.]{1,80}\n[\w.]{1,80}\n")
_PACKED = re.compile(rb"\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ|\x93NUMPY")
_STORAGE_READER = "torch.storage._load_from_bytes"


@contextmanager
def auditing(source: Source, start: int, builder: Builder, audit: AuditLog) -> Iterator[None]:
    """Watch the reading of one pickle, and trace it if that leaves something to explain."""
    reading, has_failed = builder.reading, False
    outer, reading.foreign_names = reading.foreign_names, {}
    try:
        yield
    except (FormatError, LimitError):
        has_failed = True
        raise
    finally:
        names, reading.foreign_names = reading.foreign_names, outer
        is_explained = GETATTR not in names and all(
            audit.is_allowed(name) or name.startswith("__torch__.") for name in names
        )
        if has_failed or not is_explained or any(map(may_hide_pickle, builder.blobs)):
            if has_failed:
                source = source.part(0, start + reading.nesting.searchable(source.size - start))
            trace = Trace(source, start)
            unused = set() if has_failed or GETATTR in names else {GETATTR, *trace.attributes}
            if trace.end is not None:
                names.pop(GETATTR, None)  # the names that it leads to are reported

            def is_foreign(name: str) -> bool:
                is_unknown = name in names or name == GETATTR or builder.meanings(name) is None
                return is_unknown and name not in unused

            reported, blobs = _report(trace, is_foreign, audit)
            outer |= reported
            read = [c.arguments for c in trace.calls if c.name == _STORAGE_READER and c.arguments]
            storages = set() if has_failed else {id(arguments[0]) for arguments in read}
            for data, path in blobs:
                if id(data) not in storages:
                    audit.examine_bytes(bytes(data), path, reading)
        outer |= names


def may_hide_pickle(data: bytes | bytearray) -> bool:
    """Whether bytes in a value start as a pickle, or as something that could hold one."""
    head = bytes(data[:HEAD_BYTES])
    if format_of(head) is not None or _PACKED.match(head):
        return True
    has_name = _NAMES_A_GLOBAL.search(head) is not None
    return has_name and is_unmarked_pickle(source_in_memory(bytes(data)))


def look_for_danger(source: Source, audit: AuditLog, most_pickles: int = 1) -> None:
    """Report only the dangerous names, in bytes that may well be no pickle or a damaged one."""
    start: int | None = 0
    for _ in range(most_pickles):
        if start is None or start == source.size:
            break
        trace = Trace(source, start)
        if any(map(danger_of, trace.names)):
            _report(trace, lambda name: danger_of(name) is not None, audit)
        start = trace.end


def _report(
    trace: Trace, is_foreign: Callable[[str], bool], audit: AuditLog
) -> tuple[dict[str, None], list[tuple[bytes | bytearray, str | None]]]:
    """Note the foreign names. Return them, and the bytes that may hold more, with their paths."""
    foreign = {name: node for name, node in trace.names.items() if is_foreign(name)}
    calls: dict[str, dict[str | None, Node]] = {name: {} for name in foreign}
    compared = Counter[str]()
    for call in trace.calls:
        if call.name in calls and len(calls[call.name]) < _MOST_CALLS:
            compared[call.name] += 1
            if compared[call.name] <= _MOST_COMPARED:
                calls[call.name].setdefault(arguments_text(call), call)
    wanted: dict[int, Any] = {id(c): c for each in calls.values() for c in each.values()}
    wanted |= {id(node): node for name, node in foreign.items() if not calls[name]}
    wanted |= {id(data): data for data in trace.blobs if may_hide_pickle(data)}
    paths = trace.paths_to(wanted)
    getter = id(foreign.get(GETATTR))
    if trace.attributes and getter in wanted and getter not in paths:
        del wanted[getter], foreign[GETATTR]  # it only leads to names, which are reported
    blobs = []
    for identity, node in wanted.items():
        if isinstance(node, Node):
            audit.note_name(node.name, paths.get(identity), arguments_text(node))
        else:
            blobs.append((node, paths.get(identity)))
    return dict.fromkeys(foreign), blobs
