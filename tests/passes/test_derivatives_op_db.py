"""Each derivative, and that of each decomposition, is torch's, to the second order.

python -m tests.passes.test_derivatives_op_db PATTERN [DTYPES [SAMPLES]]   prints what differs
"""

import os
import warnings

import numpy as np
import pytest

pytest.importorskip("expecttest")
import torch
from torch.utils._pytree import tree_leaves, tree_map

import ivalue
from ivalue.calls.registry import find_schema
from ivalue.ir.program import Program
from ivalue.operators.schema_table import tags_of
from ivalue.passes.differentiate.autograd import differentiate
from ivalue.passes.differentiate.coverage import has_derivative
from ivalue.types import model
from tests.kernels import op_db
from tests.kernels.mirror import is_tensor
from tests.passes.operator_calls import GraphOfArrays, bound, run
from tests.passes.sweeps import FAIR_REASONS, SKIPPED, print_problems, sweep

SHARDS = 4
TENSORS = model.ListType(model.TENSOR)
GRADIENTS = model.ListType(model.OptionalType(model.TENSOR))
# Each vector has the sign that LAPACK's build gives it. tests/gradients has what is free of that.
WITH_ANY_SIGNS = ("aten::linalg_eigh", "aten::linalg_svd", "aten::svd")


def is_real(value):
    return is_tensor(value) and value.is_floating_point()


def weights_for(tensors):
    """Return what each result is weighted with, so that its elements count differently."""
    return [torch.arange(1.0, x.numel() + 1).to(x.dtype).sin().reshape(x.shape) for x in tensors]


def by_torch(operator, args, kwargs):
    """Return the arguments, which of their tensors count, and the gradients of both orders."""
    args, kwargs = tree_map(lambda x: x.clone() if is_tensor(x) else x, (args, kwargs))
    tensors = list(filter(is_tensor, tree_leaves((args, kwargs))))
    places = [at for at, x in enumerate(tensors) if is_real(x)]
    inputs = [tensors[at].requires_grad_() for at in places]
    results = list(enumerate(tree_leaves(operator(*args, **kwargs))))
    results = {at: x for at, x in results if is_real(x) and x.requires_grad}
    seeds = weights_for(results.values())
    options = {"create_graph": True, "allow_unused": True, "materialize_grads": True}
    first = torch.autograd.grad(list(results.values()), inputs, seeds, **options)
    try:
        pairs = zip(first, weights_for(first), strict=True)
        second = torch.autograd.grad(sum((x * w).sum() for x, w in pairs), inputs, **options)
    except RuntimeError:
        second = None
    return (
        [tensors[at] for at in places],
        places,
        dict(zip(results, seeds, strict=True)),
        first,
        second,
    )


def by_us(schema, arguments, symbolic, wanted, seeds, weights):
    builder = GraphOfArrays(symbolic)
    graph, handles = builder.graph, builder.given(arguments)
    pairs = zip(graph.inputs, builder.arrays, strict=True)
    inputs = [value for value, array in pairs if array.dtype.kind == "f"][:wanted]

    def gradients(outputs, seeds):
        lists = [graph.add("prim::ListConstruct", it, [TENSORS]).output for it in (outputs, inputs)]
        given = [builder.given(it.numpy()).value for it in seeds]
        lists.append(graph.add("prim::ListConstruct", given, [GRADIENTS]).output)
        options = map(builder.constant, (None, True, True))
        found = graph.add("aten::grad", [*lists, *options], [GRADIENTS], overload="aten::grad")
        return graph.add("prim::ListUnpack", found.outputs, [model.TENSOR] * len(inputs)).outputs

    results = []
    for value in builder.node(schema, handles).outputs:
        count = max(seeds) + 1 if value.type.parts else None
        items = count and graph.add("prim::ListUnpack", [value], [model.TENSOR] * count).outputs
        results += items or [value]
    outputs = first = gradients([results[at] for at in seeds], seeds.values())
    if weights is not None:
        outputs += gradients(first, weights)
    for value in outputs:
        graph.add_output(value)
    for node in graph.find_all("aten::grad"):
        node.set_attribute("gradient_site", 0)  # so that zeros stand for what is unused
    program = Program(graph, ("x",) * len(graph.inputs), [(it.offset,) for it in graph.inputs])
    differentiate(program)
    program.verify()
    found = run(program.graph, builder.arrays)
    return list(found) if len(outputs) > 1 else [found]


