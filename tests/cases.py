"""Inputs with known right values, from the folder that IVALUE_CASES names."""

import os
from pathlib import Path

import pytest

CASES = Path(os.environ["IVALUE_CASES"]).resolve() if os.environ.get("IVALUE_CASES") else None


def each_case(pattern, wanted=lambda path: True):
    """Run the decorated test once for each `path` that matches; skip it without the cases."""
    paths = sorted(filter(wanted, CASES.glob(pattern))) if CASES else []
    return pytest.mark.parametrize("path", [pytest.param(path, id=path.name) for path in paths])
