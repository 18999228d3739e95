"""Build a test environment in .venv-test, then lint, type-check and test the project.

Arguments go to pytest. Set IVALUE_CORPUS to a folder of real files to test on those too.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv-test"
TOOLS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
ORACLE = "torch==2.13.0"


def run(tool, *arguments):
    print("+", tool, *arguments, flush=True)
    # The tests run in parallel already; threads inside each would only compete.
    variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    variables.setdefault("PYTHONHASHSEED", "0")  # so that a failure can be repeated
    status = subprocess.call([TOOLS / tool, *arguments], cwd=ROOT, env=variables)
    if status:
        sys.exit(status)


if not TOOLS.exists():
    venv.create(ENVIRONMENT, with_pip=True)
run("python", "-m", "pip", "install", "--quiet", ORACLE, "--editable", ".[test]")
run("ruff", "check", ".")
run("ruff", "format", "--check", ".")
run("mypy")
run("lint-imports")
run("lint-imports", "scripts/import_cycles.toml")
run(
    "pytest", "--quiet", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile", *sys.argv[1:]
)
