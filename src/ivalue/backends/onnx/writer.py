"""`Writer`: what rules add ONNX nodes with. Equal nodes are shared, and unused ones dropped."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

import numpy as np

from ivalue.backends.onnx.dtypes import computing_dtype, element_type, signature
from ivalue.backends.onnx.values import Raised, Unsupported, Var
from ivalue.tensors.basics import dtype_of
from ivalue.types.dtypes import DType
from ivalue.types.model import Type

SMALL = 256
"""Constants up to this many elements are shared by content, and cast ahead of the run."""
MOVING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Gather", "Slice", "Transpose")
"""The operators whose result has only elements of their first input."""
_KEEPS_SIGN = {*MOVING, "GatherElements", "GatherND", "Tile", "Concat", "Where", "Range", "CumSum"}
_KEEPS_SIGN |= {"Add", "Mul", "Div", "Mod", "Min", "Max", "ReduceSum"}
_BROADCASTS = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Where", "And", "Or", "Xor"}
_BROADCASTS |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_GIVES_POSITIONS = ("ArgMax", "ArgMin", "NonZero", "TopK")
_NUMBERS = {bool: DType.bool, int: DType.int64, float: DType.float64}


class OnnxNode(NamedTuple):
    kind: str
    """The operator, after its domain and `::` unless that is ONNX's own."""
    inputs: list[Var | None]
    outputs: list[Var]
    attributes: dict[str, Any]
    label: str = ""


@dataclass
class Body:
    """The main graph, a side of a branch, or the body of a loop."""

    inputs: list[Var] = field(default_factory=list)
    nodes: list[OnnxNode] = field(default_factory=list)
    outputs: list[Var] = field(default_factory=list)
    checks: list[Var] = field(default_factory=list)
    """Zeros that a run fails to compute where the model would raise."""
    least_indices: list[Var] = field(default_factory=list)
    """These become one more check, which is cheaper than one for each."""


