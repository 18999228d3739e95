"""Compare two inputs without loading them whole, and say what could not be compared."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ivalue.api.comparing import diff
from ivalue.api.conversion.plain_data import clean, is_any_module
from ivalue.api.conversion.selection import flatten, select
from ivalue.api.input_facts import Progress, size_on_disk, unused_lines
from ivalue.api.loading import read_any
from ivalue.api.nested_files import with_nested
from ivalue.api.opening import unread_value
from ivalue.display.quantities import counted
from ivalue.errors import MissingFileError, UsageError, format_path, printable, some_of
from ivalue.formats.account import Account
from ivalue.formats.file_kinds import CHECKPOINT_KINDS, NoCheckpointError
from ivalue.formats.reading import Access, Reading, UnreadFormatError
from ivalue.storage.source import Readable
from ivalue.storage.urls import is_url
from ivalue.tensors.refs import TensorRef
from ivalue.values.diff.report import Difference, Differences, dotted_name
from ivalue.values.plain_forms import all_entries, state_dict
from ivalue.values.tree.structure import reachable

_FETCHED_WHOLE = 256 << 20  # in a few requests; past this, memory counts for more than they do
_MAPPED_WHOLE = 2 << 30  # mapping is faster, but the pages count as memory
_MOST_NAMES = 5


class Side(NamedTuple):
    """One input, with the `member` of it and the `part` of its value to compare."""

    source: Readable
    name: str
    member: str | None
    part: str | None


class Comparison(NamedTuple):
    differences: Differences
    not_tensors: list[str]
    """The parts that were passed over, where only tensors were compared."""
    outside_state: list[str]
    """The tensors that one side alone has, outside a module's state dict."""
    notes: list[str]

    def as_dict(self) -> dict[str, Any]:
        """Return what `ivalue diff --json` prints."""
        totals = self.differences.totals
        return {
            "differences": list(map(_as_json, self.differences)),
            "unchanged": self.differences.unchanged,
            "totals": [each._asdict() | _finite(relative=each.relative) for each in totals],
            "not_compared": list(dict.fromkeys([*self.outside_state, *self.not_tensors])),
            "not_used": self.notes,
        }

    def lines(self, *, names_not_tensors: bool) -> list[str]:
        lines = [str(self.differences)] if self.differences else []
        if self.not_tensors and names_not_tensors:
            names = some_of(self.not_tensors, _MOST_NAMES)
            lines.append(printable(f"only tensors were compared, not {names}"))
        if self.outside_state:
            names = some_of(self.outside_state, _MOST_NAMES)
            lines.append(printable(f"not compared, since no state dict has them: {names}"))
        return lines + self.notes


def compare_files(
    a: Side, b: Side, *, only_tensors: bool, progress: Progress, **options: Any
) -> Comparison:
    """`options` are those of `diff`."""
    with ExitStack() as files:
        (left, left_reading), (right, right_reading) = _read(a, files), _read(b, files)
        left_is_flat, right_is_flat = map(_is_safetensors, (left_reading, right_reading))
        # Where one side cannot hold what the other does, only their tensors can be compared.
        unlike = left_is_flat != right_is_flat or is_any_module(left) != is_any_module(right)
        not_tensors, outside_state = list[str](), list[str]()
        if only_tensors or unlike:
            others = [*_other_parts(left), *_other_parts(right)]
            left, right, outside_state = _tensors(left, right)
            not_tensors = [name for name in others if name not in left or name not in right]
        with progress(_nbytes(left)) as advance:
            differences = diff(left, right, progress=advance, **options)
    if not differences and all(map(_is_whole_folder, (a, b))):
        differences += _beside(a, b, left_reading.account, right_reading.account, progress, options)
    notes = [
        *unused_lines(left_reading.account, f"not compared in {a.name}"),
        *unused_lines(right_reading.account, f"not compared in {b.name}"),
    ]
    if left_is_flat and right_is_flat:
        notes += _metadata_notes(left_reading.metadata, right_reading.metadata)
    return Comparison(differences, not_tensors, outside_state, notes)


