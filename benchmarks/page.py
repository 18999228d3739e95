"""Write the tables of docs/benchmarks.md, and draw its chart from them.

Each table stands between two markers. The text around them is written by hand.
"""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import amount

DOCS = Path(__file__).parent.parent / "docs"
PAGE, CHART = DOCS / "benchmarks.md", DOCS / "benchmarks.svg"
SUITES = {
    "loading": "Loading",
    "urls": "URLs and streams",
    "ranks": "Checkpoints of several ranks",
    "saving": "Saving, converting, comparing",
    "commands": "Other commands",
    "values": "Typed values",
    "calls": "Calls",
    "wire": "Wire",
    "script": "Script modules",
    "exported": "Exported programs",
    "to_torch": "Converted to torch modules",
    "exporting": "Exporting to ONNX",
    "models": "Models on NumPy",
    "gradients": "Energies and forces",
    "engine": "Models on ONNX Runtime",
    "kernels": "Single kernels",
    "growth": "Growth",
}
HEADER = ["| Case | ivalue | Peer | | Ratio | Target |", "|---|--:|---|--:|--:|---|"]


def table_line(row):
    target = ""
    if row.target is not None:
        target = f"{row.target:.2g}x" + ("" if round(row.ratio, 2) >= row.target else " **missed**")
    ratio = f"{row.ratio:.2f}x" if row.ratio < 10 else f"{row.ratio:,.0f}x"
    cells = row.case, amount(row.ours, row.unit), row.peer, amount(row.theirs, row.unit)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in (*cells, ratio, target)) + " |"


def machine():
    details = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
    named = re.search(r"model name\s*: (.*)", details)
    return (
        f"Measured on {os.cpu_count()} cores of {named[1] if named else platform.machine()}, "
        f"{platform.system()}, Python {platform.python_version()}, NumPy {version('numpy')}, "
        f"torch {version('torch')}."
    )


def section(name):
    return re.compile(rf"(?s)(?<=<!-- {name} -->\n)(.*?)(?=<!-- end -->)")


def update(name, rows):
    text = PAGE.read_text(encoding="utf-8")
    for marker, lines in (name, [*HEADER, *map(table_line, rows)]), ("machine", [machine()]):
        before, _, after = section(marker).split(text, maxsplit=1)
        text = before + "\n" + "\n".join(lines) + "\n\n" + after
    PAGE.write_text(text, encoding="utf-8")
    draw(text)


def draw(text):
    """Plot each time in the tables as a dot, so that the slow cases show as well as the fast."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    compared = [name for name in SUITES if name != "growth"]
    for place, name in enumerate(compared):
        found = re.findall(r"s \| ([\d.,]+)x \|", section(name).search(text)[1])
        ratios = [min(max(float(ratio.replace(",", "")), 0.05), 100) for ratio in found]
        heights = [place + (at % 5 - 2) / 10 for at in range(len(ratios))]
        colours = ["#1b7837" if ratio >= 1 else "#c51b7d" for ratio in ratios]
        axes.scatter(ratios, heights, s=18, c=colours, alpha=0.75, linewidths=0)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.1, 0.5, 1, 2, 10, 100], ["0.1x", "0.5x", "1x", "2x", "10x", "100x or more"])
    axes.set_yticks(range(len(compared)), [SUITES[name] for name in compared])
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time divided by ivalue's: one dot for each row below")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ivalue"}):
        figure.savefig(CHART, metadata={"Date": None})