def problem_of(schema, operator, args, kwargs, symbolic):
    arguments = bound(schema, args, kwargs)
    try:
        with warnings.catch_warnings(action="ignore"):
            inputs, _, seeds, first, second = by_torch(operator, args, kwargs)
    except Exception:
        return None  # torch has no derivative here
    if any(it.dtype != torch.float64 for it in seeds.values()):
        return None
    try:
        ours = by_us(schema, arguments, symbolic, len(inputs), seeds, second and weights_for(first))
    except ivalue.GraphError as error:
        is_open = symbolic and "its rule does not know" in str(error)
        if is_open or any(it in str(error) for it in FAIR_REASONS):
            return None
        raise
    rtol, atol = (1e-6, 1e-7) if all(it.dtype == torch.float64 for it in inputs) else (1e-4, 1e-4)
    for at, (our, their) in enumerate(zip(ours, [*first, *(second or ())], strict=True)):
        their, is_first = their.to_dense().numpy(force=True), at < len(first)
        if (our.dtype, our.shape) != (their.dtype, their.shape):
            return f"type: {our.dtype}{our.shape} for {their.dtype}{their.shape}"
        scale = np.abs(their[np.isfinite(their)]).max(initial=1)
        wrong = ~np.isclose(our, their, rtol, atol * scale, equal_nan=True)
        wrong &= is_first | np.isfinite(their)
        if wrong.any():
            return f"order {2 - is_first}: {our[wrong][:3]} for {their[wrong][:3]} by {at}"
    return None


def _problem_of_sample(schema, operator, args, kwargs, symbolic):
    is_random = "nondeterministic_seeded" in tags_of(schema.full_name)
    is_random &= "attention" not in schema.name or bool(bound(schema, args, kwargs)[4])
    if (
        is_random
        or schema.name in WITH_ANY_SIGNS
        # On the CPU, torch divides some rows by the frequency of another.
        or ("embedding_bag" in schema.name and bound(schema, args, kwargs)[3])
        # By a factor that is NaN, torch gives NaN or not as the tensor has no 0 or some.
        or (schema.name == "aten::prod" and args[0].isnan().any())
        or kwargs.get("driver") not in (None, "gelsy")
        or not has_derivative(schema)
        or not any(map(is_real, tree_leaves((args, kwargs))))
    ):
        return SKIPPED
    return problem_of(schema, operator, args, kwargs, symbolic)


def check(op, dtypes, samples):
    return sweep(_problem_of_sample, op, dtypes, samples) if op.supports_autograd else ()


@pytest.mark.parametrize("shard", range(SHARDS))
def test_derivatives_are_those_of_torch(shard):
    samples = 0 if os.environ.get("IVALUE_ALL_SAMPLES") else 1
    entries = op_db.entries()[shard::SHARDS]
    outcomes = [it for op in entries for it in check(op, ["float64"], samples)]
    assert len(outcomes) > 150
    assert not [it for it in outcomes if it[1]][:10]


@pytest.mark.parametrize(
    ("name", "x", "order"),
    [
        ("linalg_norm", torch.zeros(3, 3), 2),
        ("linalg_vector_norm", torch.tensor([np.nan, 2]), np.inf),
    ],
)
def test_a_norm_without_a_derivative_gets_the_one_of_torch(name, x, order):
    operator, schema = getattr(torch.ops.aten, name).default, find_schema(f"aten::{name}")
    assert problem_of(schema, operator, (x.double(), order), {}, symbolic=False) is None


if __name__ == "__main__":
    print_problems(check, "float64")
