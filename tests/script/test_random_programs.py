"""Random programs agree with torch in their results, arguments and state, call after call."""

import copy
import random

import pytest
import torch

import ivalue
from tests.script.oracle import BACK_ENDS, archive_of, assert_same, converted, torch_load
from tests.script.random_programs import Host, methods


@pytest.fixture(scope="module")
def host():
    torch.manual_seed(0)
    return archive_of(Host().eval())


def _calls(rng):
    """Yield runs of like calls, so that code is specialised and then no longer fits."""
    for _ in range(4):
        rows, number, flag = rng.randint(1, 3), rng.randint(0, 3), rng.random() < 0.5
        for _ in range(rng.randint(1, 4)):
            optional = torch.randn(2, 3) if number % 2 else None
            y = torch.randn(2, 3) if rows > 1 else torch.randn(3, 2).t()
            yield torch.randn(rows, 3), y, number, flag, optional


def _outcome(module, arguments, edit, tensors):
    arguments = converted(arguments, tensors)
    if edit == "state":
        module.state = converted(torch.full((2, 3), 0.25), tensors)
    elif edit == "total":
        module.right.total[0] = 3
    elif edit == "step":
        module.step = 7
    try:
        result = module.run(*arguments)
    except (RuntimeError, torch.jit.Error, ivalue.ScriptError) as error:
        result = "ValueError: no" in str(error)
    return result, arguments, module.attributes()


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program(host, seed):
    scripted, rng = torch_load(host), random.Random(seed)
    for source in methods(seed):
        scripted.define(source)
    data = archive_of(scripted)
    torch.manual_seed(seed)
    theirs = torch_load(data)
    ours = {tensors: ivalue.load(data, tensors=tensors) for tensors in BACK_ENDS}
    for arguments in _calls(rng):
        edit = rng.choice(["state", "total", "step", "fork", "copy", *[None] * 10])
        with torch.no_grad(), torch.jit.optimized_execution(False):
            expected = _outcome(theirs, arguments, edit, "torch")
        for tensors, module in ours.items():
            assert_same(_outcome(module, arguments, edit, tensors), expected, tensors, 1e-3)
            if edit in ("fork", "copy"):
                ours[tensors] = module.fork() if edit == "fork" else copy.deepcopy(module)
