"""Graph text: whatever parses must print, parse again, survive the passes, and compile."""

import contextlib
import io
import warnings

import ivalue
from ivalue import ir
from ivalue.runtime.executor import Executor

SEEDS = [
    """graph():
  %n : int = prim::Constant[value=3]()
  %yes : bool = prim::Constant[value=1]()
  %s : str = prim::Constant[value="a\\n{}"]() # file.py:1:2
  %sum : int = prim::Loop(%n, %yes, %n)
    block0(%i : int, %acc : int):
      %odd : bool = aten::gt(%i, %n)
      %next : int = prim::If(%odd)
        block0():
           = prim::RaiseException(%s)
          -> (%acc)
        block1():
          %m : int = aten::mul(%acc, %i), scope: a/b
          -> (%m)
      -> (%yes, %next)
  %text : str = aten::format(%s, %sum)
  return (%text, %sum)
""",
    """graph():
  %t : Float(2, strides=[1]) = prim::Constant[value= 1  2 [ CPUFloatType{2} ]]()
  %u : Double() = prim::Constant[value={0.5}]()
  %d : Dict(str, float[]) = prim::Constant[value={"a": [1.5, inf]}]()
  %c : (int, complex, NoneType) = prim::Constant[value=(1, 1.-2.5j, None)]()
  %v : Tensor = aten::mul(%t, %u)
  %l : Tensor[] = prim::ListConstruct(%v, %t)
  %a : Tensor, %b : Tensor = prim::ListUnpack(%l)
  %is : bool = prim::isinstance[types=[int, Tensor[]]](%l)
  %p : NamedTuple(x : Tensor, y : bool) = prim::TupleConstruct(%a, %is)
  %f : Future[Tensor] = prim::fork_0(%b)
  %r : Tensor = aten::wait(%f)
  return (%p, %r, %d, %c)
with prim::fork_0 = graph(%x : Tensor):
  %y : Tensor = aten::relu(%x)
  return (%y)
""",
    """graph():
  %e : Enum<__torch__.C> = prim::Constant[value=__torch__.C.A]()
  %o : __torch__.M = prim::CreateObject()
  %where : Device = prim::Constant[value="cpu"]()
   = prim::SetAttr[name="a"](%o, %where)
  %g : Device = prim::GetAttr[name="a"](%o)
  %name : str = prim::EnumName(%e)
  %h : Function = prim::Constant[name="h"]()
  %w : Tensor? = prim::Constant[value=<Tensor>]()
  %k : Union(int, str) = prim::CallFunction(%h, %w)
  return (%k, %g, %name)
""",
]


def seeds():
    return (seed.encode() for seed in SEEDS)


def check(data):
    graph = ir.parse(data.decode(errors="replace"))
    ir.to_dot(graph)
    try:
        again = ir.parse(str(graph))
    except ivalue.Error as error:
        raise AssertionError("printed text must parse") from error
    ir.remove_dead_code(ir.fold_constants(again))
    if not graph.inputs:
        with (
            ivalue.limits.override(load_steps=2000, inflation_floor_bytes=1 << 20),
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            Executor().run_bounded(graph, [])
            ir.compile(graph)()  # it is now known to end soon
