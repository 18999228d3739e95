"""Compute on many short rows with the rows along the last dimension.

Potentials keep a few numbers for each edge, such as 32 vectors of 3. Kernels pay for each run of
elements that they loop over, and with the edges last each run is as long as there are edges.

A tensor of shape `(k*n, ...)` with `n` symbolic is then held as `(k, ..., n)`. Connected operators
are transposed together, where an estimate says that this gains more than the transposing costs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node, Value
from ivalue.operators.op_info import op_info
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.graph_builder import Step
from ivalue.passes.builder.handles import Handle, Tensor, leaves
from ivalue.passes.decompose.rewriting import Decomposer
from ivalue.types.sizes import Size, SymInt

# In nanoseconds: starting a run, transposing an element, and one row's product of matrices.
_RUN, _TRANSPOSED, _SMALL_PRODUCT = 6.0, 1.0, 150.0
_LARGEST_SMALL_PRODUCT = 4096
# An operand that is this many times narrower than the result is transposed on its own account.
_NARROWER = 8
_RESHAPES = ("aten::reshape", "aten::unsqueeze", "aten::squeeze.dims")
_ALONG_ONE = ("aten::slice.Tensor", "aten::select.int", "aten::cat")
_ALONG_SEVERAL = {"aten::sum.dim_IntList": 1, "aten::linalg_vector_norm": 2, "aten::flip": 1}


class _Rows(NamedTuple):
    length: Size
    shape: list[int]
    """That of one row, which begins with `k`."""

    @property
    def width(self) -> int:
        return prod(self.shape)


def _rows(x: Handle) -> _Rows | None:
    if not isinstance(x, Tensor) or not x.rank or not isinstance(first := x.shape[0], SymInt):
        return None
    rest = [it for it in x.shape[1:] if isinstance(it, int) and it]
    factor = max(first.terms[0][1], 1) if len(first.terms) == 1 else 1
    return _Rows(first // factor, [factor, *rest]) if len(rest) == x.rank - 1 else None


def _operands(step: Step) -> list[Tensor]:
    return [it for it in leaves(step.arguments) if isinstance(it, Tensor)]


def _run_length(shapes: list[list[Size]]) -> int:
    """Return over how many of the last elements each operand goes on, or stays, as it began."""
    length, patterns = 1, set()
    for size, *own in zip(*(it[:0:-1] for it in shapes), strict=True):
        if isinstance(size, int) and size > 1:
            patterns.add(tuple(it == 1 for it in own))
            length *= size if len(patterns) == 1 else 1
    return length


def _gain(step: Step) -> float | None:
    """Return what an operator saves on each row when it is transposed, or None if it cannot be."""
    name, result = step.schema.full_name, step.results[0] if len(step.results) == 1 else None
    operands, rows = _operands(step), _rows(result)
    if rows is None or result is None or not operands:
        return None
    found = [_rows(it) for it in operands]
    is_aligned = [it is not None and it.length == rows.length for it in found]
    x, own = operands[0], found[0]
    if op_info(step.schema).is_pointwise or name in ("aten::expand", "aten::to.dtype"):
        shapes = [[*[1] * (result.rank - it.rank), *it.shape] for it in operands if it.rank]
        is_open = any(isinstance(size, SymInt) for it in shapes for size in it[1:])
        if is_open or any(it[0] not in (1, result.shape[0]) for it in shapes):
            return None
        is_plain = all(it == result.shape for it in shapes)
        return 0 if is_plain else _RUN * rows.width / _run_length([result.shape, *shapes])
    if own is None or not is_aligned[0]:
        return None
    if name == "aten::matmul":
        y = operands[1]
        if y.rank == 2 and all(isinstance(it, int) for it in y.shape):
            return 0
        terms = rows.width * own.shape[-1]
        is_small = is_aligned[1] and x.rank == y.rank > 2 and terms <= _LARGEST_SMALL_PRODUCT
        return _SMALL_PRODUCT if is_small and x.shape[0] == y.shape[0] else None
    if not all(is_aligned):
        return None
    if name in _RESHAPES:
        return 0
    if name == "aten::permute":
        order = step.arguments[1]
        return None if order[0] else _TRANSPOSED * rows.width * (order[-1] != x.rank - 1)
    if name not in _ALONG_ONE and name not in _ALONG_SEVERAL:
        return None
    dims = [step.arguments[1]] if name in _ALONG_ONE else step.arguments[_ALONG_SEVERAL[name]]
    if not dims or min(dims) < 1:
        return None
    return (
        _RUN
        * prod(own.shape[: min(dims)])
        * len(operands)
        * (own.width > rows.width or len(operands) > 1)
    )


def _is_either_way(step: Step) -> bool:
    """Whether it is one large product, which takes and gives either layout at no cost."""
    own = _rows(step.arguments[0]) if step.schema.name == "aten::matmul" else None
    return own is not None and len(own.shape) == 2 and own.shape[0] == 1


def worth_transposing(graph: Graph, steps: Mapping[Node, Step]) -> set[Node]:
    """Return the nodes to turn, of a graph that was built in these steps."""
    gains = {
        it: gain for it in graph.walk() if it in steps and (gain := _gain(steps[it])) is not None
    }
    groups = {node: [node] for node in gains}
    widths: dict[Value, int] = {}
    for node in gains:
        tensors = [*_operands(steps[node]), *steps[node].results]
        widths |= {it.value: rows.width for it in tensors if (rows := _rows(it))}
        for x in [] if _is_either_way(steps[node]) else _operands(steps[node]):
            made, width = x.value.node, widths.get(x.value, 0)
            is_tied = node.overload == "aten::cat" or width * _NARROWER > widths[node.output]
            if made in gains and width > 1 and is_tied and groups[made] is not groups[node]:
                small, large = sorted((groups[made], groups[node]), key=len)
                large += small
                groups |= dict.fromkeys(small, large)

    def is_free(group: list[Node], user: Node) -> bool:
        if user.kind == "prim::ListConstruct":
            return all(is_free(group, it) for it, _ in user.output.uses)
        is_product = user in gains and _is_either_way(steps[user])
        return is_product or groups.get(user) is group or user.kind == "aten::size"

    profit: Counter[Node] = Counter()
    entering: set[tuple[Node, Value]] = set()
    for node, gain in gains.items():
        group, is_product = groups[node], _is_either_way(steps[node])
        is_leaving = not all(is_free(group, user) for user, _ in node.output.uses)
        profit[group[0]] += round(gain - _TRANSPOSED * (widths[node.output] - 1) * is_leaving)
        values = [] if is_product else [it.value for it in _operands(steps[node])]
        entering |= {(group[0], it) for it in values if groups.get(it.node) is not group}
    for leader, value in entering:
        profit[leader] -= round(_TRANSPOSED * (widths.get(value, 1) - 1))
    return {node for node in gains if profit[groups[node][0]] > 0}


def with_rows_last(graph: Graph, steps: Mapping[Node, Step]) -> Graph:
    """Return a graph that computes the same. Its `alias` and `detach` nodes are gone too."""
    return _Transposing(graph, worth_transposing(graph, steps)).run().graph


class _Transposing(Decomposer):
    def __init__(self, source: Graph, chosen: set[Node]) -> None:
        super().__init__(source, ())
        self._chosen = chosen
        self._transposed: dict[Value, Tensor] = {}

    def is_kept(self, schema: Schema) -> bool:
        return op_info(schema).gives_new_tensors or schema.name == "aten::sum_to_size"

    def node(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        results = super().node(node, inputs)
        if node not in self._chosen or results[0].value in self._transposed:
            return results
        step = self.steps.get(results[0].value.node)
        if step is None or step.results != results or _gain(step) is None:
            return results
        rows = _rows(result := results[0])
        assert rows is not None
        transposed = self._computed(step).reshape([*rows.shape, rows.length])
        upright = transposed.reshape([rows.width, rows.length]).t()
        if rows.width > 1:
            upright = self._contiguous(upright)
        shaped = upright.reshape(result.shape)
        self._transposed[upright.value] = self._transposed[shaped.value] = transposed
        return [shaped]

    def _contiguous(self, x: Tensor) -> Tensor:
        copy: Tensor = self.add(self.schema_of("contiguous."), [x, 0])[0]
        return copy

    def _matrix(self, x: Tensor, rows: _Rows) -> Tensor:
        """Return the view of shape `(width, n)` of a tensor, in whichever layout it is."""
        if x.value in self._transposed:
            return self._transposed[x.value].reshape([rows.width, rows.length])
        return x.reshape([rows.length, rows.width]).t()

    def _transpose(self, x: Handle, rank: int = 0) -> Handle:
        """Return an argument with the rows last. With a `rank`, it broadcasts to that."""
        if isinstance(x, list):
            return [self._transpose(it, rank) for it in x]
        if not isinstance(x, Tensor) or not x.rank:
            return x
        if (rows := _rows(x)) is None or x.rank < rank:
            return x[..., None]
        matrix = self._matrix(x, rows)
        if x.value not in self._transposed and rows.width > 1:
            matrix = self._contiguous(matrix)
        return matrix.reshape([*rows.shape, rows.length])

    def _computed(self, step: Step) -> Tensor:
        (x, *options), name, (result,) = step.arguments, step.schema.full_name, step.results
        rows: Any = _rows(result)
        if name in _RESHAPES:
            transposed: Tensor = self._transpose(x)
        elif name == "aten::expand":
            transposed = self._transpose(x, result.rank).expand([*rows.shape, rows.length])
        elif name == "aten::permute":
            transposed = self._transpose(x).permute([*options[0], x.rank])
        elif name == "aten::matmul":
            transposed = self._product(step)
        else:
            rank = result.rank if op_info(step.schema).is_pointwise else 0
            (transposed,) = self.apply(
                step.schema, [self._transpose(it, rank) for it in step.arguments]
            )
        return transposed

    def _product(self, step: Step) -> Tensor:
        x, y = _operands(step)
        if _is_either_way(step):
            rows: Any = _rows(x)
            return y.t().matmul(self._matrix(x, rows))
        if y.rank == 2:
            return y.t().matmul(self._transpose(x))
        terms: Tensor = self._transpose(x)[..., None, :] * self._transpose(y)[..., None, :, :, :]
        return terms.sum([terms.rank - 3])

    def apply(self, schema: Schema, arguments: list[Handle]) -> list[Handle]:
        x: Handle = arguments[0] if arguments else None
        if (
            schema.name == "aten::matmul"
            and x.rank == 2
            and (rows := _rows(x))
            and rows.shape[0] == 1
        ):
            arguments = [self._matrix(x, rows).t(), arguments[1]]
        return super().apply(schema, arguments)