class Writer:
    def __init__(self) -> None:
        self.main = self.body = Body()
        self.has_one_thread = False
        """The model is for a session that runs on one thread, and is not written to a file."""
        self.argument_types: Sequence[Type] = ()
        self.results: Sequence[Type] = ()
        """The types of what the running rule takes, and is to give."""
        self.makers: dict[Var, OnnxNode] = {}
        self._constants: dict[object, Var] = {}
        self._shared: ChainMap[object, list[Var]] = ChainMap()

    def op(self, kind: str, /, *inputs: Any, dtype: DType | None = None, **attributes: Any) -> Var:
        """Add a node of ONNX's own domain, and return its first output.

        An input is a `Var`, an array, None, a list of ints and `Var`s for an int64 vector, or a
        number, which takes the dtype of the other operands. Operands of a dtype that the runtime
        has no kernel for are widened, and the result is narrowed. `dtype` is that of a result
        which the inputs do not settle.
        """
        return self.ops(kind, 1, *inputs, dtype=dtype, **attributes)[0]

    def ops(
        self, kind: str, count: int, /, *inputs: Any, dtype: DType | None = None, **attributes: Any
    ) -> list[Var]:
        """As `op`, for `count` outputs."""
        found = signature(kind)
        given = [it if it is None or _is_number(it) else self.var(it) for it in inputs]
        names = _repeated(found.inputs, len(given))
        bound = {name: it.dtype for name, it in zip(names, given) if isinstance(it, Var)}  # noqa: B905
        for name, choices in found.choices.items():
            if len(choices) == 1:
                bound.setdefault(name, *choices)
        operands: list[Var | None] = []
        for name, it in zip(names, given, strict=True):
            operands.append(None if it is None else self.var(it, bound.get(name)))
            if (last := operands[-1]) is not None:
                bound.setdefault(name, last.dtype)
        if kind in _BROADCASTS:
            _require_broadcast(operands)
        own = inner = bound.get(found.main)
        if own is not None and not any(it is not None and it.is_sequence for it in operands):
            inner = computing_dtype(kind, own)
            operands = [
                self.cast(it, inner) if it is not None and name == found.main else it
                for name, it in zip(names, operands, strict=True)
            ]
        if kind == "Div" and (one := _needed_one(operands[0])) is not None:
            operands = [self.constant(np.asarray(-one)), self.op("Neg", operands[1])]
        wanted = _repeated(found.outputs, count)
        dtypes = [inner if it == found.main and inner else bound.get(it, dtype) for it in wanted]
        results = self.node(kind, operands, dtypes, attributes)
        if kind in _KEEPS_SIGN:
            results[0].is_nonnegative = all(
                it.is_nonnegative for it, name in zip(operands, names, strict=True)
                if it is not None and name == found.main
            )  # fmt: skip
        results[-1].is_nonnegative |= kind in _GIVES_POSITIONS
        return [
            self.cast(it, own) if own and name == found.main else it
            for it, name in zip(results, wanted, strict=True)
        ]

    def node(
        self,
        kind: str,
        inputs: Sequence[Var | None],
        dtypes: Sequence[DType | None],
        attributes: dict[str, Any],
        label: str = "",
    ) -> list[Var]:
        """Add a node of any domain as it is given. An attribute that is None is left out."""
        attributes = {name: it for name, it in attributes.items() if it is not None}
        key: object = kind, *inputs, *dtypes, *[(a, _key(b)) for a, b in attributes.items()]
        if key in self._shared:
            return self._shared[key]
        assert None not in dtypes, f"{kind} needs a dtype"
        outputs = [Var(self, it) for it in dtypes if it is not None]
        self.body.nodes.append(node := OnnxNode(kind, list(inputs), outputs, attributes, label))
        self.makers.update(dict.fromkeys(outputs, node))
        if not is_random(kind) and "::" not in kind:
            self._shared[key] = outputs
        return outputs

    def var(self, value: Any, dtype: DType | None = None) -> Var:
        """Return a `Var` as it is, or make one. `dtype` is for a number."""
        if isinstance(value, Var):
            return value
        if isinstance(value, list | tuple):
            return self.ints(value)
        if isinstance(value, np.ndarray | np.generic):
            return self.constant(np.asarray(value))
        if not _is_number(value):
            raise Unsupported(f"ONNX has no form for a value of the class {type(value).__name__}")
        return self.constant(_converted(np.array(value), dtype or _NUMBERS[type(value)]))

    def constant(self, array: np.ndarray[Any, Any], name: str | None = None) -> Var:
        """Return the `Var` of an array, which is not copied."""
        is_small = array.size <= SMALL and name is None
        key = (array.dtype, array.shape, array.tobytes()) if is_small else id(array)
        if key not in self._constants:
            var = self._constants[key] = Var(self, dtype_of(array), array.shape)
            element_type(var.dtype)
            var.constant, var.name = array, name
            var.is_nonnegative = is_small and array.dtype.kind == "i" and bool((array >= 0).all())
        return self._constants[key]

    def cast(self, value: Any, dtype: DType) -> Var:
        x = self.var(value, dtype)
        if x.dtype is dtype:
            return x
        if x.constant is not None and x.constant.size <= SMALL:
            return self.constant(_converted(x.constant, dtype))
        made = self.batch_transpose(x)
        if made and dtype in (DType.float16, DType.float32, DType.float64):
            # ONNX Runtime would swap the two before a MatMul, and can crash when it has.
            result = self.op("Transpose", self.cast(made.inputs[0], dtype), **made.attributes)
        else:
            (result,) = self.node("Cast", [x], [dtype], {"to": element_type(dtype)})
        result.dims = x.dims
        result.is_nonnegative = dtype is DType.int64 and (x.is_nonnegative or x.dtype is DType.bool)
        return result

    def batch_transpose(self, x: Var | None) -> OnnxNode | None:
        """Return the node that made `x`, if it is a Transpose of more than two dimensions."""
        made = None if x is None else self.makers.get(x)
        is_one = made and made.kind == "Transpose" and len(made.attributes["perm"]) > 2
        return made if is_one else None

    def ints(self, items: Sequence[Any]) -> Var:
        """Return an int64 vector of ints, and of `Var`s without dimensions."""
        return self.vector(items, DType.int64)

    def vector(self, items: Sequence[Any], dtype: DType) -> Var:
        parts: list[Var] = []
        for are_known, group in groupby(items, lambda it: not isinstance(it, Var)):
            if are_known:
                parts.append(self.constant(np.array(list(group), dtype.numpy)))
            else:
                parts += [self._as_vector(self.cast(it, dtype)) for it in group]
        if len(parts) > 1:
            return self.op("Concat", *parts, axis=0)
        return parts[0] if parts else self.constant(np.zeros(0, dtype.numpy))

    def _as_vector(self, number: Var) -> Var:
        made = self.makers.get(number)
        source = made.inputs[0] if made and made.kind == "Squeeze" else None
        is_vector = source is not None and source.dims == (1,)
        return source if source is not None and is_vector else self.op("Unsqueeze", number, [0])

    def size(self, x: Var, dim: int) -> Any:
        """Return an int if the size is fixed, and else a `Var`."""
        if x.dims is not None and isinstance(x.dims[dim], int):
            return x.dims[dim]
        dim = dim if x.dims is None else dim % x.rank
        vector = self.op("Shape", x, start=dim, end=dim + 1 or None)
        vector.dims, vector.is_nonnegative = (1,), True
        size = self.op("Squeeze", vector)
        size.dims = ()
        return size

    def sizes(self, x: Var) -> list[Any]:
        return [self.size(x, dim) for dim in range(x.rank)]

    def reshape(self, x: Var, sizes: Sequence[Any]) -> Var:
        """A size of 0 means 0."""
        may_be_zero = any(isinstance(it, Var) or it == 0 for it in sizes)
        result = self.op("Reshape", x, list(sizes), allowzero=1 if may_be_zero else None)
        result.dims = result.dims or tuple(_fixed(it) for it in sizes)
        return result

    def select(self, x: Var, dim: int, at: Any) -> Var:
        """Return one slice without its dimension. That of a stack is what was stacked."""
        made = self.makers.get(x)
        if made and made.kind == "Concat" and type(at) is int and 0 <= at < len(made.inputs):
            same = {dim} if x.dims is None else {dim % x.rank, dim % x.rank - x.rank}
            parts = [self._unsqueezed(it, same) for it in made.inputs]
            if made.attributes["axis"] in same and (part := parts[at]) is not None:
                return part if None not in parts else self.op("Gather", x, at, axis=dim)
        return self.op("Gather", x, at, axis=dim)

    def _unsqueezed(self, x: Any, dims: set[int]) -> Var | None:
        made = self.makers.get(x)
        axes = made.inputs[1] if made and made.kind == "Unsqueeze" else None
        if made is None or axes is None or axes.constant is None:
            return None
        return made.inputs[0] if axes.constant.size == 1 and axes.constant[0] in dims else None

    def full(self, sizes: Sequence[Any] | Var, value: Any, dtype: DType) -> Var:
        return self.op("Expand", self.cast(value, dtype), sizes)

    def where(self, condition: Var, chosen: Any, other: Any) -> Var:
        return self.op("Where", condition, chosen, other)

    def require(self, condition: Var | bool, message: str) -> None:
        """Make a run fail unless a bool without dimensions is true.

        ONNX has no assertion, so it is a lookup out of range, in a node named by the message.
        """
        if condition is not True:
            table, at = self.ints([0]), self.cast(~self.var(condition), DType.int64)
            self.body.checks += self.node("Gather", [table, at], [DType.int64], {}, message)

    def require_no_negative(self, indices: Var) -> Var:
        """Return indices, which ONNX would count from the end where torch refuses them."""
        is_known = indices.constant is not None and bool((indices.constant >= 0).all())
        if not (is_known or indices.is_nonnegative):
            least = self.op("ReduceMin", self.cast(indices, DType.int64), keepdims=0)
            self.body.least_indices.append(least)
        return indices

    def check_indices(self) -> None:
        """Finish the checks of the open body."""
        if found := list(dict.fromkeys(self.body.least_indices)):
            least = self.op("Min", *found) if found[1:] else found[0]
            self.require(least >= 0, "an index is negative")
            self.body.least_indices.clear()

    def checked(self) -> Var:
        """Return a zero that depends on all the checks of the open body."""
        first, *others = dict.fromkeys(self.body.checks) or [self.var(0)]
        return self.op("Max", first, *others) if others else first

    @contextmanager
    def inside(self, body: Body) -> Iterator[Body]:
        outer = self.body, self._shared
        self.body, self._shared = body, self._shared.new_child()
        try:
            yield body
            self.check_indices()
        finally:
            self.body, self._shared = outer

    def branch(
        self,
        condition: Var | bool,
        then: Callable[[], Sequence[Var]],
        otherwise: Callable[[], Sequence[Var]],
    ) -> list[Var]:
        """Return what `then` gives if `condition` holds, and else what `otherwise` gives."""
        if not isinstance(condition, Var):
            return list(then() if condition else otherwise())
        bodies = Body(), Body()
        for body, side in zip(bodies, (then, otherwise), strict=True):
            with self.inside(body):
                body.outputs = list(map(self.var, side()))
        return self.add_branch(condition, *bodies)

    def add_branch(self, condition: Var, then: Body, otherwise: Body) -> list[Var]:
        has_checks = bool(then.checks or otherwise.checks)
        for body in (then, otherwise) if has_checks else ():
            with self.inside(body):
                body.outputs.append(self.checked())
        attributes = {"then_branch": then, "else_branch": otherwise}
        return self._passed_out("If", [condition], then.outputs, attributes, has_checks)

    def loop(
        self, count: Any, condition: Any, carried: Sequence[Any], step: Callable[..., Sequence[Any]]
    ) -> list[Var]:
        """Repeat `condition, *carried = step(index, *carried)` while it holds.

        `count` may be None. Carried values keep their dtypes, and have no `dims` in `step`.
        """
        first = list(map(self.var, carried))
        with self.inside(body := self.loop_body(first)):
            body.outputs = list(map(self.var, step(body.inputs[0], *body.inputs[2:])))
        return self.add_loop(count, condition, first, body)

    def loop_body(self, carried: Sequence[Var]) -> Body:
        index, condition = Var(self, DType.int64, ()), Var(self, DType.bool, ())
        index.is_nonnegative = True
        return Body([index, condition, *map(self.like, carried)])

    def add_loop(self, count: Any, condition: Any, carried: Sequence[Var], body: Body) -> list[Var]:
        if has_checks := bool(body.checks):
            carried = [*carried, self.var(0)]
            body.inputs.append(self.like(carried[-1]))
            with self.inside(body):
                body.outputs.append(self.checked())
        inputs = [None if count is None else self.var(count), self.var(condition), *carried]
        return self._passed_out("Loop", inputs, carried, {"body": body}, has_checks)

    def like(self, model: Var) -> Var:
        """Return a new value of the same dtype and kind."""
        var = Var(self, model.dtype)
        var.is_sequence = model.is_sequence
        return var

    def _passed_out(
        self,
        kind: str,
        inputs: list[Var | None],
        models: Sequence[Var],
        attributes: dict[str, Body],
        has_checks: bool,
    ) -> list[Var]:
        outputs = list(map(self.like, models))
        self.body.nodes.append(OnnxNode(kind, inputs, outputs, attributes))
        self.body.checks += outputs[-1:] if has_checks else []
        return outputs[: len(outputs) - has_checks]


