"""Ten times the usual size against the usual size, and the worst that a small file can cost.

A ratio of 0.1 is growth in exact proportion. IVALUE_HUGE_FILE=1 adds a file of 10 GB.
"""

import gc
import json
import os
import time
from functools import partial

import numpy as np

import ivalue
from benchmarks.harness import Row, new_process, peak_anonymous_bytes, peak_bytes
from ivalue import ir
from tests.safety.printing import command

_IN_PROPORTION = 1 / 15  # leaves room for caches that the larger input does not fit
_TENSORS, _NODES, _MEGABYTES = 10_000, 5_000, 1000
_ATTACKS = {
    "huge": "claims huge sizes",
    "million": "nests a million deep",
    "file: doubled modules": "shares a part exponentially often",
    "overlapping": "has overlapping records",
    "an expanded": "expands one element",
}
_COMMAND = "import sys; from ivalue.cli import main; assert not main(sys.argv[1:])"


def _cpu_seconds(job):
    gc.collect()  # or the job may pay for the garbage of those before it
    start = time.process_time()
    job()
    return time.process_time() - start


def _rows(jobs_of, size, unit):
    """Time each job that `jobs_of` gives for a size, at `size` and at ten times that."""
    for job in jobs_of(size // 100).values():  # imports and compiles
        job()
    usual = {name: _cpu_seconds(job) for name, job in jobs_of(size).items()}
    for name, job in jobs_of(size * 10).items():
        case = f"{name}, {size * 10:,} {unit}"
        yield Row(case, _cpu_seconds(job), f"{size:,} {unit}", usual[name], _IN_PROPORTION)


def _tensor_jobs(scratch, count):
    tensors = {f"layers.{n}.weight": np.full(4, n, np.float32) for n in range(count)}
    path, frames = scratch / f"{count}.pt", ivalue.encode(tensors)
    return {
        "save": lambda: ivalue.save(tensors, path),
        "load": lambda: ivalue.load(path),
        "state_dict": lambda: ivalue.state_dict(tensors),
        "encode": lambda: ivalue.encode(tensors),
        "decode": lambda: ivalue.decode(frames),
        "ivalue inspect": lambda: command("inspect", path),
        "ivalue verify": lambda: command("verify", path),
        "ivalue diff": lambda: command("diff", path, path),
        "ivalue convert": lambda: command("convert", path, path.with_suffix(".safetensors")),
    }


def _graph_jobs(count):
    nodes = (f"  %v{n + 1} : Tensor = aten::mul(%v{n}, %v0)\n" for n in range(count))
    text = f"graph(%v0 : Tensor):\n{''.join(nodes)}  return (%v{count})"
    graph = ir.parse(text)
    return {
        "parse a graph": lambda: ir.parse(text),
        "print a graph": lambda: str(graph),
        "compile and run a graph": lambda: ir.compile(graph)(np.ones(2)),
    }


def _memory_rows(scratch):
    start = peak_bytes("import ivalue.api.loading")
    code = "import sys, ivalue; ivalue.load(sys.argv[1])"
    usual, large = (
        peak_bytes(code, scratch / f"{n}.pt") - start for n in (_TENSORS, _TENSORS * 10)
    )
    case = f"memory of load, {_TENSORS * 10:,} tensors"
    yield Row(case, large, f"{_TENSORS:,} tensors", usual, _IN_PROPORTION, "B")


def _file_costs(path, megabytes):
    """Return the seconds and the peak anonymous memory of each job on a file of this size."""
    save = f"""
import sys, numpy, ivalue
tensors = {{str(n): numpy.zeros(10**8 // 4, "f4") for n in range({megabytes // 100})}}
ivalue.save(tensors, sys.argv[1])
"""
    load = "import sys, ivalue; ivalue.load(sys.argv[1], mmap=len(sys.argv) > 2)"
    jobs = {
        "save": (save, path),
        "load": (load, path),
        "load with mmap": (load, path, "mmap"),
        "ivalue inspect": (_COMMAND, "inspect", path),
        "ivalue verify": (_COMMAND, "verify", path),
        "ivalue convert": (_COMMAND, "convert", path, path.with_suffix(".safetensors")),
    }
    costs = {}
    for name, job in jobs.items():
        before = sum(os.times()[2:4])
        peak = peak_anonymous_bytes(*job)
        costs[name] = sum(os.times()[2:4]) - before, peak
    path.unlink()
    path.with_suffix(".safetensors").unlink()
    return costs


def _huge_file_rows(path):
    usual = _file_costs(path, _MEGABYTES)
    for name, (seconds, peak) in _file_costs(path, _MEGABYTES * 10).items():
        yield Row(f"{name}, 10 GB", seconds, "1 GB", usual[name][0], _IN_PROPORTION)
        case = f"anonymous memory of {name}, 10 GB"
        yield Row(case, peak, "1 GB", usual[name][1], _IN_PROPORTION, "B")


def _hostile_rows():
    """The slowest function or command on each sort of attack, under a cap of 2 GB."""
    code = "import sys; from tests.safety.gauntlet import main; main(sys.argv[1:])"
    reports = list(map(json.loads, new_process(code, *_ATTACKS)().splitlines()))
    assert not any(report["faults"] for report in reports), reports
    for words, attack in _ATTACKS.items():
        slowest = max(max(r["seconds"].values()) for r in reports if words in r["case"])
        yield Row(f"slowest job on input that {attack}", slowest, "the bound", 2, 1)


def run(scratch):
    yield from _rows(partial(_tensor_jobs, scratch), _TENSORS, "tensors")
    yield from _memory_rows(scratch)
    yield from _rows(_graph_jobs, _NODES, "nodes")
    yield from _hostile_rows()
    if os.environ.get("IVALUE_HUGE_FILE"):
        yield from _huge_file_rows(scratch / "huge.pt")
