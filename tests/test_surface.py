"""The public names, and what importing them costs."""

import ast
import builtins
import shlex
import sys
from pathlib import Path

import pytest

import ivalue
from ivalue.tensors.bridge import require_torch
from tests.processes import run_without_torch


def test_the_type_checker_sees_exactly_the_exported_names():
    tree = ast.parse(Path(ivalue.__file__).read_text(encoding="utf-8"))
    aliases = [node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)]
    assert (
        sorted(filter(None, aliases)) == dir(ivalue) == sorted([*ivalue.__all__, "inspect", "open"])
    )


def test_every_name_loads_without_torch_or_slow_imports():
    run_without_torch(
        "import ivalue\n"
        "assert 'numpy' not in sys.modules\n"
        "for name in dir(ivalue): getattr(ivalue, name)\n"
        "assert not {'ml_dtypes', 'tqdm', 'argparse'} & sys.modules.keys()"
    )


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_missing_extra_is_installed_into_this_environment(installer, monkeypatch):
    monkeypatch.setattr(sys, "executable", python := "/my envs/bin/python")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: installer == "pip" or None)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ivalue.DependencyError) as caught:
        require_torch()
    start = {
        "pip": [python, "-m", "pip", "install"],
        "uv": ["uv", "pip", "install", "--python", python],
    }
    assert shlex.split(str(caught.value).partition("with: ")[2]) == [
        *start[installer],
        "ivalue[torch]",
    ]


def test_every_error_is_also_a_built_in_one():
    errors = [getattr(ivalue, name) for name in ivalue.__all__ if name.endswith("Error")]
    for error in errors:
        expected = {base for base in error.__mro__ if hasattr(builtins, base.__name__)}
        assert issubclass(error, ivalue.Error)
        assert error is ivalue.Error or expected > set(Exception.__mro__)


def test_errors_keep_text_from_a_file_harmless():
    error = ivalue.FormatError("bad \x1b[2J\u202e").at("k\x07").within("a\rb")
    assert str(error) == "bad \\x1b[2J\\u202e at ['k\\x07']\n  in a\\rb"