def _is_whole_folder(side: Side) -> bool:
    is_whole = side.member is None and side.part is None
    return is_whole and isinstance(side.source, str) and os.path.isdir(side.source)


def _beside(
    a: Side, b: Side, left: Account, right: Account, progress: Progress, options: dict[str, Any]
) -> Iterator[Difference]:
    """Compare the tensors of the checkpoints that both folders hold beside their equal values.

    A model may have more weights than its main file: a further layer, adapter or network.
    """
    theirs = {part.name for part in right.unused if part.kind in CHECKPOINT_KINDS}
    for name in [p.name for p in left.unused if p.kind in CHECKPOINT_KINDS and p.name in theirs]:
        sides = (side._replace(source=os.path.join(str(side.source), name)) for side in (a, b))
        try:
            found = compare_files(*sides, only_tensors=True, progress=progress, **options)
        except (UsageError, NoCheckpointError, UnreadFormatError, MissingFileError):
            continue  # it has no tensors to compare, and stays among the unused
        del left.parts[name], right.parts[name]
        if count := len(found.differences):
            detail = f"this file differs in {counted(count, 'tensor')}; --member compares it"
            yield Difference((name,), "changed", None, None, detail)


def _read(side: Side, files: ExitStack) -> tuple[Any, Reading]:
    """Return the value, and the reading that found it."""
    source, _, member, part = side
    value = None
    if isinstance(source, str) and (is_url(source) or size_on_disk(source) > _MAPPED_WHOLE):
        reading = Reading(Access.SKIPPED)
        files.callback(reading.files.close)
        value = unread_value(source, reading, member, None)
    if value is None or _nbytes(value) <= _FETCHED_WHOLE:
        reading = Reading(Access.MAPPED_CHECKED)
        reading.files.are_kept = True  # for tensors that are joined from chunks, block by block
        files.callback(reading.files.close)
        value = with_nested(read_any(source, reading, member=member), reading)
    return value if part is None else select(value, part).value, reading


def _is_safetensors(reading: Reading) -> bool:
    return list(reading.formats) == ["safetensors"]


def _metadata_notes(left: dict[str, str], right: dict[str, str]) -> list[str]:
    keys = sorted({key for key, _ in left.items() ^ right.items()} - {"format"})
    note = f"not counted: the metadata differs in {some_of(keys, _MOST_NAMES)}"
    return [printable(note)] if keys else []


def _nbytes(value: Any) -> int:
    return sum(part.nbytes for part in reachable(value) if isinstance(part, np.ndarray | TensorRef))


def _tensors(*sides: Any) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Return the tensors of each side by name, and the names of those that are left out.

    A tensor outside a module's state dict is compared only if the other side has it too.
    """
    states = [state_dict(side) for side in sides]
    everything = [state_dict(side, entries_of=all_entries) for side in sides]
    if not any(everything):
        raise UsageError("neither file holds a tensor to compare")
    wanted = {*states[0], *states[1], *(everything[0].keys() & everything[1].keys())}
    left, right = ({name: side[name] for name in side if name in wanted} for side in everything)
    return left, right, [name for side in everything for name in side if name not in wanted]


def _other_parts(value: Any) -> list[str]:
    cleaned, omissions = clean(value)
    return [omission.name or omission.reason for omission in (*omissions, *flatten(cleaned)[1])]


def _as_json(difference: Difference) -> dict[str, Any]:
    entry = {
        "path": format_path(difference.path),
        "name": difference.name,
        "kind": difference.kind,
        "detail": difference.detail,
        **_finite(error=difference.error),
    }
    if difference.relative is not None:
        entry |= _finite(relative=difference.relative, cosine=difference.cosine)
    if difference.new_path is not None:
        entry["new_name"] = dotted_name(difference.new_path)
    return entry


def _finite(**figures: float | None) -> dict[str, Any]:
    """JSON has no infinity."""
    return {name: "inf" if figure == math.inf else figure for name, figure in figures.items()}
