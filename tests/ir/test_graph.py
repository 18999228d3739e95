"""Building and editing graphs."""

import copy
import pickle

import numpy as np
import pytest

import ivalue
from ivalue import ir
from ivalue.ir import AttributeKind, Graph, Node, Symbol

BRANCHING = """
graph(%x : Tensor, %flag : bool):
  %y : Tensor = prim::If(%flag)
    block0():
      %a : Tensor = aten::relu(%x)
      -> (%a)
    block1():
      -> (%x)
  %z : Tensor = aten::neg(%x)
  return (%z)
"""


def chain(*names):
    graph = Graph()
    for name in names:
        graph.add(f"demo::{name}")
    return graph


def names_in(block):
    return "".join(node.kind.name for node in block.nodes())


def test_symbols_are_interned_and_split_at_the_first_separator():
    symbol = Symbol("aten::add")
    assert symbol is Symbol("aten::" + "add") is pickle.loads(pickle.dumps(symbol))
    assert symbol == "aten::add" == symbol.qualified
    assert (symbol.namespace, symbol.domain) == ("namespaces::aten", "org.pytorch.aten")
    assert Symbol("a::b::c").name == "b::c"
    with pytest.raises(ivalue.Error, match="aten::add"):
        Symbol("add")


def test_a_graph_is_built_and_run():
    graph = Graph()
    x = graph.add_input("Tensor", "x")
    total = ir.add_call(graph, "aten::add", [x, ir.add_constant(graph, 2)])
    graph.add_output(total.output)
    assert total.overload == "aten::add.Scalar" == ir.node_schema(total).full_name
    assert total.graph is graph
    assert ir.compile(graph)(np.zeros(2, "f")).tolist() == [2, 2]


def test_use_lists_follow_edits():
    graph = Graph()
    x, y = graph.add_input(), graph.add_input()
    node = graph.add("demo::f", [x, y, x], ["Tensor"])
    assert x.uses == [(node, 0), (node, 2)]
    node.remove_input(0)
    assert (x.uses, y.uses) == ([(node, 1)], [(node, 0)])
    graph.add_output(x)
    x.replace_all_uses_with(y)
    assert (x.uses, node.inputs, graph.outputs) == ([], (y, y), (y,))
    with pytest.raises(ivalue.GraphError, match="expected a Value"):
        node.add_input(3)
    with pytest.raises(ivalue.GraphError, match="position"):
        node.replace_input(-1, x)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        *[("f", 1.5), ("c", 1j), ("i", 3), ("s", "x"), ("t", np.ones(1)), ("g", Graph())],
        *[("fs", [1.5]), ("cs", [1j]), ("is", [3]), ("ss", ["x"]), ("ts", [np.ones(1)])],
        *[("gs", [Graph()]), ("ty", ivalue.parse_type("int")), ("tys", [ivalue.parse_type("int")])],
        ("ival", ivalue.IValue((1, "a"))),
    ],
)
def test_an_attribute_of_each_kind_is_kept_cloned_and_printed(kind, value):
    graph = Graph()
    node = graph.add("demo::f", attributes={"a": value})
    assert node.kind_of("a") is AttributeKind(kind) is node.clone().kind_of("a")
    assert node.attribute("a", kind) == value
    assert str(ir.parse(str(graph))) == str(graph)
    with pytest.raises(ivalue.GraphError, match="expected kind"):
        node.attribute("a", "ss" if kind == "i" else "i")
    node.remove_attribute("a")
    with pytest.raises(ivalue.GraphError, match="no attribute"):
        node.attribute("a")


def test_an_attribute_of_no_kind_is_refused():
    with pytest.raises(ivalue.GraphError, match="attribute 'a'"):
        Node("demo::f", attributes={"a": [1, "x"]})


def test_nodes_are_inserted_and_moved():
    graph = chain("a", "b", "c")
    a, b, c = graph.nodes()
    c.move_before(a)
    Node("demo::d").insert_after(a)
    b.move_after(b)
    graph.prepend(Node("demo::e"))
    assert names_in(graph) == "ecadb"
    assert [node.kind.name for node in graph.nodes(reverse=True)] == list("bdace")
    with pytest.raises(ivalue.GraphError, match="no place"):
        a.insert_after(graph.return_node)


