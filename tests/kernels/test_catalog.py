import subprocess
import sys
from pathlib import Path

from ivalue.calls.registry import find_schema
from ivalue.kernels.catalog import INDEX_PATH
from ivalue.operators.kernel_table import all_kernels
from tests.processes import run_without_torch

GENERATOR = Path(__file__).parents[2] / "scripts" / "generate_kernel_index.py"


def printed_by(code):
    return run_without_torch(code).stdout.split()


def test_every_kernel_names_an_overload_that_exists():
    assert [name for name in all_kernels() if find_schema(name) is None] == []


def test_the_index_is_up_to_date(tmp_path):
    subprocess.run([sys.executable, GENERATOR, tmp_path / "index"], check=True)
    is_same = (tmp_path / "index").read_text() == Path(INDEX_PATH).read_text()
    assert is_same, f"run {GENERATOR.name}"


def test_a_call_loads_only_the_family_that_it_needs():
    loaded = printed_by(
        "import sys, numpy, ivalue; ivalue.ops.aten.add_.Scalar(numpy.ones(2), 1); "
        "print(*sys.modules)"
    )
    assert "ivalue.kernels.math.arithmetic" in loaded
    assert not {"ivalue.kernels.math.sorting", "numpy.random", "ml_dtypes"} & set(loaded)


def test_loading_every_family_imports_nothing_heavy():
    loaded = printed_by(
        "import sys; from ivalue.operators.kernel_table import all_kernels; all_kernels(); "
        "print(*sys.modules)"
    )
    assert not {"numpy.random", "ml_dtypes"} & set(loaded)
