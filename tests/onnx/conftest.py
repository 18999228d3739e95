import warnings

import pytest
import torch

import ivalue
from tests.models.comparing import archive, as_arrays
from tests.onnx.exporting import assert_file_gives


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def exported(path):
    """Export a scripted or traced module, and compare the file with torch on all the calls."""

    def run(module, examples, others=(), *, traces=False, tolerance=1e-4, **options):
        data = archive(module.eval(), examples[0] if traces else None)
        report = ivalue.export(ivalue.load(data), path, as_arrays(examples), **options)
        calls = [*examples, *others]
        arrays = as_arrays(calls)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            results = [as_arrays(module(*call)) for call in calls]
        assert_file_gives(path, arrays, results, tolerance)
        return report

    torch.manual_seed(0)
    return run