def is_random(kind: str) -> bool:
    return kind.startswith("Random") or kind in ("Multinomial", "Bernoulli")


def _is_number(value: Any) -> bool:
    return type(value) in _NUMBERS


def _require_broadcast(operands: Sequence[Var | None]) -> None:
    """Runtimes refuse a whole file for sizes that clash, even on a side that no run takes."""
    for sizes in zip_longest(*[it.dims[::-1] for it in operands if it is not None and it.dims]):
        if len(fixed := {it for it in sizes if type(it) is int and it != 1}) > 1:
            raise Raised(f"the sizes {min(fixed)} and {max(fixed)} do not broadcast")


def _needed_one(x: Var | None) -> np.ndarray[Any, Any] | None:
    """Return the array of a dividend that ONNX Runtime would wrongly drop.

    It turns `1 / y * z` into `z / y`, which rounds otherwise for ints, and loses dimensions.
    """
    array = None if x is None else x.constant
    is_one = array is not None and array.size == 1 and array.item() == 1
    return (
        array if array is not None and is_one and (array.ndim or array.dtype.kind == "i") else None
    )


def _fixed(size: Any) -> int | None:
    return size if isinstance(size, int) and size >= 0 else None


def _converted(array: np.ndarray[Any, Any], dtype: DType) -> np.ndarray[Any, Any]:
    with np.errstate(all="ignore"):
        return array.astype(dtype.numpy)


def _repeated(names: tuple[str, ...], count: int) -> tuple[str, ...]:
    return (names + names[-1:] * count)[:count]


def _key(attribute: Any) -> object:
    if isinstance(attribute, np.ndarray):
        return attribute.dtype, attribute.shape, attribute.tobytes()
    return repr(attribute)
