"""Lay out measured rows as Markdown tables."""

import re
from collections import defaultdict

from benchmarks.harness import amount
from benchmarks.results import SUITES

# Suites that time each job in several settings get a line for a job and a column for a setting.
GRIDS = {
    "to_torch": r"(?P<line>.*), (?P<column>script|trace|pt2)",
    "models": r"(?P<line>.*?), (?:batch \d+, (?=peak))?(?P<column>batch .*|peak memory)",
    "gradients": r"(?P<line>.*), (?P<column>NumPy|ONNX Runtime)",
    "engine": r"(?P<line>.*?), (?:batch 1, )?(?P<column>\d threads?)",
    "kernels": r"(?P<line>.*), (?P<column>small|large)",
}
HEADLINE = "[a headline](benchmarks.md)"


def table(header, alignment, lines):
    """`alignment` has an "l" or an "r" for each column."""
    rule = "|" + "".join({"l": "---|", "r": "--:|"}[side] for side in alignment)
    first, *rest = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
        for cells in (header, *lines)
    )
    return "\n".join([first, rule, *rest])


def ratio(row):
    return f"{row.ratio:.2f}x" if row.ratio < 9.995 else f"{row.ratio:,.0f}x"


def is_missed(row):
    return row.target is not None and round(row.ratio, 2) < row.target


def target(row):
    return "" if row.target is None else f"{row.target:.2g}x" + " **missed**" * is_missed(row)


def comparison(cases):
    """A line for each `(name of the case, name of the peer, row)`."""
    lines = [
        (
            case,
            amount(row.ours, row.unit),
            peer,
            amount(row.theirs, row.unit),
            ratio(row),
            target(row),
        )
        for case, peer, row in cases
    ]
    return table(["Case", "ivalue", "Peer", "", "Ratio", "Target"], "lrlrrl", lines)


def cell(rows, headlines):
    """Our figure, then the ratio to each peer."""
    ratios = [
        f"{ratio(row)} (**missed** {row.target:.2g}x)" if is_missed(row) else ratio(row)
        for row in rows
        if row not in headlines
    ]
    if not ratios:
        return HEADLINE if rows else ""
    if rows[0] in headlines:
        return f"{HEADLINE}, {', '.join(ratios)}"
    return f"{amount(rows[0].ours, rows[0].unit)}: {', '.join(ratios)}"


def suite_tables(suite, rows, headlines):
    """The rows of one suite, less the figures of those among `headlines`."""
    grid, columns, others = defaultdict(lambda: defaultdict(list)), {}, []
    for row in rows:
        if suite in GRIDS and (place := re.fullmatch(GRIDS[suite], row.case)):
            column = columns.setdefault(place["column"], place["column"])
            grid[place["line"]][column].append(row)
        elif row not in headlines:
            others.append((row.case, row.peer, row))
    lines = [[name, *(cell(cells[c], headlines) for c in columns)] for name, cells in grid.items()]
    tables = [table(["Case", *columns], "l" * (1 + len(columns)), lines)] if grid else []
    return "\n\n".join([*tables, comparison(others)] if others else tables)


def overview(results):
    """A line for each suite, with a link to its tables."""
    lines = []
    for suite, rows in results.items():
        anchor = SUITES[suite].lower().replace(",", "").replace(" ", "-")
        targets = [row for row in rows if row.target is not None]
        missed = f"{sum(map(is_missed, targets))} of {len(targets)}" if targets else ""
        lines.append([f"[{SUITES[suite]}](benchmark-tables.md#{anchor})", str(len(rows)), missed])
    return table(["Area", "Comparisons", "Targets missed"], "lrr", lines)
