"""Find out whether a run could tell the strides of our kernels' results from torch's.

It can if it writes on one side of a `reshape` or `contiguous` and then reads the other, since the
strides decide whether the two are the same memory. The answer errs towards "it can".
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ivalue.backends.python.buffer_reuse import WRITE_NO_TENSOR
from ivalue.backends.python.plain import PlainCode
from ivalue.ir.constants import is_constant
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import is_immutable
from ivalue.passes.specialize.residual import BOOKKEEPING, Residual

_Edges = dict[Value, list[Value]]
_STEPS_PER_NODE = 64


def can_tell_strides(residual: Residual, code: PlainCode) -> bool:
    """Whether the results of a swept graph may depend on the strides of what it computes."""
    nodes = list(residual.graph.walk())
    infos = [
        (node, residual.operations[node].info) for node in nodes if node in residual.operations
    ]
    if any(info.reads_storage for _, info in infos):
        return True
    reshapes = [node for node, info in infos if info.depends_on_strides]
    effects = residual.live_effects() if reshapes else ()
    writes = [(node, value) for node in effects for value in _written(residual, node)]
    if not writes:
        return False
    aliases = _Aliases(residual, nodes, writes, has_state=bool(code.assigned))
    return any(map(aliases.is_observed, reshapes))


def _written(residual: Residual, node: Node) -> Iterable[Value]:
    operation = residual.operations.get(node)
    if operation is None:
        return () if node.kind in WRITE_NO_TENSOR else filter(_may_alias, node.inputs)
    return () if operation.kernel.is_builtin else map(node.input, operation.info.writes)


def _may_alias(value: Value) -> bool:
    return not (is_immutable(value.type) or is_constant(value))


def _flows(residual: Residual, node: Node) -> Iterator[tuple[Value, Value]]:
    """Yield each value with one that it may be, hold or view because of `node`."""
    operation = residual.operations.get(node)
    if node.kind == "prim::If":
        for block in node.blocks:
            yield from zip(node.outputs, block.outputs, strict=True)
    elif node.kind == "prim::Loop":
        for carried in node.outputs, node.blocks[0].inputs[1:]:
            yield from zip(carried, node.inputs[2:], strict=True)
            yield from zip(carried, node.blocks[0].outputs[1:], strict=True)
    else:
        sources = node.inputs if operation is None else map(node.input, operation.info.aliases)
        yield from ((output, source) for source in sources for output in node.outputs)
        if operation is not None and operation.kernel.is_builtin and operation.info.writes:
            yield from ((node.input(0), item) for item in node.inputs[1:])


class _Aliases:
    def __init__(
        self,
        residual: Residual,
        nodes: list[Node],
        writes: list[tuple[Node, Value]],
        has_state: bool,
    ) -> None:
        self._residual, self._has_state = residual, has_state
        self._steps_left = _STEPS_PER_NODE * len(nodes)
        self._places = {node: at for at, node in enumerate(nodes)}
        self._sources: _Edges = defaultdict(list)
        self._views: _Edges = defaultdict(list)
        self._writers: dict[Value, list[Node]] = defaultdict(list)
        for node, value in writes:
            self._writers[value].append(node)
        for node in nodes:
            for view, source in _flows(residual, node):
                if _may_alias(view) and _may_alias(source):
                    self._sources[view].append(source)
                    self._views[source].append(view)

    def is_observed(self, reshape: Node) -> bool:
        """Whether it matters if the result of `reshape` is a view or a copy."""
        origins = self._closure([reshape.input(0)], self._sources, reshape.output)
        is_state = any(it.node.kind == BOOKKEEPING for it in origins)
        # The caller's tensors and the weights have the strides that they have in torch.
        if not (is_state and self._has_state) and not any(map(self._is_computed, origins)):
            return False
        before = self._closure(origins, self._views, reshape.output)
        after = self._closure([reshape.output], self._views, None)
        return (
            self._steps_left < 0
            or self._is_read_after_write(reshape, after, before, is_state)
            or self._is_read_after_write(reshape, before, after, False)
        )

    def _is_computed(self, value: Value) -> bool:
        operation = self._residual.operations.get(value.node)
        return operation is not None and not (operation.info.is_view or operation.info.writes)

    def _closure(self, starts: Iterable[Value], edges: _Edges, barred: Value | None) -> set[Value]:
        pending = list(starts)
        found = set(pending)
        for value in pending:
            fresh = [it for it in edges.get(value, ()) if it not in found and it is not barred]
            found.update(fresh)
            pending += fresh
        self._steps_left -= len(pending)
        return found

    def _is_read_after_write(
        self, reshape: Node, written: set[Value], read: set[Value], outlives_run: bool
    ) -> bool:
        start = self._places[reshape]
        writers = [(node, value) for value in written for node in self._writers.get(value, ())]
        places = [self._places[node] for node, it in writers if self._last_place(node, it) > start]
        return bool(places) and (
            outlives_run
            or any(
                self._last_place(user, value) > min(places)
                for value in read
                for user, _ in value.uses
                if not self._residual.is_query(user)
            )
        )

    def _last_place(self, user: Node, value: Value) -> float:
        """Return how late a use can come. A loop repeats its uses of what it does not make."""
        block = user.block
        while block is not None and block.owner is not None:
            is_own = value.node.block is block
            if block.owner.kind == "prim::Loop" and not (is_own and value.node in self._places):
                return float("inf")
            if is_own:
                break
            block = block.owner.block
        is_kept = user.kind == "prim::SetAttr"
        return float("inf") if is_kept else self._places.get(user, float("inf"))
