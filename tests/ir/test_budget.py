"""Code that runs while a file is being loaded is bounded, and leaves the process as it was."""

import pytest
import torch

import ivalue
from ivalue import ir
from ivalue.runtime.executor import Executor


def run_bounded(body, tensors="numpy"):
    function = torch.jit.CompilationUnit(f"def f():\n    {body}\n").f
    return Executor(tensors=tensors).run_bounded(ir.parse(str(function.graph)), [])


def test_an_empty_tensor_cannot_be_reduced_to_a_huge_one():
    with pytest.raises(ivalue.LimitError):
        run_bounded("return torch.zeros(1, 0).expand(1000000000, 0).sum(1)")


def test_seeding_is_refused():
    with pytest.raises(ivalue.LimitError, match="manual_seed"):
        run_bounded("torch.manual_seed(1)")


def test_the_grad_mode_is_put_back():
    run_bounded("torch.set_grad_enabled(False)", "torch")
    assert torch.is_grad_enabled()


def test_empty_tensors_hold_zeros_on_torch():
    for _ in range(4):
        assert not run_bounded("return torch.empty(64)", "torch").any()
        torch.ones(64)
