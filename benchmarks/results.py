"""The measured rows, kept in results.csv so that one suite can be measured without the others."""

import csv
from pathlib import Path

from benchmarks.harness import Row

FILE = Path(__file__).with_name("results.csv")
SUITES = {
    "loading": "Loading",
    "urls": "URLs and streams",
    "ranks": "Checkpoints of several ranks",
    "saving": "Saving, converting and comparing",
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


def read():
    """Return the rows of each suite."""
    results = {suite: [] for suite in SUITES}
    with FILE.open(encoding="utf-8", newline="") as file:
        _, *lines = csv.reader(file)
    for suite, case, ours, peer, theirs, target, unit in lines:
        target = float(target) if target else None
        results[suite].append(Row(case, float(ours), peer, float(theirs), target, unit))
    return results


def write(results):
    with FILE.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["suite", *Row._fields])
        for suite, rows in results.items():
            for row in rows:
                writer.writerow([suite, *(f"{x:.5g}" if isinstance(x, float) else x for x in row)])
