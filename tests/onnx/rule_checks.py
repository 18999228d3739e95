"""Run one call of an operator on ONNX Runtime, beside its kernel.

python -m tests.onnx.rule_checks PATTERN [DTYPES [SAMPLES]]   prints what differs on op_db
"""

from functools import partial

import ivalue
from ivalue.backends.onnx.models import graph_model
from ivalue.backends.onnx.sessions import Session, session_options
from ivalue.calls.quiet import quietly
from ivalue.calls.registry import find_schema
from ivalue.errors import ExportError
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.op_info import op_info
from tests.passes.operator_calls import bound, graph_of
from tests.passes.sweeps import SKIPPED, print_problems, results_problem, sweep


def run_graph(graph, arrays):
    inputs = [f"x{at}" for at in range(len(graph.inputs))]
    outputs = [f"y{at}" for at in range(len(graph.outputs))]
    model = graph_model(graph, inputs, outputs, {}, {}, lambda g: None)
    return model, Session(model, options=session_options(1)).run(arrays)


def problem_of(schema, arguments, symbolic):
    """Return what is wrong with a call in ONNX, or None. `symbolic` makes the sizes dynamic."""
    expected = quietly(find_kernel(schema.full_name).run, *arguments)
    graph, arrays = graph_of(schema, arguments, symbolic)
    if not graph.outputs:
        return None
    try:
        model, ours = run_graph(graph, arrays)
    except ExportError as error:
        return f"refused: {str(error).partition(chr(10))[2]}"
    return results_problem(
        schema, ours, expected, not model.is_random and "empty" not in schema.name
    )


def check_call(name, *args, **kwargs):
    """Assert that an overload, given NumPy arrays, is right with fixed and with dynamic sizes."""
    schema = find_schema(name if "::" in name else f"aten::{name}")
    arguments = schema.binder.convert(schema.binder.arrange(args, kwargs))
    for symbolic in False, True:
        problem = problem_of(schema, arguments, symbolic)
        assert problem is None, f"{name}: {problem}"


def _problem_of_sample(schema, operator, args, kwargs, symbolic):
    if op_info(schema).writes:
        return SKIPPED
    try:
        return problem_of(schema, bound(schema, args, kwargs), symbolic)
    except ivalue.OperatorError:  # the kernel's own refusal
        return SKIPPED


check = partial(sweep, _problem_of_sample)

if __name__ == "__main__":
    print_problems(check)
