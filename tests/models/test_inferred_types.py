"""The types inferred for whole models, with symbolic sizes, against every value of their runs."""

import torch

import ivalue
from ivalue import ir
from ivalue.operators.abstract import abstract_of
from ivalue.passes.type_inference import infer_types
from ivalue.types import TensorType, model
from ivalue.types.sizes import symbol
from tests.cases import each_case
from tests.operators.type_rules import holds
from tests.script.oracle import converted

CHECKED = model.TENSOR, model.INT, model.BOOL


def generalised(values, symbols):
    """Return what the arguments of several calls share. `symbols` names the sizes that vary."""
    first = values[0]
    if not isinstance(first, TensorType):
        return first if isinstance(first, int | None) and len(set(values)) == 1 else model.ANY
    columns = zip(*(it.shape for it in values), strict=True)
    shape = [
        it[0] if len(set(it)) == 1 else symbol(symbols.setdefault(it, f"s{len(symbols)}"))
        for it in columns
    ]
    return TensorType(first.dtype, tuple(shape))


def inferred(path):
    calls = torch.load(path.with_suffix(".calls.pt"), weights_only=True)
    module, symbols = ivalue.load(path), {}
    graph, declared = module.forward.inlined_graph, module.forward.schema.arguments[1:]
    calls = [[*converted(it, "numpy"), *(a.default for a in declared[len(it) :])] for it in calls]
    inputs = [generalised(it, symbols) for it in zip(*map(abstract_of, calls), strict=True)]
    return module, graph, infer_types(graph, [module, *inputs]), calls, symbols


@each_case("models/*.pt", lambda it: not any(w in it.name for w in (".calls", "forces", "pinn")))
def test_every_tensor_of_a_model_is_as_inferred(path):
    module, graph, found, calls, symbols = inferred(path)
    values = [it for node in graph.nodes() for it in node.outputs if it.type in CHECKED]
    first = len(graph.outputs)
    for value in values:
        graph.add_output(value)
    run = ir.compile(graph, linker=module._code.linker, optimize=False)
    sizes = {name: column[-1] for column, name in symbols.items()}
    for value, actual in zip(values, run(module, *calls[-1])[first:], strict=True):
        if actual is not None:  # a variable that the path taken never set
            assert holds(found[value], actual, sizes), (value.node, abstract_of(actual))
