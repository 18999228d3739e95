"""Real models become flat programs: typed, with nothing left but operators, branches and loops."""

from copy import deepcopy
from dataclasses import replace
from operator import attrgetter

import torch

import ivalue
from ivalue.runtime.programs import arguments_of
from ivalue.types.model import TensorType
from tests.cases import each_case
from tests.corpus import each_entry
from tests.models.comparing import as_arrays, assert_close, make_argument
from tests.models.test_corpus_models import LATITUDE
from tests.operators.type_rules import holds
from tests.passes.program_passes import after_each_pass, compile_program, copy_of, program_of

DISSOLVED = {
    *("prim::CallMethod", "prim::CallFunction", "prim::GetAttr", "prim::SetAttr", "prim::fork"),
    *("prim::TupleUnpack", "prim::TupleIndex", "prim::isinstance", "prim::dtype", "aten::dim"),
}


def check_types(program, arguments):
    """Every tensor outside branches and loops has its type, with one size for each symbol."""
    graph, sizes = (program := copy_of(program)).graph, {}
    values = [*graph.inputs, *(it for node in graph.nodes() for it in node.outputs)]
    tensors = [it for it in values if isinstance(it.type, TensorType)]
    graph.return_node.set_inputs(tensors * 2)  # a single output would not come as a tuple
    results = compile_program(replace(program, result=None))(*arguments) or ()
    for value, actual in zip(tensors * 2, results, strict=True):
        assert actual is None or holds(value.type, actual, sizes), value.node


def check(path, name, calls, tolerance=1e-4, compared=lambda result: result):
    method, plain = (attrgetter(name)(ivalue.load(path)) for _ in range(2))
    program = program_of(method, calls)
    nodes = list(program.graph.walk())
    assert not {node.kind for node in nodes} & DISSOLVED
    for value in (it for node in nodes for it in node.outputs if it.use_count):
        # One model stacks values of which only the run knows whether their ranks agree.
        if isinstance(value.type, TensorType) and path.name != "metrics_correlation.pt":
            assert value.type.dtype is not None and value.type.shape is not None, value.node
    if path.name != "metrics_correlation.pt":
        check_types(
            program, arguments_of(method.owner.fork().get_method(method.name), deepcopy(calls[0]))
        )
    *_, (_, program) = after_each_pass(program, ["decompose"])  # the tests of export cover that
    run = compile_program(program)
    for call in calls:
        result = run(*arguments_of(method, call))
        assert_close(compared(result), compared(plain(*call)), tolerance)


@each_case("models/*.pt", lambda path: ".calls" not in path.name)
def test_a_case(path):
    check(path, "forward", ivalue.load(path.with_suffix(".calls.pt")))


@each_entry(lambda entry: "run" in entry)
def test_a_model_of_the_corpus(entry):
    torch.manual_seed(0)
    run, path = entry["run"], entry["path"]
    calls = [as_arrays(list(map(make_argument, run["args"]))) for _ in range(2)]
    check(path, run["method"], calls, **LATITUDE.get(path.name, {}))
