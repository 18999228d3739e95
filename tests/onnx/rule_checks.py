"""Run one call of an operator on ONNX Runtime, beside its kernel.

python -m tests.onnx.rule_checks PATTERN [DTYPES [SAMPLES]]   prints what differs on op_db
"""

import sys
from collections import defaultdict

from torch.utils._pytree import tree_leaves, tree_map

import ivalue
from ivalue.backends.onnx.models import graph_model
from ivalue.backends.onnx.sessions import Session, session_options
from ivalue.calls.registry import find_schema
from ivalue.errors import ExportError
from ivalue.ir.primitives import quietly
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.op_info import op_info
from tests.kernels import latitude, op_db
from tests.kernels.mirror import summary
from tests.passes.operator_calls import bound, calls_of, graph_of
from tests.passes.test_decompose_op_db import UNCOMPARED, difference


def run_graph(graph, arrays):
    inputs = [f"x{at}" for at in range(len(graph.inputs))]
    outputs = [f"y{at}" for at in range(len(graph.outputs))]
    model = graph_model(graph, inputs, outputs, {}, {}, lambda g: None)
    return model, Session(model, options=session_options(1)).run(arrays)


def problem_of(schema, arguments, symbolic):
    """Return what is wrong with a call in ONNX, or None. `symbolic` makes the sizes dynamic."""
    expected = tree_leaves(quietly(find_kernel(schema.full_name).run, *arguments))
    graph, arrays = graph_of(schema, arguments, symbolic)
    if not graph.outputs:
        return None
    try:
        model, ours = run_graph(graph, arrays)
    except ExportError as error:
        return f"refused: {str(error).partition(chr(10))[2]}"
    name = schema.name.removeprefix("aten::")
    skipped = (*latitude.UNSPECIFIED_RESULTS.get(name, ()), *UNCOMPARED.get(name, ()))
    if len(ours := tree_leaves(ours)) != len(expected):
        return "count: the numbers of results differ"
    for at, pair in enumerate(zip(ours, expected, strict=True)):
        has_values = not model.is_random and at not in skipped and "empty" not in name
        if (at not in skipped or "bag" not in name) and (problem := difference(*pair, has_values)):
            return problem
    return None


def check_call(name, *args, **kwargs):
    """Assert that an overload, given NumPy arrays, is right with fixed and with dynamic sizes."""
    schema = find_schema(name if "::" in name else f"aten::{name}")
    arguments = schema.binder.convert(schema.binder.arrange(args, kwargs))
    for symbolic in False, True:
        problem = problem_of(schema, arguments, symbolic)
        assert problem is None, f"{name}: {problem}"


def check(op, dtypes, samples, forms=(False, True)):
    """Yield the overload and the problem, which may be None, of each call of an op_db entry."""
    for dtype in dtypes:
        for schema, _, args, kwargs in calls_of(op, dtype, samples):
            if find_kernel(schema.full_name) is None or op_info(schema).writes:
                continue
            for symbolic in forms:
                try:
                    problem = problem_of(schema, bound(schema, args, kwargs), symbolic)
                except ivalue.OperatorError:  # the kernel's own refusal
                    continue
                except Exception as error:
                    problem = f"crashed: {error!r}"[:330]
                call = f"{'symbolic ' * symbolic}{tree_map(summary, (args, kwargs))}"
                yield schema.full_name, problem and f"{problem[:330]} in {call[:160]}"


if __name__ == "__main__":
    pattern, dtypes, samples = [*sys.argv[1:], *["", "float32", "3"][len(sys.argv) - 1 :]]
    problems, count = defaultdict(list), 0
    for op in op_db.entries(pattern):
        for name, problem in check(op, dtypes.split(","), int(samples)):
            count += 1
            if problem:
                problems[name, problem.partition(":")[0]].append(problem)
    for (name, _), texts in sorted(problems.items()):
        print(name, f"x{len(texts)}", texts[0].replace("\n", " "))
    print(sum(map(len, problems.values())), "of", count, "calls differ")
