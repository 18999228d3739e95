"""What the installed build of torch lacks, or does otherwise than the wheel of 2.13."""

from pathlib import Path

import pytest
import torch

FOLDER = Path(torch.__file__).parent
IS_REFERENCE_RELEASE = torch.__version__.startswith("2.13.")

needs_reference_tables = pytest.mark.skipif(
    not IS_REFERENCE_RELEASE, reason="our tables are those of torch 2.13"
)


def load_test_classes():
    """Return the C++ classes of torch's own tests, which only its wheels carry."""
    library = FOLDER / "lib" / "libtorchbind_test.so"
    if not library.exists():
        pytest.skip(f"this torch lacks {library.name}")
    torch.classes.load_library(library)
    return torch.classes._TorchScriptTesting


def skip_where_float_tests_give_integers():
    if type(torch.ops.aten.isinf.float(0.0)) is not bool:
        pytest.skip("this torch's isnan and isinf give an int, as its C library does")
