"""Run benchmark suites: `python -m benchmarks [SUITE ...]`."""

import argparse
import compileall
import tempfile
from importlib import import_module
from pathlib import Path

import ivalue
from benchmarks.harness import amount

SUITES = ["loading", "saving", "commands", "values", "calls", "wire", "script", "models"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    options = parser.parse_args()
    # As an installer would; otherwise each new process may compile the package again.
    compileall.compile_dir(Path(ivalue.__file__).parent, quiet=1)
    for name in options.suites or SUITES:
        with tempfile.TemporaryDirectory() as scratch:
            for row in import_module(f"benchmarks.{name}").run(Path(scratch)):
                target = "" if row.target is None else f"  (target {row.target:g}x)"
                print(
                    f"{row.case}: {amount(row.ours, row.unit)}; "
                    f"{row.peer}: {amount(row.theirs, row.unit)}; {row.ratio:.2f}x{target}",
                    flush=True,
                )


main()
