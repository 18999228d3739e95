"""Decomposing whole graphs: control flow, lists, sizes, and what is kept or left."""

import numpy as np
import pytest
import torch

import ivalue
from ivalue import ir
from ivalue.ir.overloads import check_schemas
from ivalue.operators.kernel_table import is_builtin
from ivalue.passes.decompose.rewriting import decompose
from ivalue.passes.decompose.table import CORE
from tests.ir.oracle import assert_same, typed_graph


def operators(graph):
    names = [node.overload for node in graph.walk() if node.overload]
    return [name for name in names if not is_builtin(name)]


def check(source, types, calls, keep=()):
    function, graph = typed_graph(source, *types)
    decomposed, left = decompose(graph, keep)
    decomposed.verify()
    check_schemas(decomposed)
    assert not left
    run = ir.compile(decomposed, optimize=False)
    for call in calls:
        arrays = [it.numpy() if isinstance(it, torch.Tensor) else it for it in call]
        assert_same(run(*arrays), function(*call))
    return decomposed


ROWS = [(torch.randn(n, 4),) for n in (2, 5, 1)]


def test_what_is_kept_stays_whole_in_its_normal_form():
    source = """
def f(x):
    return torch.softmax(torch.layer_norm(x, [4]), -1, torch.float64)
"""
    assert set(operators(check(source, ["Float(n, 4)"], ROWS))) <= CORE
    kept = check(source, ["Float(n, 4)"], ROWS, {"aten::softmax", "aten::layer_norm"})
    assert operators(kept) == ["aten::layer_norm", "aten::to.dtype", "aten::softmax.int"]
    assert "int = prim::Constant[value=1]" in str(kept.outputs[0].node.input(1).node)


def test_queries_and_branches_on_types_are_folded():
    source = """
def f(x):
    if x.dim() == 2 and x.size(1) == 4 and x.dtype == torch.float32:
        return x.reshape(x.size()[:-1] + [2, 2]).sum(-1)
    return x
"""
    graph = check(source, ["Float(n, 4)"], ROWS)
    assert not graph.find_all("prim::If")
    assert graph.outputs[0].type.schema_str == "Float(n, 2)"


def test_branches_and_loops_keep_the_sizes_that_hold_on_every_path():
    source = """
def f(x, n: int):
    grown, y = x, x
    for i in range(n):
        grown = torch.cat([grown, torch.selu(y) * i])
        y = y.roll(1, 0) if bool(y.sum() > 0) else y.flip(1) - 1
    return grown.mean(0), y
"""
    graph = check(source, ["Float(n, 4)"], [(x, n) for (x,) in ROWS for n in (0, 3)])
    assert [it.type.schema_str for it in graph.outputs[0].node.inputs] == [
        "Float(4)",
        "Float(n, 4)",
    ]


def test_sizes_whose_expressions_grow_long_still_have_values():
    steps = "    x = x[1:-1].repeat(2, 1)[: len(x) // 2 + 3]\n" * 4
    source = f"def f(x):\n{steps}    return x.repeat(len(x), 1).roll(1, 0).mean(0)"
    check(source, ["Float(n, 4)"], [(torch.randn(9, 4),)])


def test_a_list_that_is_changed_stays_one_list():
    source = """
def f(x, n: int):
    sizes = x.size()
    same = sizes
    for i in range(n):
        same.append(1)
    return sizes, x.size(), x.numel() * len(sizes)
"""
    check(source, ["Float(n, 4)"], [(x, n) for (x,) in ROWS for n in (0, 2)])


def test_new_results_do_not_become_views_of_arguments_or_of_one_another():
    source = """
def f(x):
    return x.clone(), x * 1, x + 1, x + 1, torch.ones(3), x.sum().repeat(2)
"""
    run = ir.compile(check(source, ["Float(n, 4)"], ROWS))
    arrays = [x := np.zeros((2, 4), np.float32), *run(x)]
    assert all(it.flags.writeable and 0 not in it.strides for it in arrays)
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])


def test_a_squeeze_of_a_symbolic_size_refuses_the_size_1():
    run = ir.compile(check("def f(x):\n    return x.squeeze()", ["Float(n, 4)"], ROWS[:2]))
    with pytest.raises(ivalue.ScriptError, match="size of 1"):
        run(np.zeros((1, 4), np.float32))


def test_what_is_left_is_listed_with_its_reason():
    source = "def f(x, y):\n    return torch.i0(x).unbind(0), y.softmax(0)"
    left = decompose(typed_graph(source, "Float(n, 4)")[1]).left
    assert [(node.overload, reason) for node, reason in left] == [
        ("aten::i0", "it has no decomposition"),
        ("aten::unbind.int", "its rule does not know the size n"),
        ("aten::softmax.int", "its rule does not know enough of an argument of type Tensor"),
    ]


def test_a_write_in_place_is_refused():
    with pytest.raises(ivalue.GraphError, match=r"aten::relu_ writes"):
        decompose(typed_graph("def f(x):\n    return x.relu_()", "Float(n, 4)")[1])
