"""Build a test environment in .venv-test, then lint, type-check and test the project.

With --here, install the project and the test tools into the environment of this Python instead,
and run only the tests, against the torch that it has. Other arguments go to pytest. Set
IVALUE_CORPUS to a folder of real files to test on those too.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv-test"
TOOLS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
# NumPy's type stubs change with each release. This is the last one for Python 3.11.
REFERENCES = "torch==2.13.0", "numpy==2.4.*"
INSTALL = "-m", "pip", "install", "--quiet", "--editable", ".[test,torch]"
TEST = "-m", "pytest", "--quiet", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile"


def run(program, *arguments):
    print("+", Path(program).name, *arguments, flush=True)
    # The tests run in parallel already; threads inside each would only compete.
    variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    variables.setdefault("PYTHONHASHSEED", "0")  # so that a failure can be repeated
    status = subprocess.call([program, *arguments], cwd=ROOT, env=variables)
    if status:
        sys.exit(status)


if "--here" in sys.argv:
    sys.argv.remove("--here")
    python = sys.executable
    run(python, *INSTALL)
else:
    python = TOOLS / "python"
    if not TOOLS.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    run(python, *INSTALL, *REFERENCES)
    run(TOOLS / "ruff", "check", ".")
    run(TOOLS / "ruff", "format", "--check", ".")
    run(TOOLS / "mypy")
    run(TOOLS / "lint-imports")
    run(TOOLS / "lint-imports", "scripts/import_cycles.toml")
run(python, *TEST, *sys.argv[1:])
