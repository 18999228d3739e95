"""Differences as the lines of a notebook's tree. A bar is a change beside the largest one."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ivalue.display.html import Line, Tone

if TYPE_CHECKING:
    from ivalue.values.diff.report import Difference, Differences, Total

_TONES: dict[str, Tone] = {"added": "good", "removed": "bad", "renamed": "warning"}
_MOST_OPEN = 12


def tree_of(differences: Differences) -> list[Line]:
    """List the tensors that moved under their totals, if there are any, and all else by kind."""
    moves = [each.relative for each in differences if each.relative and not each.is_counter]
    largest = max(filter(math.isfinite, moves), default=1.0)

    def line(depth: int, name: str, detail: str, change: Difference | Total) -> Line:
        detail += "" if change.cosine is None else f", cosine {change.cosine:.6f}"
        relative = change.relative or 0
        figure = f"{relative:.3g}" if relative else ""
        return Line(depth, name or "all", detail, figure, relative / largest)

    totals = {total.name: total for total in differences.totals}
    steps = max((name.count(".") + 1 if name else 0 for name in totals), default=0)
    under_totals: dict[str, list[Difference]] = {name: [] for name in totals}
    by_kind: dict[str, list[Difference]] = {}
    for each in differences:
        start = ".".join(each.name.split(".")[:steps])
        if each.is_counter:
            by_kind.setdefault("step counters", []).append(each)
        elif each.relative is not None and start in totals:
            under_totals[start].append(each)
        else:
            by_kind.setdefault(each.kind, []).append(each)
    lines = []
    for name, members in under_totals.items():
        total = totals[name]
        count = f"{total.changed} of {total.changed + total.unchanged} tensors changed"
        lines.append(line(0, name, count, total)._replace(is_open=len(moves) <= _MOST_OPEN))
        lines += [line(1, each.name, each.detail, each) for each in members]
    for kind, members in by_kind.items():
        is_open = kind == "changed" or (kind in _TONES and len(members) <= _MOST_OPEN)
        tone = _TONES.get(kind, "plain")
        lines.append(Line(0, kind, f"{len(members):,}", tone=tone, is_open=is_open))
        lines += [
            Line(1, each.name or "the value", each.detail)
            if each.relative is None or each.is_counter
            else line(1, each.name, each.detail, each)
            for each in members
        ]
    return lines
