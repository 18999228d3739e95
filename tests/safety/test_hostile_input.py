"""Under a cap on memory, each job ends soon in a result or our error, and does nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ivalue
from tests.processes import run_without_torch

if sys.platform != "linux":
    pytest.skip("needs fork and Linux's caps on a process", allow_module_level=True)

from tests.safety.gauntlet import CASES
from tests.safety.hostile import FILES, NASTY
from tests.safety.printing import command

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def reports():
    code = "from tests.safety.gauntlet import main; main([])"
    done = run_without_torch(code, cwd=ROOT, timeout=800)
    return {report["case"]: report for report in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("case", CASES)
def test_nothing_else_happens(case, reports):
    assert reports[case]["faults"] == {}


def test_nothing_else_happens_with_torch_tensors():
    words = "--torch", "expanded", "huge", "sparse", "nested", "control codes"
    arguments = sys.executable, "-m", "tests.safety.gauntlet", *words
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    reports = list(map(json.loads, done.stdout.splitlines()))
    assert reports and [report for report in reports if report["faults"]] == []


def test_the_watch_sees_what_it_is_there_for(tmp_path):
    code = """
import json, os
from tests.safety.watching import Watch
os.chdir(sys.argv[1])
watch = Watch()
watch("import", __import__, "this")
watch("open", lambda: open(os.devnull).close())
watch("folder", os.mkdir, "made")
watch("memory", bytearray, 3 << 30)
watch("exception", int, "x")
watch("sound", int, "1")
print(json.dumps(list(watch.faults)), file=sys.stderr)
"""
    faults = json.loads(run_without_torch(code, tmp_path, cwd=ROOT).stderr)
    assert faults == ["import", "open", "folder", "memory", "exception"]


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_a_hostile_name_is_kept_and_names_no_file(suffix, tmp_path):
    (folder := tmp_path / "a" / "b").mkdir(parents=True)
    (folder / "in").write_bytes(FILES["a tensor named with control codes"]())
    status, _ = command("convert", folder / "in", folder / f"out{suffix}", "--max-shard-size", "1")
    assert status == 0 and list(ivalue.load(folder / f"out{suffix}.index.json")) == [NASTY]
    written = {os.path.relpath(path, folder) for path in tmp_path.rglob("*") if path.is_file()}
    assert written == {"in", f"out-00001-of-00001{suffix}", f"out{suffix}.index.json"}
