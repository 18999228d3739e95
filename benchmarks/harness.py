"""Time this library beside a peer, in turns, so that both meet the same machine."""

import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

SCALES = {
    "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "B": [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")],
}


class Row(NamedTuple):
    """One comparison. Less is better in `ours` and `theirs`; `target` is the least ratio wanted."""

    case: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None
    unit: str = "s"  # or "B"

    @property
    def ratio(self):
        return self.theirs / self.ours


def seconds(*functions, budget=0.3, rounds=7, before=None):
    """Return the median time of one call of each function. `before` runs untimed before each."""

    def timed(function, count):
        if before is not None:
            before()
        start = time.perf_counter()
        for _ in range(count):
            function()
        return (time.perf_counter() - start) / count

    def calls_per_round(function):
        # The first calls may import or compile something.
        if timed(function, 1) < budget / 10:
            timed(function, 1), timed(function, 1)
        count = 1
        while before is None and timed(function, count) * count < budget / rounds / 2:
            count *= 2
        return count

    counts = list(map(calls_per_round, functions))
    samples = [list(map(timed, functions, counts)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def compare(case, ours, peer, theirs, target=None, **options):
    """Time two functions of no arguments and return their row."""
    our_time, their_time = seconds(ours, theirs, **options)
    return Row(case, our_time, peer, their_time, target)


def new_process(code, *arguments):
    """Return a function that runs `code` in a new interpreter and gives what it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True, text=True).stdout


def peak_bytes(code, *arguments):
    """Return the peak resident memory of a new interpreter that runs `code` (Linux)."""
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    return int(new_process(code + report, *arguments)().split()[-1]) * 1024


def peak_anonymous_bytes(code, *arguments):
    """Sample the memory of a new interpreter that no file backs (Linux)."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2]
            peak = max(peak, int(status.split()[0]) * 1024 if status else 0)
            time.sleep(0.005)
    assert process.returncode == 0
    return peak


def amount(value, unit):
    """Write a time or a size with three significant digits."""
    scales = SCALES[unit]
    scale, name = next((pair for pair in scales if value >= pair[0] * 0.9995), scales[-1])
    return f"{value / scale:.3g} {name}"


def measure(name):
    """Run the suite called `name`, printing each row as it comes, and return the rows."""
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for row in import_module(f"benchmarks.{name}").run(Path(scratch)):
            target = "" if row.target is None else f"  (target {row.target:.2g}x)"
            ours, theirs = amount(row.ours, row.unit), amount(row.theirs, row.unit)
            print(f"{row.case}: {ours}; {row.peer}: {theirs}; {row.ratio:.2f}x{target}", flush=True)
            rows.append(row)
    return rows
