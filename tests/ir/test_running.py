"""Compiled graphs give torch's results, on both back ends and at every stage of optimisation."""

import pytest

from ivalue import ir
from tests.ir.oracle import assert_same, for_back_end, scripted
from tests.ir.programs import PROGRAMS

each_program = pytest.mark.parametrize(
    ("function", "calls"), PROGRAMS, ids=[function.__name__ for function, _ in PROGRAMS]
)


def check(compiled, function, calls, tensors="numpy", rounds=1):
    for arguments in calls:
        expected = function(*arguments)
        for _ in range(rounds):
            given = [for_back_end(argument, tensors) for argument in arguments]
            assert_same(compiled(*given), expected)
            assert_same(given, list(arguments))


@each_program
@pytest.mark.parametrize("tensors", ["numpy", "torch"])
@pytest.mark.parametrize("optimize", [False, True])
def test_a_program_matches_torch(function, calls, tensors, optimize):
    graph = ir.parse(str(scripted(function).inlined_graph))
    check(ir.compile(graph, tensors, optimize=optimize), scripted(function), calls, tensors, 3)


@each_program
def test_passes_keep_the_meaning(function, calls):
    graph = ir.parse(str(scripted(function).inlined_graph))
    ir.remove_dead_code(ir.fold_constants(graph)).verify()
    check(ir.compile(ir.parse(str(graph)), optimize=False), scripted(function), calls)
