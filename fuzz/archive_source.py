"""The source of a TorchScript archive: its classes, and the graph of each function."""

from contextlib import suppress

import numpy as np

import ivalue
from ivalue.script.code import Code
from ivalue.script.syntax import SourceFile

_CONTROL = rb"""
class M(Module):
  __parameters__ = ["w", ]
  __buffers__ = []
  w : Tensor
  from : Optional[int]
  __annotations__["0"] = __torch__.M
  k : Final[Tuple[int, float]] = (1, -inf)
  def forward(self: __torch__.M,
    x: Tensor,
    n: int=-2,
    s: List[str]=["a\n\303\251"]) -> Tuple[Tensor, int]:
    _0 = uninitialized(int)
    best : Optional[int] = None
    y = x
    for i in range(torch.size(x, 0)):
      if torch.__is__(self.from, None):
        ops.prim.RaiseException("no", "builtins.ValueError")
        best0, y0 = _0, y
      else:
        best0, y0 = unchecked_cast(int, self.from), torch.div_(y, self.w)
      best, y = best0, y0
    _1 = torch.gt(n, 0)
    while _1:
      a, b = torch.max(y, 0)
      c, d, = torch.chunk(torch.full([2], 1, dtype=None), 2)
      _1 = bool(ops.other.thing(a, c, mode=1.5))
    self.from = best
    _2 = (getattr(self, "0")).forward(CONSTANTS.c0, 1, annotate(List[str], []), )
    return ((_2)[0], annotate(int, y))
"""
_CLASSES = rb"""
class E(Enum):
  A = "a"
class P(NamedTuple):
  x : __torch__.E
  y : Dict[str, List[float]]
class I(Interface):
  def get(self, n: int) -> int:
    pass
class C:
  n : int
  def __enter__(self: __torch__.C) -> int:
    return self.n
  def __exit__(self: __torch__.C, a: Any, b: Any, c: Any) -> NoneType:
    return None
  def get(self: __torch__.C, n: int) -> int:
    return n
def f(x: Tensor,
    i: __torch__.I,
    u: Union[int, str],
    d: Device=torch.device("cpu")) -> Any:
  c = __torch__.C.__new__(__torch__.C)
  with c as n:
    p = __torch__.P(__torch__.E.A, {"k": annotate(List[float], x.tolist())})
    print((p)[0:1], ((p)[0]).value, 1.-2.j, isinstance(u, (int, list)))
  def __forked_function():
    return (i).get(n, )
  future = fork(__forked_function)
  return (torch.wait(future), str(u), ((p)[1])["k"])
"""


def seeds():
    return [_CONTROL, _CLASSES]


def check(data):
    code = Code({"__torch__": SourceFile("source.py", data.decode("latin-1"))}, 3, "numpy")
    code.constants.append(np.ones(2, "float32"))
    functions = []
    for name in code.class_names():
        if (definition := code.find_class(name)) is None:
            functions.append(code.find_function(name))
        else:
            _ = definition.type, definition.attributes, definition.constants
            functions += definition.methods.values()
    code.linker.analyse(functions)
    for function in functions:
        with suppress(ivalue.Error):
            _ = function.code, function.schema().binder
            graph = code.linker.graph(function)
            graph.verify()
            _ = str(graph), [node.location.describe() for node in graph.walk() if node.location]
