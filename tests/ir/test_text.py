"""The text form and the drawing, beside torch's printer and parser."""

import random
import re

import numpy as np
import pytest
import torch

import ivalue
from fuzz import graph_text
from ivalue import ir
from tests.ir.oracle import assert_same, scripted
from tests.ir.programs import PROGRAMS, sample


def accepted_by_torch(text):
    try:
        return str(torch._C.parse_ir(text))
    except (RuntimeError, IndexError, ValueError):
        return None


def without_comments(text):
    return re.sub(r"(, scope: .*| # [^\"\n]*)$", "", text, flags=re.MULTILINE)


@pytest.mark.parametrize("function", [function for function, _ in PROGRAMS])
def test_printing_restores_torchs_text_and_torch_reads_it(function):
    folded = scripted(function).inlined_graph.copy()
    torch._C._jit_pass_constant_propagation(folded)
    for theirs in str(scripted(function).graph), str(folded):
        ours = str(ir.parse(theirs))
        assert str(ir.parse(ours)) == ours
        if function.__name__ != "unions":  # torch misprints its non-ASCII string
            assert ours == without_comments(theirs)
            assert accepted_by_torch(ours) == accepted_by_torch(theirs)


def test_traced_graphs_parse_and_run_with_their_small_constants():
    def function(x):
        return (x * 2 + torch.tensor([1.5, -2.0])).view(x.size(0), -1) / 0.5

    x = sample(3, 2)
    graph = ir.parse(str(torch.jit.trace(function, x, check_trace=False).graph))
    assert graph.inputs[0].type.shape == (3, 2)
    assert_same(ir.compile(ir.parse(str(graph)))(x.numpy()), function(x))
    assert_same(ir.compile(graph, "torch")(x), function(x))


@pytest.mark.parametrize(
    "export", [torch.jit.script, lambda m: torch.jit.trace(m, sample(1, 4, 8), check_trace=False)]
)
def test_graphs_of_modules_parse(export):
    layers = torch.nn.Conv1d(4, 4, 3), torch.nn.BatchNorm1d(4), torch.nn.Linear(6, 2)
    module = export(torch.nn.Sequential(*layers).eval())
    for graph in module.graph, module.inlined_graph, torch.jit.freeze(module).graph:
        parsed = ir.parse(str(graph))
        assert [node.kind for node in parsed.nodes()] == [node.kind() for node in graph.nodes()]
        assert str(ir.parse(str(parsed))) == str(parsed)


@pytest.mark.parametrize(
    "tensor",
    [sample(2, 1, 3) * 1000, sample(2, 5) / 1e4, torch.tensor([[True], [False]]), torch.ones(0, 2)],
)
def test_a_printed_tensor_is_read_to_the_digits_that_torch_shows(tensor):
    graph = torch._C.Graph()
    graph.registerOutput(graph.insertConstant(tensor))
    read = ir.constant_value(ir.parse(str(graph)).outputs[0])
    np.testing.assert_allclose(read, tensor.numpy(), rtol=1e-3, atol=1e-7, strict=True)


def test_a_tensor_that_the_text_leaves_out_raises_when_reached():
    graph = ir.parse("graph():\n  %w : Tensor = prim::Constant[value=<Tensor>]()\n  return (%w)")
    with pytest.raises(ivalue.ScriptError, match="left out this constant: <Tensor>"):
        ir.compile(graph)()


@pytest.mark.parametrize(
    ("value", "type"),
    [
        *[(-0.0, "float"), (float("-inf"), "float"), (1 - 2j, "complex"), (-(2**63), "int")],
        *[('é\n"\\\0', "str"), (True, "Optional[bool]"), ((1, ("a", None), [0.5]), None)],
        *[([], "List[str]"), ({"a": [1.0]}, None), ([None, 1], None), (np.float32([0.1, 3]), None)],
        (ivalue.Device("cuda:1"), "Device"),
    ],
)
def test_constants_survive_printing(value, type):
    graph = ir.Graph()
    graph.add_output(ir.add_constant(graph, value, type and ivalue.parse_type(type)))
    assert repr(ir.compile(ir.parse(str(graph)))()) == repr(value)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("graph(%x : Tensor):\n  return (%y)", "%y is not defined at line 2, column 11"),
        ("graph(%x : Nonsense):\n  return ()", "unknown type 'Nonsense'"),
        ("graph():\n  %a : int = relu()\n  return ()", "expected an operator such as aten::add"),
        ("graph():\n  return ()\nwith a::b_0 = graph():\n  return ()", "no node has this subgraph"),
        ("graph():\n  %a : int[] = prim::Constant[value=[1.5]]()\n  return ()", "expected int"),
    ],
)
def test_bad_text_says_where_and_why(text, problem):
    with pytest.raises(ivalue.ParseError, match=problem):
        ir.parse(text)


def test_hostile_names_stay_text_in_the_text_and_the_drawing():
    hostile = '"];\x1b[2J\n<b>&amp;\\'
    graph = ir.Graph()
    value = graph.add_input(ivalue.types.model.ClassType(hostile), hostile)
    node = graph.add(f"a::{hostile}", [value, ir.add_constant(graph, hostile)], (), {hostile: 1})
    text = str(graph)
    assert text.isascii() and "\x1b" not in text
    again = list(ir.parse(text).nodes())[-1]
    assert (again.kind, again.attributes) == (node.kind, node.attributes)
    outside_labels = re.sub(r'"(?:[^"\\\n]|\\.)*"', "", ir.to_dot(graph))
    assert re.fullmatch(r"[\w\s\[\]{}=,;>-]*", outside_labels)


def test_a_drawing_has_a_frame_for_each_block():
    drawing = ir.to_dot(ir.parse(str(scripted(PROGRAMS[1][0]).graph)))
    assert drawing.count("subgraph cluster_") == 6
    assert drawing.count("{") == drawing.count("}")


def test_damaged_text_gives_only_our_errors():
    generator, seeds = random.Random(0), list(graph_text.seeds())
    refused = 0
    for _ in range(1000):
        pieces = re.findall(rb"\w+|\W", generator.choice(seeds))
        for _ in range(generator.randint(1, 2)):
            pieces[generator.randrange(len(pieces))] = generator.choice([b"", *pieces])
        try:
            graph_text.check(b"".join(pieces))
        except ivalue.Error:
            refused += 1
    assert 0 < refused < 1000
