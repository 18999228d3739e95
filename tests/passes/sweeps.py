"""Sweep a check over the calls of torch's op_db, and compare results with those of a kernel."""

import sys
from collections import defaultdict

import numpy as np
from torch.utils._pytree import tree_leaves, tree_map

from ivalue.kernels.support.casting import widen
from ivalue.operators.kernel_table import find_kernel
from tests.kernels import latitude, op_db
from tests.kernels.mirror import TOLERANCES, summary
from tests.passes.operator_calls import calls_of

SKIPPED = object()
# Only what a rule cannot know may stop it.
FAIR_REASONS = ("default driver", "running statistics", "noise", "row to row", "real ", "bits")
# Which of equal elements is picked is not specified, nor what torch keeps for its backward pass.
UNCOMPARED = {"median": (1,), "kthvalue": (1,), "_embedding_bag": (1, 2, 3)}
UNCOMPARED |= dict.fromkeys(["embedding_bag", "_embedding_bag_forward_only"], (1, 2, 3))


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


def results_problem(schema, ours, expected, has_values):
    """Return how the results of a call differ from the kernel's, or None."""
    name, ours, expected = schema.name.removeprefix("aten::"), *map(tree_leaves, (ours, expected))
    skipped = (*latitude.UNSPECIFIED_RESULTS.get(name, ()), *UNCOMPARED.get(name, ()))
    if len(ours) != len(expected):
        return "count: the numbers of results differ"
    for at, pair in enumerate(zip(ours, expected, strict=True)):
        if at in skipped and "bag" in name:
            continue
        if problem := difference(*pair, has_values and at not in skipped):
            return problem
    return None


def sweep(problem_of, op, dtypes, samples, forms=(False, True)):
    """Yield the overload and the problem, which may be None, of each call of an op_db entry.

    `problem_of` takes a call of `calls_of` and whether sizes are symbolic. It may return SKIPPED.
    """
    calls = (call for dtype in dtypes for call in calls_of(op, dtype, samples))
    for schema, operator, args, kwargs in calls:
        for symbolic in forms if find_kernel(schema.full_name) else ():
            try:
                problem = problem_of(schema, operator, args, kwargs, symbolic)
            except Exception as error:
                problem = f"crashed: {error!r}"
            if problem is not SKIPPED:
                call = f"{'symbolic ' * symbolic}{tree_map(summary, (args, kwargs))}"
                yield schema.full_name, problem and f"{problem[:330]} in {call[:220]}"


def print_problems(check, dtypes="float32"):
    """Run `check(op, dtypes, samples)` as the command line says: PATTERN [DTYPES [SAMPLES]]."""
    pattern, dtypes, samples = [*sys.argv[1:], *["", dtypes, "4"][len(sys.argv) - 1 :]]
    problems, count = defaultdict(list), 0
    for op in op_db.entries(pattern):
        for name, problem in check(op, dtypes.split(","), int(samples)):
            count += 1
            if problem:
                problems[name, problem.partition(":")[0]].append(problem)
    for (name, _), texts in sorted(problems.items()):
        print(name, f"x{len(texts)}", texts[0].replace("\n", " "))
    print(sum(map(len, problems.values())), "of", count, "calls differ")
