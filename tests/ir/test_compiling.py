"""What `ir.compile` promises besides right answers: errors, memory, scale and confinement."""

import traceback
import weakref

import numpy as np
import pytest
import torch

import ivalue
from ivalue import ir
from ivalue.runtime.executor import Executor

both_ways = pytest.mark.parametrize("optimize", [False, True])
MATMUL = "graph(%x : Tensor, %y : Tensor):\n  %z : Tensor = aten::mm(%x, %y)\n  return (%z)"


def test_arguments_are_checked():
    function = ir.compile(ir.parse(MATMUL))
    with pytest.raises(ivalue.BindError, match="expected 2 argument"):
        function(np.ones((1, 1)))
    with pytest.raises(ivalue.BindError, match=r"expected Tensor, got int 3\n  in the input %y"):
        function(np.ones((1, 1)), 3)
    with pytest.raises(ivalue.UsageError, match="tensors="):
        ir.compile(ir.parse(MATMUL), "jax")


@both_ways
@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_an_error_shows_the_operator_and_its_line(tensors, optimize):
    function = ir.compile(ir.parse(MATMUL), tensors, optimize=optimize)
    for _ in range(3):
        with pytest.raises(ivalue.ScriptError, match=r"(?s)in aten::mm.*line 2\n +%z : Tensor"):
            function(np.ones((2, 3)), np.ones((2, 3)))


def test_gradients_flow_on_torch():
    x = torch.ones(2, 2, requires_grad=True)
    ir.compile(ir.parse(MATMUL), "torch")(x, x).sum().backward()
    assert x.grad.tolist() == [[4, 4], [4, 4]]


@both_ways
def test_a_missing_operator_is_named_when_reached_and_can_be_supplied_late(optimize):
    name = f"ir_tests::late{optimize:d}"
    text = f"graph(%x : int):\n  %y : int = {name}(%x)\n  return (%y)"
    function = ir.compile(ir.parse(text), optimize=optimize)
    with pytest.raises(ivalue.MissingOperatorError, match=name):
        function(1)

    @ivalue.operator(name)
    def late(x: int) -> int:
        return 6 // x

    assert function(2) == 3
    with pytest.raises(ZeroDivisionError) as raised:
        function(0)
    assert "line 2" in "".join(traceback.format_exception(raised.value))


@both_ways
def test_intermediates_are_freed_after_their_last_use(optimize):
    name, made = f"ir_tests::count_living{optimize:d}", []

    @ivalue.operator(name)
    def count_living(x: ivalue.Tensor) -> ivalue.Tensor:
        result = np.array(sum(reference() is not None for reference in made))
        made.append(weakref.ref(result))
        return result

    steps = "".join(f"  %{at + 1} : Tensor = {name}(%{at})\n" for at in range(5))
    graph = ir.parse(f"graph(%0 : Tensor):\n{steps}  return (%5)")
    assert ir.compile(graph, optimize=optimize)(np.array(0)) == 1


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_files_are_out_of_reach(tensors, tmp_path):
    text = "graph(%x : Tensor, %path : str):\n   = aten::save(%x, %path)\n  return ()"
    with pytest.raises(ivalue.ScriptError, match="may not call aten::save"):
        ir.compile(ir.parse(text), tensors)(np.ones(1), str(tmp_path / "leak"))
    assert not list(tmp_path.iterdir())


@both_ways
def test_attributes_of_other_things_are_out_of_reach(optimize):
    graph = ir.parse("""graph(%x : Tensor):
      %o : __torch__.M = prim::unchecked_cast(%x)
       = prim::SetAttr[name="planted"](%o, %x)
      return ()""")
    x = torch.ones(1)
    with pytest.raises(ivalue.ScriptError, match="SetAttr"):
        ir.compile(graph, "torch", optimize=optimize)(x)
    assert not vars(x)


