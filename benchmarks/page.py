"""Write the figures of results.csv into the manual: `python -m benchmarks.page`.

Each generated part of a page stands between `<!-- its name -->` and `<!-- end -->`.
"""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import results, tables
from benchmarks.headlines import HEADLINES, headline_rows
from benchmarks.results import SUITES

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
SUMMARY = ROOT / "docs/benchmarks.md"
TABLES = ROOT / "docs/benchmark-tables.md"
CHART = ROOT / "docs/benchmarks.svg"


def generated_parts(measured):
    """Return, for each page, the text of each generated part by its name."""
    headlines = headline_rows(measured)
    cases = [(headline.job, headline.peer, row) for headline, row in headlines.items()]
    ratios = [(job, peer, tables.ratio(row)) for job, peer, row in cases]
    return {
        README: {"headlines": tables.table(["Job", "Beside", "Speed"], "llr", ratios)},
        SUMMARY: {"headlines": tables.comparison(cases), "overview": tables.overview(measured)},
        TABLES: {
            suite: tables.suite_tables(suite, rows, set(headlines.values()))
            for suite, rows in measured.items()
        },
    }


def filled(page, parts):
    """Return the text of `page` with `parts` between their markers."""
    text = page.read_text(encoding="utf-8")
    for name, part in parts.items():
        before, rest = text.split(start := f"<!-- {name} -->")
        text = f"{before}{start}\n\n{part}\n\n{rest[rest.index('<!-- end -->') :]}"
    return text


def machine():
    details = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    named = re.search(r"model name\s*: (.*)", details)
    return (
        f"Measured on {os.cpu_count()} cores of {named[1] if named else platform.machine()}, "
        f"{platform.system()}, Python {platform.python_version()}, NumPy {version('numpy')}, "
        f"torch {version('torch')}."
    )


def update(suite, rows):
    """Keep `rows` in place of those that `suite` had, and publish them."""
    results.write(results.read() | {suite: rows})
    SUMMARY.write_text(filled(SUMMARY, {"machine": machine()}), encoding="utf-8")
    publish()


def publish():
    measured = results.read()
    for page, parts in generated_parts(measured).items():
        page.write_text(filled(page, parts), encoding="utf-8")
    draw(measured)
    for headline in set(HEADLINES) - headline_rows(measured).keys():
        print(
            f"no row of {headline.suite} is left for the headline {headline.job!r}", file=sys.stderr
        )


def draw(measured):
    """Plot each time as a dot, so that the slow cases show as well as the fast."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    compared = [suite for suite in SUITES if suite != "growth"]
    for place, suite in enumerate(compared):
        ratios = [min(max(row.ratio, 0.05), 100) for row in measured[suite] if row.unit == "s"]
        heights = [place + (at % 5 - 2) / 10 for at in range(len(ratios))]
        colours = ["#1b7837" if ratio >= 1 else "#c51b7d" for ratio in ratios]
        axes.scatter(ratios, heights, s=18, c=colours, alpha=0.75, linewidths=0)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.1, 0.5, 1, 2, 10, 100], ["0.1x", "0.5x", "1x", "2x", "10x", "100x or more"])
    axes.set_yticks(range(len(compared)), [SUITES[suite] for suite in compared])
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time divided by ivalue's: one dot for each comparison")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ivalue"}):
        figure.savefig(CHART, metadata={"Date": None})


if __name__ == "__main__":
    publish()
