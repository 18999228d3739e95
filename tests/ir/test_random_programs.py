"""Random programs give the results of torch's interpreter, however they were compiled."""

import pytest
import torch

import ivalue
from ivalue import ir
from tests.ir import random_views
from tests.ir.oracle import assert_same, for_back_end
from tests.ir.programs import sample
from tests.ir.random_programs import source

CALLS = [(sample(2, 2), sample(4)[:].view(2, 2), n, n > 2) for n in (3, 3, 3, 0, 1, 2, 4, 4, 4, 3)]


def check_seed(seed):
    function = torch.jit.CompilationUnit(source(seed)).f
    graph = ir.parse(str(function.graph))
    rewritten = ir.remove_dead_code(ir.fold_constants(graph.clone()))
    plain, optimized = ir.compile(rewritten, optimize=False), ir.compile(graph)
    on_torch = ir.compile(graph, "torch")
    for arguments in CALLS:
        with torch.jit.optimized_execution(False):
            expected = function(*arguments)
        arrays = [for_back_end(argument, "numpy") for argument in arguments]
        result = optimized(*arrays)
        assert_same(result, expected)
        assert ivalue.diff(result, plain(*arrays)) == []
        assert_same(arrays, list(arguments))
        assert_same(on_torch(*arguments), expected)
        # A later call would show it if the function had kept any of these.
        for tensor in result[:3]:
            tensor[...] = 99


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_matches_torch(seed):
    check_seed(seed)


@pytest.mark.parametrize("seed", range(30))
def test_random_views_match_torch_as_shapes_change(seed):
    function = torch.jit.CompilationUnit(random_views.source(seed)).f
    graph = ir.parse(str(function.graph))
    compiled = {tensors: ir.compile(graph, tensors) for tensors in ("numpy", "torch")}
    for sizes in (2, 2), (2, 2), (2, 2), (3, 0), (3, 0), (1, 1), (1, 1):
        try:
            with torch.jit.optimized_execution(False):
                expected = function(*(written := random_views.arguments(*sizes)))
        except RuntimeError:
            assert sizes != (2, 2)  # those that the program was written for
            continue
        for tensors, run in compiled.items():
            x, y, n = random_views.arguments(*sizes)
            given = (x, y, n) if tensors == "torch" else (x.numpy(), y.numpy(), n)
            assert ivalue.diff((run(*given), given), (expected, written)) == []
