"""The types in flat programs, against what runs of them give."""

import re

import numpy as np
import pytest
import torch

from ivalue import ScriptError, ir
from ivalue.ir.structures import leaves
from ivalue.passes.specialize import predicting
from ivalue.runtime.programs import program_of_graph
from ivalue.types.model import TensorType
from tests.operators.type_rules import holds

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def graph_of(body):
    source = "def f(x, y, flag: bool):\n" + "".join(f"  {line}\n" for line in body.split("; "))
    function = torch.jit.CompilationUnit(source).f
    return ir.parse(str(function.inlined_graph)), function


def result_types(graph):
    """Return those of the flat program, for an `x` of n rows, a `y` of m rows and either flag."""
    x, y = np.ones((2, 6), "f"), np.ones((3, 6), np.int64)
    sizes = {value.name: {0: name} for value, name in zip(graph.inputs, "nm", strict=False)}
    program = program_of_graph(graph, [[x, y, True], [x, y, False]], sizes)
    return [type for _, type in leaves(program.result) if isinstance(type, TensorType)]


@pytest.mark.parametrize(
    "body, wanted",
    [
        ("return x.view(x.size(0), 2, -1).transpose(0, 1)", "Float(2, n, 3)"),
        ("return x.reshape([-1] + list(x.shape[1:]) + [1])", "Float(n, 6, 1)"),
        ("return x + y", "Float(broadcast(m, n), 6)"),
        ("return x[1:] - x[:-1]", "Float(max(n - 1, 0), 6)"),
        ("return torch.zeros(512, 6)[: len(x)] + x", "Float(n, 6)"),
        ("return torch.cat([x, y]).chunk(2, 1)[1]", "Float(m + n, 3)"),
        ("return y.sum(0) / x.numel()", "Float(6)"),
        ("return torch.arange(x.size(0), dtype=y.dtype)", "Long(n)"),
        ("return x.squeeze(0)", "FloatTensor"),
        ("z = x[x[:, 0] > 0]; return z * z.sum(1, True)", "Float(u, 6)"),
        ("return x if flag else y.float()", "Float(u, 6)"),
        ("return x if flag else y", "Float(u, 6) or Long(u, 6)"),
        ("return x if x.dim() == 2 else x[0]", "Float(n, 6)"),
        ("if flag:;   raise Exception('no'); return x", "Float(n, 6)"),
        (
            "z: Optional[Tensor] = None; if flag:;   z = x; return x if z is None else z",
            "Float(u, 6)",
        ),
        ("for i in range(len(y)):;   x = x + 1; return x", "Float(n, 6)"),
        ("for i in range(len(y)):;   x = torch.cat([x, x]); return x", "Float(u, 6)"),
        ("for i in range(len(y)):;   x = x.unsqueeze(0); return x", "FloatTensor"),
        ("a = [x]; a += [x, x]; return torch.stack(a)", "Float(3, n, 6)"),
        ("a = [x]; a.append(x); return torch.stack(a)", "Float(2, n, 6)"),
        (
            "a = [x]; for i in range(len(y)):;   a.append(x); return torch.stack(a)",
            "Float(u, n, 6)",
        ),
        ("a = [x]; for i in range(len(y)):;   a.append(x[:i]); return torch.cat(a)", "Float(u, 6)"),
        ("a = [x]; b = a if flag else [x]; b.append(x); return torch.cat(a)", "Float(u, 6)"),
        ("a = [x]; b = {'k': a}; b['k'].clear(); return torch.ones(len(a))", "Float(0)"),
        ("a = list(x.shape); k = a.pop(); return x.view(a + [2, k // 2])", "Float(n, 2, 3)"),
        ("return torch.zeros(int(x.size(1) * 0.7))", "Float(4)"),
        ("z = x + 1; torch.cumsum(x[1:], 0, out=z[1:]); return z", "Float(n, 6)"),
        ("z = torch.empty(0); torch.add(x, x, out=z); return z + 1", "Float(n, 6)"),
        ("z = x + 1; z.unsqueeze_(0); return z + 1", "Float(1, n, 6)"),
        ("z = x + 1; w = z + 1; z.t_(); return w", "Float(n, 6)"),
    ],
)
def test_the_result_has_the_inferred_type(body, wanted):
    graph, function = graph_of(body)
    claims = result_types(graph)
    assert " or ".join(re.sub(r"u\d+", "u", it.schema_str) for it in claims) == wanted
    compared = 0
    for n, m, flag in (0, 1, True), (1, 0, False), (1, 3, True), (3, 3, False), (3, 1, True):
        try:
            result = function(torch.randn(n, 6), torch.ones(m, 6).long(), flag)
        except (RuntimeError, torch.jit.Error):
            continue
        assert any(holds(claim, result, {"n": n, "m": m}) for claim in claims)
        compared += 1
    assert compared


def test_sizes_are_followed_through_the_tensors_of_a_trace():
    text = """graph(%x : Tensor):
      %zero : int = prim::Constant[value=0]()
      %no : bool = prim::Constant[value=0]()
      %two : int = prim::Constant[value=2]()
      %n : int = aten::size(%x, %zero)
      %t : Tensor = prim::NumToTensor(%n)
      %u : Tensor = aten::mul(%t, %two)
      %before : int = aten::Int(%u)
      %v : Tensor = aten::detach(%u)
      %w : Tensor = aten::mul_(%v, %two)
      %after : int = aten::Int(%u)
      %sizes : int[] = prim::ListConstruct(%before, %after)
      %y : Tensor = aten::expand(%t, %sizes, %no)
      return (%y)"""
    program = program_of_graph(ir.parse(text), [[np.ones(3, "f")]], {"x": {0: "n"}})
    assert re.fullmatch(r"Long\(2\*n, u\d+\)", program.graph.outputs[0].type.schema_str)


def nested_loops(depth):
    lines = [f"{' ' * at}for i{at} in range(len(y)):" for at in range(depth)]
    return graph_of("; ".join([*lines, " " * depth + "x = torch.cat([x, x])", "return x"]))[0]


def test_nested_loops_are_typed_or_refused():
    (claim,) = result_types(nested_loops(8))
    assert holds(claim, np.zeros((8, 6), "f"), {"n": 1, "m": 1})
    with pytest.raises(ScriptError, match="too many steps"):
        result_types(nested_loops(18))


def test_a_list_that_keeps_doubling_is_left_to_the_run():
    graph, _ = graph_of("a = [1]; " + "a = a + a; " * 60 + "return x.view(a)")
    assert [it.schema_str for it in result_types(graph)] == ["FloatTensor"]


def test_layouts_on_torch_come_from_rules_and_a_failing_call_still_fails(monkeypatch):
    predicted, predict = [], predicting.predict
    monkeypatch.setattr(predicting, "predict", lambda *it: predicted.append(it) or predict(*it))
    graph, _ = graph_of("z = x + y; return sum([z.size(0), z.size(1), z.dim(), z.numel(), len(z)])")
    run, x = ir.compile(graph, "torch"), torch.ones(2, 3)
    for _ in range(100):
        assert run(x, x, True) == 15
        with pytest.raises(Exception, match="size of tensor"):
            run(x, torch.ones(2, 4), True)
    assert predicted
