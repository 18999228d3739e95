"""`ivalue diff`: compare two files. Exits 0 if they agree, 1 if they differ, 2 on an error."""

from __future__ import annotations

import argparse
import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from ivalue.api.comparing import diff
from ivalue.api.conversion.plain_data import clean, is_any_module
from ivalue.api.conversion.selection import flatten, select
from ivalue.api.input_facts import shown_name, size_on_disk, unused_lines
from ivalue.api.loading import read_any
from ivalue.api.nested_files import with_nested
from ivalue.api.opening import unread_value
from ivalue.cli.inputs import INPUT_HELP, add_member_option, as_input
from ivalue.cli.progress import byte_progress
from ivalue.errors import UsageError, format_path, printable, some_of
from ivalue.formats.reading import Access, Reading
from ivalue.storage.urls import is_url
from ivalue.tensors.refs import TensorRef
from ivalue.values.diff.report import Difference, dotted_name
from ivalue.values.plain_forms import all_entries, state_dict
from ivalue.values.tree.structure import reachable

ERROR_STATUS = 2
_FETCHED_WHOLE = 256 << 20  # in a few requests; past this, memory counts for more than they do
_MAPPED_WHOLE = 2 << 30  # mapping is faster, but the pages count as memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("left", metavar="A", help=INPUT_HELP)
    add("right", metavar="B")
    add_member_option(parser)
    add("--member-a", metavar="NAME", help="like --member, for A alone")
    add("--member-b", metavar="NAME", help="like --member, for B alone")
    add("--rtol", type=float, default=0.0, help="the error allowed in floats, as a part of B's")
    add("--atol", type=float, default=0.0, help="the absolute error allowed in floats")
    add("--tensors", action="store_true", help="compare only the tensors, by dotted name")
    add("--select-a", metavar="NAME", help="compare only this part of A")
    add("--select-b", metavar="NAME", help="compare only this part of B")
    add("--sort", choices=["relative"], help="list first the tensors that moved most")
    add("--depth", type=int, metavar="N", help="give totals for names that share N steps")
    add("--json", action="store_true", help="print the differences as JSON")


def run(options: argparse.Namespace) -> int:
    with ExitStack() as files:
        return _compare(options, files)


def _compare(options: argparse.Namespace, files: ExitStack) -> int:
    unused: list[str] = []
    members = options.member_a or options.member, options.member_b or options.member
    left, ours = _read(options.left, members[0], options.select_a, unused, files)
    right, theirs = _read(options.right, members[1], options.select_b, unused, files)
    left_is_flat, right_is_flat = (list(it.formats) == ["safetensors"] for it in (ours, theirs))
    pairs = ours.metadata.items() ^ theirs.metadata.items()
    if left_is_flat and right_is_flat and (keys := sorted({key for key, _ in pairs} - {"format"})):
        unused.append(printable(f"not counted: the metadata differs in {some_of(keys, 5)}"))
    # Where one side cannot hold what the other does, only their tensors can be compared.
    unlike = left_is_flat != right_is_flat or is_any_module(left) != is_any_module(right)
    skipped: list[str] = []
    unread: list[str] = []
    if options.tensors or unlike:
        skipped = [name for side in (left, right) for name in _other_parts(side)]
        left, right, unread = _tensors(left, right)
        skipped = [name for name in skipped if name not in left or name not in right]
    with byte_progress("comparing", _nbytes(left)) as advance:
        settings = {name: getattr(options, name) for name in ("rtol", "atol", "sort", "depth")}
        differences = diff(left, right, progress=advance, **settings)
    if options.json:
        import json

        report = {
            "differences": list(map(_as_json, differences)),
            "unchanged": differences.unchanged,
            "totals": [
                each._asdict() | _finite(relative=each.relative) for each in differences.totals
            ],
            "not_compared": list(dict.fromkeys([*unread, *skipped])),
            "not_used": unused,
        }
        print(json.dumps(report, indent=1))
        return int(bool(differences))
    if differences:
        print(differences)
    if skipped and not options.tensors:
        print(printable(f"only tensors were compared, not {some_of(skipped, 5)}"))
    if unread:
        print(printable(f"not compared, since no state dict has them: {some_of(unread, 5)}"))
    for line in unused:
        print(line)
    return int(bool(differences))


def _read(
    source: str, member: str | None, part: str | None, unused: list[str], files: ExitStack
) -> tuple[Any, Reading]:
    """Return the value, and the reading that found it."""
    value = None
    if is_url(source) or size_on_disk(source) > _MAPPED_WHOLE:
        reading = Reading(Access.SKIPPED)
        files.callback(reading.files.close)
        value = unread_value(source, reading, member, None)
    if value is None or _nbytes(value) <= _FETCHED_WHOLE:
        reading = Reading(Access.MAPPED_CHECKED)
        reading.files.are_kept = True  # for tensors that are joined from chunks, block by block
        files.callback(reading.files.close)
        value = with_nested(read_any(as_input(source), reading, member=member), reading)
    unused += unused_lines(reading.account, f"not compared in {shown_name(source)}")
    return value if part is None else select(value, part).value, reading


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
