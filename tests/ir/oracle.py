"""Run a graph here and in torch, and compare."""

import copy
from functools import cache

import numpy as np
import torch

import ivalue
from ivalue import ir
from ivalue.types.parsing import parse_type


@cache
def scripted(function):
    return torch.jit.script(function)


def for_back_end(value, tensors):
    """Return a copy of an argument, so that no run sees what another wrote."""
    if isinstance(value, torch.Tensor):
        return value.clone() if tensors == "torch" else value.numpy().copy()
    return copy.deepcopy(value)


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        theirs = theirs.detach().numpy()
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-4, atol=1e-5, strict=True)
    elif isinstance(theirs, list | tuple):
        assert isinstance(ours, list) == isinstance(theirs, list)
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    else:
        assert ivalue.diff(ours, theirs) == []


def typed_graph(source, *types):
    function = torch.jit.CompilationUnit(source + "\n").f
    graph = ir.parse(str(function.inlined_graph))
    for value, type in zip(graph.inputs, types, strict=False):
        value.type = parse_type(type)
    return function, graph
