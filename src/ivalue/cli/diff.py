"""`ivalue diff`: compare two files. Exits 0 if they agree, 1 if they differ, 2 on an error."""

from __future__ import annotations

import argparse
import json
import math
from collections import Counter
from typing import Any

import numpy as np

from ivalue.api.conversion.left_out import dotted
from ivalue.api.conversion.plain_data import clean, is_any_module
from ivalue.api.conversion.selection import flatten, select
from ivalue.api.loading import read_any
from ivalue.cli.progress import byte_progress
from ivalue.errors import format_path, printable, some_of
from ivalue.formats.reading import Access, Reading
from ivalue.values.diff.differences import Difference, diff
from ivalue.values.tree.structure import reachable

ERROR_STATUS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("left", metavar="A", help="any file or folder that ivalue reads")
    add("right", metavar="B")
    add("--rtol", type=float, default=0.0, help="the error allowed in floats, as a part of B's")
    add("--atol", type=float, default=0.0, help="the absolute error allowed in floats")
    add("--tensors", action="store_true", help="compare only the tensors, by dotted name")
    add("--select-a", metavar="NAME", help="compare only this part of A")
    add("--select-b", metavar="NAME", help="compare only this part of B")
    add("--json", action="store_true", help="print the differences as JSON")


def run(options: argparse.Namespace) -> int:
    left, left_is_flat = _read(options.left, options.select_a)
    right, right_is_flat = _read(options.right, options.select_b)
    # Where one side cannot hold what the other does, only their tensors can be compared.
    unlike = left_is_flat != right_is_flat or is_any_module(left) != is_any_module(right)
    skipped: list[str] = []
    if options.tensors or unlike:
        left, right = _tensors(left, skipped), _tensors(right, skipped)
    total = sum(part.nbytes for part in reachable(left) if isinstance(part, np.ndarray))
    with byte_progress("comparing", total) as advance:
        differences = diff(left, right, rtol=options.rtol, atol=options.atol, progress=advance)
    if options.json:
        report = {"differences": list(map(_as_json, differences)), "not_compared": skipped}
        print(json.dumps(report, indent=1))
        return int(bool(differences))
    for difference in differences:
        print(difference)
    if differences:
        print(_totals(differences))
    if skipped and not options.tensors:
        print(printable(f"only tensors were compared, not {some_of(skipped, 5)}"))
    return int(bool(differences))


def _read(source: str, part: str | None) -> tuple[Any, bool]:
    """Return the value, and whether its format holds nothing but named tensors."""
    reading = Reading(Access.MAPPED_CHECKED)
    value = read_any(source, reading)
    is_flat = list(reading.formats) == ["safetensors"]
    return value if part is None else select(value, part).value, is_flat


def _tensors(value: Any, skipped: list[str]) -> dict[str, Any]:
    cleaned, omissions = clean(value)
    tensors, rest = flatten(cleaned)
    skipped += [omission.name or omission.reason for omission in (*omissions, *rest)]
    return tensors


def _as_json(difference: Difference) -> dict[str, Any]:
    error = difference.error
    return {
        "path": format_path(difference.path),
        "name": dotted(difference.path),
        "kind": difference.kind,
        "detail": difference.detail,
        "error": "inf" if error == math.inf else error,
    }


def _totals(differences: list[Difference]) -> str:
    counts = Counter(difference.kind for difference in differences)
    text = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
    worst = max(differences, key=lambda difference: difference.error or 0)
    if not worst.error:
        return text
    return f"{text}; largest error {worst.error:.6g} at {format_path(worst.path) or 'the value'}"
