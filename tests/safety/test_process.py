"""What many jobs, threads and forks leave behind. IVALUE_LEAK_ROUNDS=100000 is the long run."""

import gc
import json
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ivalue
from tests.processes import run_without_torch
from tests.safety import repeating
from tests.safety.hostile import FILES

ROOT = Path(__file__).parents[2]
ROUNDS = int(os.environ.get("IVALUE_LEAK_ROUNDS", "1000"))

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd, fork or glibc")


@on_linux
def test_repeated_jobs_leak_neither_objects_nor_descriptors(tmp_path):
    code = """
import json
from tests.safety import repeating
for name, job in repeating.jobs(sys.argv[1]).items():
    rounds = int(sys.argv[2]) // (5 if "new names" in name else 1)  # they take far longer
    print(json.dumps([name, *repeating.growth(job, rounds)]))
"""
    lines = run_without_torch(code, tmp_path, ROUNDS, cwd=ROOT).stdout.splitlines()
    grown = {name: (objects, descriptors) for name, objects, descriptors in map(json.loads, lines)}
    assert "decode" in grown
    assert {name: it for name, it in grown.items() if it[0] > 400 or it[1]} == {}


def test_loading_changes_no_table_of_the_library(tmp_path):
    jobs = repeating.jobs(tmp_path)
    for name in "load of new names", "decode of new names", "script of new names":
        jobs[name]()
        before = repeating.tables()
        jobs[name]()
        assert repeating.tables() == before


def test_a_refusal_leaves_the_settings_of_the_process_as_they_were():
    def settings():
        python = gc.isenabled(), sys.getrecursionlimit(), sys.get_int_max_str_digits()
        return python, list(warnings.filters), np.geterr(), ivalue.limits.current()

    before = settings()
    for case in "a huge storage", "overlapping records", "safetensors: a million deep":
        with pytest.raises(ivalue.Error):
            ivalue.load(FILES[case]())
        assert settings() == before


def test_limits_belong_to_one_thread():
    data = FILES["lists just within the depth"]()
    with ivalue.limits.override(depth=10), ThreadPoolExecutor() as pool:
        assert type(pool.submit(ivalue.load, data).result()) is list
        with pytest.raises(ivalue.LimitError, match="depth=10"):
            ivalue.load(data)


@on_linux
def test_threads_and_forked_workers_load_at_once(tmp_path):
    """The threads start before any lazy import, and the forks come while they are at work."""
    chance = np.random.default_rng(0)
    weights = {f"w{n}": chance.integers(0, 99, 4 << 20 if n < 2 else 9) for n in range(50)}
    for name in "a.pt", "a.safetensors":
        ivalue.save(weights, tmp_path / name)
    code = """
import multiprocessing, pathlib, threading
from concurrent.futures import ThreadPoolExecutor
import ivalue
from tests.safety.hostile import forward_of

paths = list(pathlib.Path(sys.argv[1]).iterdir())
script = forward_of("x: Tensor) -> Tensor", "return torch.sum(x)")

def total(number):
    loaded = ivalue.load(paths[number % 2], mmap=number % 3 == 0)
    model, received = ivalue.load(script), ivalue.decode(ivalue.encode(loaded))
    return sum(int(model(each)) for each in received.values())

with ThreadPoolExecutor(6) as threads:
    totals = list(threads.map(total, range(6)))
    later = threads.map(total, range(6))
    with multiprocessing.get_context("fork").Pool(3) as workers:
        totals += workers.map_async(total, range(6)).get(200)
    print(*totals, *later)
"""
    totals = run_without_torch(code, tmp_path, cwd=ROOT).stdout.split()
    assert totals == [str(sum(each.sum() for each in weights.values()))] * 18


@on_linux
def test_no_result_depends_on_what_fresh_memory_holds():
    """glibc fills what it allocates with a byte of our choice, so a byte never written shows."""
    code = """
import hashlib, io
import numpy as np
import ivalue
from ivalue.tensors.storage import storage_root
from ivalue.values.tree.structure import reachable

def memory_of(value):
    return [storage_root(part) for part in reachable(value) if isinstance(part, np.ndarray)]

def gappy(rows):
    table = np.arange(rows * 31, dtype=np.int16).reshape(rows, 31)
    return [table[::3, ::2], table[::2, ::5], table[1:, 1], table[::-2], table[:1, :3].copy()]

tensors = dict(zip("abcdefghijklmno", gappy(3) + gappy(301) + gappy(30_001)))
tensors["s"] = ivalue.SparseTensor(ivalue.Layout.sparse_coo, (5000,), [np.array([[1]]), np.ones(1)])
padded = np.zeros(2000, np.dtype("i1,f8", align=True))
others = [padded[::2], padded[3]]
results = [ivalue.dumps([tensors, others]), tensors["s"].to_dense()]
for format, value in ("torch", [tensors, others]), ("libtorch", tensors):
    ivalue.save(value, file := io.BytesIO(), format=format)
    results += [file.getvalue(), *memory_of(ivalue.load(file.getvalue()))]
results += memory_of(ivalue.loads(results[0]))
results.append(ivalue.ops.aten.empty([5000]))
print(*(hashlib.sha256(bytes(result)).hexdigest() for result in results))
"""
    first, second = (
        run_without_torch(code, env=os.environ | {"MALLOC_PERTURB_": byte}).stdout.split()
        for byte in ("85", "170")
    )
    assert first == second and len(first) > 30
