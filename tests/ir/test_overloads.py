"""Overloads are chosen as torch's compiler chooses them."""

import pytest
import torch

import ivalue
from ivalue import ir


@pytest.mark.parametrize(
    ("name", "types", "keywords"),
    [
        ("add", ["Tensor", "Tensor"], {}),
        ("add", ["Tensor", "int"], {}),
        ("add", ["Tensor", "Tensor"], {"alpha": "Tensor"}),
        ("add", ["int", "float"], {}),
        ("add", ["List[int]", "List[int]"], {}),
        ("zeros", ["int", "int"], {"device": "str"}),
        ("reshape", ["Tensor", "Tuple[int, int]"], {}),
        ("max_pool2d", ["Tensor", "int"], {"ceil_mode": "bool"}),
        ("max", ["Tensor", "int"], {}),
        ("sum", ["Tensor", "int"], {}),
        ("div", ["Tensor", "Tensor"], {"rounding_mode": "str"}),
        ("select", ["Tensor", "int", "Tensor"], {}),
        ("clamp", ["Tensor"], {"max": "float"}),
        ("relu", [], {"input": "Tensor"}),
    ],
)
def test_a_call_gets_the_overload_and_conversions_of_torch(name, types, keywords):
    parameters = {f"a{at}": type for at, type in enumerate(types)} | keywords
    listed = ", ".join(f"{key}: {type}" for key, type in parameters.items())
    passed = ", ".join(f"{key}={key}" if key in keywords else key for key in parameters)
    unit = torch.jit.CompilationUnit(f"def f({listed}):\n  return torch.{name}({passed})\n")
    theirs = unit.f.graph.findNode(f"aten::{name}")

    graph = ir.Graph()
    args = [graph.add_input(type) for type in types]
    kwargs = {key: graph.add_input(type) for key, type in keywords.items()}
    node = ir.add_call(graph, f"aten::{name}", args, kwargs)
    assert str(ir.node_schema(node)) == theirs.schema()
    assert [str(it.type) for it in node.outputs] == [
        it.type().annotation_str for it in theirs.outputs()
    ]
    node.overload = None
    assert str(ir.node_schema(node)) == theirs.schema()


def test_a_call_that_fits_nothing_lists_the_overloads_and_adds_no_node():
    graph = ir.Graph()
    with pytest.raises(ivalue.BindError, match=r"(?s)takes \(str\).*aten::relu\(Tensor self\)"):
        ir.add_call(graph, "aten::relu", [graph.add_input("str")])
    with pytest.raises(ivalue.MissingOperatorError, match="demo::nothing"):
        ir.add_call(graph, "demo::nothing")
    assert not list(graph.nodes())


def test_a_bool_becomes_an_int_where_a_scalar_is_wanted():
    graph = ir.Graph()
    call = ir.add_call(graph, "aten::mul", [graph.add_input("Tensor"), graph.add_input("bool")])
    assert (call.overload, call.inputs[1].node.overload) == ("aten::mul.Scalar", "aten::Int.bool")