def test_a_node_cannot_move_into_itself():
    branch = next(ir.parse(BRANCHING).nodes())
    with pytest.raises(ivalue.GraphError, match="its own block"):
        branch.blocks[0].append(branch)


def test_editing_while_iterating_is_safe():
    graph = chain("a", "b", "c", "d", "e")
    a, b, c, d, e = graph.nodes()
    seen = []
    for node in graph.nodes():
        seen.append(node.kind.name)
        if node is a:
            a.destroy(), b.destroy()
        elif node is c:
            Node("demo::f").insert_after(c)
        elif node is e:
            e.move_before(d)
    assert ("".join(seen), names_in(graph)) == ("acfde", "cfed")


def test_destroying_the_block_under_a_walk_ends_it():
    graph = ir.parse(BRANCHING)
    seen = []
    for node in graph.walk():
        seen.append(node.kind.name)
        if node.kind == "aten::relu":
            node.block.owner.destroy()
    assert seen == ["If", "relu", "neg"]


def test_destroying_invalidates_every_handle_inside():
    graph = ir.parse(BRANCHING)
    branch, negation = graph.nodes()
    block = branch.blocks[0]
    inner = next(block.nodes())
    handles = [branch, branch.output, block, inner, inner.output, block.return_node]
    hashes = list(map(hash, handles))
    branch.destroy()
    assert list(map(hash, handles)) == hashes
    assert graph.inputs[0].uses == [(negation, 0)]
    for handle in handles:
        for use in repr, lambda it: it.inputs, lambda it: setattr(it, "name", "x"):
            with pytest.raises(ivalue.InvalidatedError, match="has been invalidated"):
                use(handle)
    for use in (
        lambda: negation.add_input(handles[1]),
        lambda: negation.insert_before(inner),
        lambda: graph.append(inner),
        lambda: ir.compile(block),
    ):
        with pytest.raises(ivalue.InvalidatedError):
            use()


def test_a_used_node_is_not_destroyed():
    graph = ir.parse(BRANCHING)
    with pytest.raises(ivalue.GraphError, match="output is used"):
        graph.outputs[0].node.destroy()
    graph.verify()


@pytest.mark.parametrize(
    "clone", [Graph.clone, copy.deepcopy, lambda g: pickle.loads(pickle.dumps(g))]
)
def test_a_clone_is_equal_and_apart(clone):
    graph = ir.parse(BRANCHING)
    text, other = str(graph), clone(graph)
    assert str(other) == text
    next(other.nodes()).destroy()
    assert str(graph) == text != str(other)


def test_the_verifier_finds_a_value_outside_its_scope():
    graph = ir.parse(BRANCHING)
    branch, negation = graph.nodes()
    negation.replace_input(0, branch.blocks[0].outputs[0])
    with pytest.raises(ivalue.GraphError, match=r"aten::neg: input 0 \(%a\) is not defined"):
        graph.verify()


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("prim::If(%flag)", "prim::If(%x)", "expected bool in the condition"),
        ("-> (%x)", "-> ()", "expected 1 value"),
        ("-> (%x)", "-> (%flag)", "expected Tensor in the outputs"),
        ("prim::If(%flag)", "prim::Loop(%flag, %flag)", "expected 1 block"),
        ("aten::neg(%x)", "prim::GetAttr(%x)", "attribute 'name'"),
        ("aten::neg(%x)", "prim::CallFunction(%x)", "type Function"),
    ],
)
def test_the_verifier_checks_structural_nodes(old, new, problem):
    with pytest.raises(ivalue.GraphError, match=problem):
        ir.parse(BRANCHING.replace(old, new))


def test_what_is_no_node_or_no_int64_is_refused():
    graph = ir.Graph()
    node = graph.add("my::op")
    for edit in graph.append, graph.prepend, node.insert_before, node.insert_after:
        with pytest.raises(ivalue.GraphError, match="expected a Node, got int 3"):
            edit(3)
    with pytest.raises(ivalue.GraphError, match="'count'"):
        node.set_attribute("count", 2**63)
