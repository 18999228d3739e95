"""Inlining, constant folding and dead-code removal."""

import pytest

import ivalue
from ivalue import ir


def kinds(graph):
    return [node.kind.name for node in graph.walk() if node.kind != "prim::Constant"]


class Functions(ir.Linker):
    def __init__(self, **graphs):
        self.graphs = graphs

    def function(self, name):
        return self.graphs[name]


def calling_twice(name):
    return ir.parse(f"""graph(%x : int):
      %f : Function = prim::Constant[name="{name}"]()
      %y : int = prim::CallFunction(%f, %x)
      %z : int = prim::CallFunction(%f, %y)
      return (%z)""")


DIVIDE = """graph(%x : int):
  %n : int = prim::Constant[value=1000]()
  %y : int = aten::floordiv(%n, %x)
  return (%y)"""


def test_inlining_copies_callees_at_any_depth_and_keeps_their_places():
    linker = Functions(inner=ir.parse(DIVIDE), outer=calling_twice("inner"))
    graph = calling_twice("outer")
    expected = ir.compile(graph, linker=linker)(7)
    assert kinds(ir.inline(graph, linker)) == ["floordiv"] * 4
    assert ir.compile(graph)(7) == expected
    with pytest.raises(ivalue.ScriptError, match=r"(?s)CallFunction.*CallFunction.*aten::floordiv"):
        ir.compile(graph)(0)


@pytest.mark.parametrize("last", ["f0", "divide"])
def test_inlining_stops_at_recursion_and_at_exponential_growth(last):
    graphs = {f"f{at}": calling_twice(f"f{at + 1}" if at < 40 else last) for at in range(41)}
    before = str(graphs["f0"])
    with pytest.raises(ivalue.LimitError, match="inlined"):
        ir.inline(graphs["f0"], Functions(**graphs, divide=ir.parse(DIVIDE)))
    assert str(graphs["f0"]) == before


def test_folding_computes_constants_and_picks_branches():
    graph = ir.parse("""graph(%x : int):
      %two : int = prim::Constant[value=2]()
      %four : int = aten::mul(%two, %two)
      %more : bool = aten::gt(%four, %two)
      %y : int = prim::If(%more)
        block0():
          %eight : int = aten::add(%four, %four)
          %sum : int = aten::add(%x, %eight)
          -> (%sum)
        block1():
          -> (%x)
      return (%y)""")
    assert kinds(ir.fold_constants(graph)) == ["add"]
    assert ir.compile(graph)(1) == 9


@pytest.mark.parametrize(
    "call",
    [
        "int = aten::floordiv(%big, %zero)",
        "str = aten::zfill(%s, %big)",
        "int[] = prim::rangelist(%zero)",
    ],
)
def test_folding_leaves_failures_large_results_and_lists_to_the_run(call):
    graph = ir.parse(f"""graph():
      %zero : int = prim::Constant[value=0]()
      %big : int = prim::Constant[value=1000000000000]()
      %s : str = prim::Constant[value="1"]()
      %y : {call}
      return (%y)""")
    assert len(kinds(ir.fold_constants(graph))) == 1


def test_dead_code_goes_and_effects_stay():
    graph = ir.parse("""graph(%x : Tensor, %n : int, %flag : bool):
      %none : NoneType = prim::Constant()
      %unused : Tensor = aten::relu(%x)
      %written : Tensor = aten::relu_(%x)
      %drawn : Tensor = aten::bernoulli(%x, %none)
      %unknown : Tensor = demo::mystery(%x)
      %a : int, %b : int = prim::Loop(%n, %flag, %n, %n)
        block0(%i : int, %c : int, %d : int):
          %e : int = aten::add(%c, %i)
          %f : int = aten::mul(%d, %i)
          %g : Tensor = prim::If(%flag)
            block0():
              -> (%unused)
            block1():
              -> (%x)
          -> (%flag, %e, %f)
      return (%a)""")
    ir.remove_dead_code(graph).verify()
    assert kinds(graph) == ["relu_", "bernoulli", "mystery", "Loop", "add"]
    assert len(graph.outputs[0].node.outputs) == 1
