"""Run benchmark suites: `python -m benchmarks [--write] [SUITE ...]`."""

import argparse
import compileall
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ivalue
from benchmarks import page
from benchmarks.harness import measure
from benchmarks.results import SUITES


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument(
        "--write", action="store_true", help="update results.csv, the manual and its chart"
    )
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(unknown)}")
    # As an installer would; otherwise each new process may compile the package again.
    compileall.compile_dir(Path(ivalue.__file__).parent, quiet=1)
    for name in options.suites or SUITES:
        # A process for each, so that one suite's heap and threads cannot colour the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(measure, name).result()
        if options.write and rows:  # a suite has none where its peer is not installed
            page.update(name, rows)


if __name__ == "__main__":
    main()
