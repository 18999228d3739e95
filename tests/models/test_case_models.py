"""Small models of public architectures, and archives of kinds that users have reported."""

import numpy as np
import pytest
import torch

import ivalue
from tests.cases import each_case
from tests.models.comparing import as_arrays, assert_close
from tests.script.oracle import BACK_ENDS, converted, torch_load


@each_case("models/*.pt", lambda path: ".calls" not in path.name)
def test_a_model_gives_torchs_results(path):
    calls = torch.load(path.with_suffix(".calls.pt"), weights_only=True)
    theirs = torch_load(path.read_bytes())
    with torch.set_grad_enabled("forces" in path.name or "pinn" in path.name):
        expected = [as_arrays(theirs(*converted(call, "torch"))) for call in calls]
    for tensors in BACK_ENDS:
        ours = ivalue.load(path, tensors=tensors)
        results = [ours(*converted(call, tensors)) for call in calls]
        assert_close(as_arrays(results), expected, 1e-4)


@pytest.mark.parametrize("tensors", BACK_ENDS)
def test_the_reported_archives(cases, tensors):
    def run(name, values, dtype="float32"):
        module = ivalue.load(cases / f"files/{name}.jit", tensors=tensors)
        return as_arrays(module(np.array(values, dtype)))

    assert run("traced_uint8", [[1, 2, 3]], "uint8").dtype == "float32"
    product = run("autocast", [[1.001, 2.003, 3.007]])
    assert (product.dtype.name, product.item()) == ("bfloat16", 14)
    assert run("nan_to_num_1e10", [np.nan]).item() == 1e10
    assert run("non_ascii_submodule", [[1, 2, 3]])[0].shape == (1, 2)