@both_ways
def test_no_text_of_a_graph_becomes_source(optimize):
    hostile = "__class__'\")\nimport os#{0}"
    graph = ir.Graph()
    text = graph.add_input("str", hostile)
    instance = graph.add("prim::CreateObject", (), [ivalue.types.model.ClassType(hostile)]).output
    graph.add("prim::SetAttr", [instance, text], (), {"name": hostile})
    graph.add_output(instance)
    graph.add_output(
        ir.add_call(graph, "aten::add", [text, ir.add_constant(graph, hostile)]).output
    )
    function = ir.compile(graph, optimize=optimize)
    made, joined = function("a")
    assert (vars(made), joined) == ({hostile: "a"}, "a" + hostile)
    assert "def run" in ir.source_of(function)
    assert "import" not in ir.source_of(function)


def test_printed_text_cannot_drive_a_terminal(capsys):
    ir.compile(ir.parse("graph(%s : str):\n   = prim::Print(%s)\n  return ()"))("a\x1b[2J\nb")
    assert capsys.readouterr().out == "a\\x1b[2J\nb\n"


def nested(depth):
    """Loops and branches in turn, each of which adds the argument to what is inside it."""
    graph = ir.Graph()
    step, yes = graph.add_input("int"), graph.add_input("bool")
    once, block, total = ir.add_constant(graph, 1), graph, step
    for level in range(depth):
        total = ir.add_call(block, "aten::add", [total, step]).output
        node = block.add(
            *(("prim::If", [yes]) if level % 2 else ("prim::Loop", [once, yes, total]))
        )
        block.add_output(node.add_output("int"))
        block = node.add_block()
        if level % 2:
            node.add_block().add_output(total)
        else:
            block.add_input("int"), block.add_output(yes)
            total = block.add_input("int")
    block.add_output(total)
    return graph


@pytest.mark.parametrize("depth", [30, 400])
def test_nesting_deeper_than_python_compiles_still_runs(depth):
    graph = ir.remove_dead_code(ir.fold_constants(ir.parse(str(nested(depth)))))
    assert ir.compile(graph)(2, True) == 2 * (depth + 1)
    assert ir.compile(graph)(2, False) == 4
    assert ir.to_dot(graph).count("subgraph") == depth // 2 * 3


def test_nesting_past_the_limit_is_refused():
    text = str(nested(12))
    with ivalue.limits.override(depth=10), pytest.raises(ivalue.LimitError, match="depth"):
        ir.parse(text)


def test_a_long_chain_runs():
    steps = "".join(f"  %{at + 1} : float = aten::add(%{at}, %0)\n" for at in range(3000))
    graph = ir.parse(f"graph(%0 : float):\n{steps}  return (%3000)")
    assert ir.compile(graph)(1.0) == 3001


def test_endless_recursion_is_an_error():
    class Itself(ir.Linker):
        def function(self, name):
            return graph

    graph = ir.parse("""graph():
      %f : Function = prim::Constant[name="f"]()
      %y : int = prim::CallFunction(%f)
      return (%y)""")
    with pytest.raises(ivalue.ScriptError, match="RecursionError"):
        ir.compile(graph, linker=Itself())()


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        ("%y : int = aten::neg(%i)", "load_steps"),
        ("%y : Tensor = aten::zeros(%sizes, %none, %none, %none, %none)", "inflation_floor"),
        ("%y : int[] = aten::mul(%sizes, %many)", "inflation_floor"),
        ("%y : int[] = aten::add_(%sizes, %sizes)", "inflation_floor"),
        ("%n : int = prim::unchecked_cast(%sizes)\n%y : int = aten::mul(%n, %many)", "inflation"),
        ("%y : Tensor = aten::randperm(%many, %none, %none, %none, %none)", "cannot be bounded"),
    ],
)
def test_a_bounded_run_stops_before_it_takes_much_time_or_memory(step, problem):
    graph = ir.parse(f"""graph(%many : int, %sizes : int[], %yes : bool, %none : NoneType):
       = prim::Loop(%many, %yes)
        block0(%i : int):
          {step}
          -> (%yes)
      return ()""")
    with ivalue.limits.override(load_steps=10_000), pytest.raises(ivalue.LimitError, match=problem):
        Executor().run_bounded(graph, [10**12, [10**6, 10**6], True, None])
