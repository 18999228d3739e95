"""Each decomposition gives what the operator's own kernel does, with fixed and symbolic sizes.

python -m tests.passes.test_decompose_op_db PATTERN [DTYPES [SAMPLES]]   prints what differs
"""

import os
import sys
import zlib
from collections import defaultdict

import numpy as np
import pytest

pytest.importorskip("expecttest")
from torch.utils._pytree import tree_leaves, tree_map

import ivalue
from ivalue.ir.overloads import check_schemas
from ivalue.ir.primitives import quietly
from ivalue.ir.verifier import verify
from ivalue.kernels.support.casting import widen
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.op_info import op_info
from ivalue.operators.schema_table import tags_of
from ivalue.passes.decompose import table
from ivalue.passes.decompose.rewriting import decompose
from ivalue.tensors.basics import dtype_of
from ivalue.types.model import TensorType
from ivalue.types.sizes import match_sizes
from tests.kernels import latitude, op_db
from tests.kernels.mirror import TOLERANCES, summary
from tests.passes.operator_calls import bound, calls_of, graph_of, run

SHARDS = 4
WITHOUT_DECOMPOSITION = {"grid_sampler", "_fft_c2c", "_fft_r2c", "_fft_c2r"}
# Only what a rule cannot know may stop it.
FAIR_REASONS = ("singular values", "running statistics", "noise", "row to row", "real ", "bits")
# Which of equal elements is picked is not specified, nor what torch keeps for its backward pass.
UNCOMPARED = {"median": (1,), "kthvalue": (1,), "_embedding_bag": (1, 2, 3)}
UNCOMPARED |= dict.fromkeys(["embedding_bag", "_embedding_bag_forward_only"], (1, 2, 3))


def has_rule(schema):
    table.load_rules()
    return any(table.find_rule(it, schema) for it in (table.NORMAL_FORMS, table.DECOMPOSITIONS))


def difference(ours, expected, has_values):
    if not isinstance(expected, np.ndarray):
        is_same = ours == expected or (ours != ours and expected != expected)
        return None if is_same or expected is None else f"result: {ours!r} for {expected!r}"
    if (ours.dtype, ours.shape) != (expected.dtype, expected.shape):
        return f"type: {ours.dtype}{ours.shape} for {expected.dtype}{expected.shape}"
    rtol = TOLERANCES.get(expected.dtype.name, (0, 0))[1]
    ours, expected = widen(ours), widen(expected)
    with np.errstate(all="ignore"):
        atol = rtol * float(np.abs(expected[np.isfinite(expected)]).max(initial=0.1)) if rtol else 0
        wrong = ~np.isclose(ours, expected, rtol, atol, equal_nan=True)
    return (
        f"values: {ours[wrong][:3]} for {expected[wrong][:3]}"
        if has_values and wrong.any()
        else None
    )


def type_problem(graph, arrays, results):
    sizes = {}
    values = [*graph.inputs, *graph.outputs]
    for value, array in zip(values, [*arrays, *results], strict=True):
        type = value.type
        if not isinstance(type, TensorType) or not isinstance(array, np.ndarray):
            continue
        if type.dtype is not dtype_of(array) or not match_sizes(type.shape, array.shape, sizes):
            return f"declared: {type.schema_str} for {array.dtype}{array.shape}"
    return None


def problem_of(schema, arguments, symbolic):
    expected = quietly(find_kernel(schema.full_name).run, *arguments)
    graph, arrays = graph_of(schema, arguments, symbolic)
    decomposed, left = decompose(graph, {f"aten::{it}" for it in WITHOUT_DECOMPOSITION})
    verify(decomposed)
    check_schemas(decomposed)
    for node, reason in left:
        is_open = symbolic and "its rule does not know" in reason
        if not (is_open or any(it in reason for it in FAIR_REASONS)):
            return f"left: {node.overload}, {reason}"
    try:
        ours = run(decomposed, arrays)
    except ivalue.Error as error:
        return f"raised: {error}"
    results = list(ours) if len(graph.outputs) > 1 else [ours][: len(graph.outputs)]
    name = schema.name.removeprefix("aten::")
    is_random = "nondeterministic_seeded" in tags_of(schema.full_name)
    flag = op_info(schema).is_pure_unless
    is_random &= flag is None or bool(arguments[flag])
    skipped = (*latitude.UNSPECIFIED_RESULTS.get(name, ()), *UNCOMPARED.get(name, ()))
    if len(tree_leaves(ours)) != len(tree_leaves(expected)):
        return "count: the numbers of results differ"
    for at, pair in enumerate(zip(tree_leaves(ours), tree_leaves(expected), strict=True)):
        if at in skipped and "bag" in name:
            continue
        if problem := difference(*pair, not is_random and at not in skipped):
            return problem
    return None if left else type_problem(decomposed, arrays, results)


def check(op, dtypes, samples):
    """Yield each call's overload and problem, which is None if all is well."""
    for dtype in dtypes:
        for schema, _, args, kwargs in calls_of(op, dtype, samples):
            if not has_rule(schema) or find_kernel(schema.full_name) is None:
                continue
            for symbolic in False, True:
                try:
                    problem = problem_of(schema, bound(schema, args, kwargs), symbolic)
                except Exception as error:
                    problem = f"crashed: {error!r}"
                call = f"{'symbolic ' * symbolic}{tree_map(summary, (args, kwargs))}"
                yield schema.full_name, problem and f"{problem[:200]} in {call[:220]}"


@pytest.mark.parametrize("shard", range(SHARDS))
def test_decompositions_do_what_kernels_do(shard):
    outcomes = []
    for op in op_db.entries()[shard::SHARDS]:
        other = op_db.DTYPES[1 + zlib.crc32(op.full_name.encode()) % (len(op_db.DTYPES) - 1)]
        if os.environ.get("IVALUE_ALL_SAMPLES"):
            outcomes += check(op, op_db.DTYPES, 0)
        else:
            outcomes += [*check(op, ["float32"], 3), *check(op, [other], 1)]
    assert len(outcomes) > 500
    assert not [it for it in outcomes if it[1]][:10]


if __name__ == "__main__":
    pattern, dtypes, samples = [*sys.argv[1:], *["", "float32", "4"][len(sys.argv) - 1 :]]
    problems, count = defaultdict(list), 0
    for op in op_db.entries(pattern):
        for name, problem in check(op, dtypes.split(","), int(samples)):
            count += 1
            if problem:
                problems[name, problem.partition(":")[0]].append(problem)
    for (name, _), texts in sorted(problems.items()):
        print(name, f"x{len(texts)}", texts[0].replace("\n", " "))
    print(sum(map(len, problems.values())), "of", count, "calls differ")
