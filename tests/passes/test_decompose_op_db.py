"""Each decomposition gives what the operator's own kernel does, with fixed and symbolic sizes.

python -m tests.passes.test_decompose_op_db PATTERN [DTYPES [SAMPLES]]   prints what differs
"""

import os
import zlib
from functools import partial

import numpy as np
import pytest

pytest.importorskip("expecttest")

import ivalue
from ivalue.calls.quiet import quietly
from ivalue.ir.overloads import check_schemas
from ivalue.ir.verifier import verify
from ivalue.operators.kernel_table import find_kernel
from ivalue.operators.op_info import op_info
from ivalue.operators.schema_table import tags_of
from ivalue.passes.decompose import table
from ivalue.passes.decompose.rewriting import decompose
from ivalue.tensors.basics import dtype_of
from ivalue.types.model import TensorType
from ivalue.types.sizes import match_sizes
from tests.kernels import op_db
from tests.passes.operator_calls import bound, graph_of, run
from tests.passes.sweeps import FAIR_REASONS, SKIPPED, print_problems, results_problem, sweep

SHARDS = 4
WITHOUT_DECOMPOSITION = {"_fft_c2c", "_fft_r2c", "_fft_c2r", "linalg_svd", "linalg_svdvals"}
WITHOUT_DECOMPOSITION |= {"linalg_pinv.atol_rtol_tensor", "linalg_matrix_rank"}


def has_rule(schema):
    table.load_rules()
    return any(table.find_rule(it, schema) for it in (table.NORMAL_FORMS, table.DECOMPOSITIONS))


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


def problem_of(schema, operator, args, kwargs, symbolic):
    if not has_rule(schema):
        return SKIPPED
    arguments = bound(schema, args, kwargs)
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
    is_random = "nondeterministic_seeded" in tags_of(schema.full_name)
    flag = op_info(schema).is_pure_unless
    is_random &= flag is None or bool(arguments[flag])
    if problem := results_problem(schema, ours, expected, not is_random):
        return problem
    return None if left else type_problem(decomposed, arrays, results)


check = partial(sweep, problem_of)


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
    print_problems(check)
