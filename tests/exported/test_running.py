"""Exported models against eager torch. IVALUE_ALL_SAMPLES=1 decomposes every one of them."""

import copy
import io
import os

import pytest

pytest.importorskip("torch")
import torch
from torch.utils._pytree import tree_map_only

import ivalue
from ivalue.tensors.bridge import to_numpy
from tests.exported import zoo
from tests.exported.comparing import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DECOMPOSED = ("training_batch_norm", "changed_argument", "recurrent", "algebra")
EVERY = [name for name in zoo.CASES if name != "autocast"]  # whose einsum torch cannot decompose
FORMS = [(name, False) for name in zoo.CASES]
FORMS += [(it, True) for it in (EVERY if os.environ.get("IVALUE_ALL_SAMPLES") else DECOMPOSED)]


def compare(name, model, tensors):
    reference, tolerance = zoo.eager(name), 2e-2 if name == "autocast" else 1e-3
    for size in 3, 5, 4, 5, 5, 5:
        theirs = zoo.CASES[name][1](size)
        ours = copy.deepcopy(theirs)
        if tensors == "numpy":
            ours = tree_map_only(torch.Tensor, to_numpy, ours)
        with torch.no_grad():
            expected = reference(*theirs[0], **theirs[1])
        assert_same(model(*ours[0], **ours[1]), expected, tolerance)
        assert_same(ours, theirs)
    state, expected = model.state_dict(), reference.state_dict()
    assert_same(dict(sorted(state.items())), dict(sorted(expected.items())))


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
@pytest.mark.parametrize(("name", "decomposed"), FORMS)
def test_results_arguments_and_state_are_torchs(name, decomposed, tensors):
    model = ivalue.load(zoo.archive_of(name, decomposed), tensors=tensors)
    assert model.missing() == []
    compare(name, model, tensors)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tensors", ["numpy", "torch"])
@pytest.mark.parametrize("name", ["tied", "changed_buffers", "cond"])
def test_torch_loads_what_is_saved_back(name, tensors):
    ivalue.save(ivalue.load(zoo.archive_of(name), tensors=tensors), buffer := io.BytesIO())
    buffer.seek(0)
    compare(name, torch.export.load(buffer).module().requires_grad_(False), "torch")
    compare(name, ivalue.load(buffer.getvalue()), "numpy")
