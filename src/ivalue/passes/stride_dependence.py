"""Find out whether a run could tell the strides of our kernels' results from torch's.

It can if it writes on one side of a `reshape` or `contiguous` and then reads the other, since the
strides decide whether the two are the same memory. The answer errs towards "it can".
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ivalue.ir.constants import constant_value, is_constant, is_immutable
from ivalue.ir.nodes import Node, Value
from ivalue.ir.program import Program
from ivalue.ir.traversal import reached
from ivalue.operators.strides import as_made
from ivalue.passes.annotations import Annotations
from ivalue.passes.node_effects import flows
from ivalue.passes.torch_strides import ALWAYS_VIEWS
from ivalue.types.dtypes import MemoryFormat
from ivalue.types.relations import may_hold_tensors

_Edges = dict[Value, list[Value]]
_STEPS_PER_NODE = 64
_STRIDE_QUERIES = ("aten::stride", "aten::sym_stride")


def can_tell_strides(program: Program, notes: Annotations, assigns: bool) -> bool:
    """Whether the results of a program may depend on the strides of what it computes.

    `assigns` says whether the model keeps what it computes in attributes.
    """
    infos = [(node, it.info) for node in program.graph.walk() if (it := notes.operations.get(node))]
    if readers := [node for node, info in infos if info.reads_storage]:
        readers += [node for node, _ in infos if node.kind in _STRIDE_QUERIES]
        if not all(_fills_storage_in_order(notes, node.input(0)) for node in readers):
            return True
    reshapes = [node for node, info in infos if info.depends_on_strides]
    return _is_any_observed(reshapes, program, notes, assigns)


def needs_tracking(program: Program, notes: Annotations) -> bool:
    """Whether a write could show if a result is a view or a copy, where only the run can tell.

    State may have been stored by another method, so its strides count as unknown.
    """
    return _is_any_observed(_views_or_copies(program, notes), program, notes, assigns=True)


def keeps_both_sides(program: Program, notes: Annotations) -> bool:
    """Whether a view-or-copy and its source may both be stored, for a later call to write to."""
    kept = {*_stored(program, notes)}
    if not kept or not (nodes := _views_or_copies(program, notes)):
        return False
    aliases = _Aliases(notes, list(program.graph.walk()), [], _attribute_inputs(program), True)
    return any(aliases.are_both_kept(node, kept) for node in nodes)


def _views_or_copies(program: Program, notes: Annotations) -> list[Node]:
    return [
        node
        for node in program.graph.walk()
        if (it := notes.operations.get(node))
        and (it.info.is_lazy_view or (it.info.depends_on_strides and node.kind not in ALWAYS_VIEWS))
    ]


def stores_computed(program: Program, notes: Annotations) -> bool:
    """Whether a program may store a tensor whose strides are our kernel's and not torch's."""
    return not all(_is_from_factory(value.node, notes) for value in _stored(program, notes))


def _stored(program: Program, notes: Annotations) -> list[Value]:
    """Return the tensors that a program may put in attributes, or in lists that it has not made."""
    stored = list(program.state_outputs)
    for node in program.graph.walk():
        it = notes.operations.get(node)
        is_insertion = it and it.kernel.is_builtin and it.info.writes
        if node.kind == "prim::SetAttr" or (is_insertion and not _is_new_container(node.input(0))):
            stored += node.inputs[1:]
    return [value for value in stored if may_hold_tensors(value.type)]


def _is_new_container(value: Value) -> bool:
    return value.node.kind in ("prim::ListConstruct", "prim::DictConstruct")


def _attribute_inputs(program: Program) -> set[Value]:
    loaded = zip(program.graph.inputs, program.inputs, strict=False)
    return {*program.state_inputs, *(value for value, path in loaded if len(path) > 1)}


def _is_from_factory(node: Node, notes: Annotations) -> bool:
    is_made = node in notes.operations and notes.operations[node].info.strides is as_made
    return is_made and not any(may_hold_tensors(it.type) for it in node.inputs)


def _is_any_observed(
    reshapes: list[Node], program: Program, notes: Annotations, assigns: bool
) -> bool:
    nodes = list(program.graph.walk())
    writes = [(node, it) for node in nodes for it in notes.written(node)] if reshapes else []
    if not writes:
        return False
    return any(
        map(
            _Aliases(notes, nodes, writes, _attribute_inputs(program), assigns).is_observed,
            reshapes,
        )
    )


def _fills_storage_in_order(notes: Annotations, value: Value) -> bool:
    """Whether it is `contiguous` of a new tensor, whose storage is then the same as in torch."""
    if value.node.kind != "aten::contiguous":
        return False
    source, memory_format = value.node.inputs
    return (
        is_constant(memory_format)
        and constant_value(memory_format) == MemoryFormat.contiguous_format.code
        and notes.is_new_tensor(source)
    )


def _may_alias(value: Value) -> bool:
    return not (is_immutable(value.type) or is_constant(value))


class _Aliases:
    def __init__(
        self,
        notes: Annotations,
        nodes: list[Node],
        writes: list[tuple[Node, Value]],
        held: set[Value],
        has_state: bool,
    ) -> None:
        self._notes, self._held, self._has_state = notes, held, has_state
        self._steps_left = _STEPS_PER_NODE * len(nodes)
        self._places = {node: at for at, node in enumerate(nodes)}
        self._sources: _Edges = defaultdict(list)
        self._views: _Edges = defaultdict(list)
        self._writers: dict[Value, list[Node]] = defaultdict(list)
        for node, value in writes:
            self._writers[value].append(node)
        for node in nodes:
            for view, source in flows(node, notes.operations.get(node)):
                if _may_alias(view) and _may_alias(source):
                    self._sources[view].append(source)
                    self._views[source].append(view)

    def is_observed(self, reshape: Node) -> bool:
        """Whether it matters if the result of `reshape` is a view or a copy."""
        origins = self._closure([reshape.input(0)], self._sources, reshape.output)
        is_state = not self._held.isdisjoint(origins)
        # The caller's tensors and the weights have the strides that they have in torch.
        is_lazy = self._notes.operations[reshape].info.is_lazy_view
        if not (is_lazy or (is_state and self._has_state) or any(map(self._is_computed, origins))):
            return False
        before = self._closure(origins, self._views, reshape.output)
        after = self._closure([reshape.output], self._views, None)
        return (
            self._steps_left < 0
            or self._is_read_after_write(reshape, after, before, is_state)
            or self._is_read_after_write(reshape, before, after, False)
        )

    def are_both_kept(self, reshape: Node, kept: set[Value]) -> bool:
        if self._steps_left < 0:
            return True
        after = self._closure([reshape.output], self._views, None)
        if kept.isdisjoint(after):
            return False
        origins = self._closure([reshape.input(0)], self._sources, reshape.output)
        before = self._closure(origins, self._views, reshape.output) - after
        return not (kept | self._held).isdisjoint(before)

    def _is_computed(self, value: Value) -> bool:
        operation = self._notes.operations.get(value.node)
        return operation is not None and not (operation.info.is_view or operation.info.writes)

    def _closure(self, starts: Iterable[Value], edges: _Edges, barred: Value | None) -> set[Value]:
        found = set(
            reached(starts, lambda value: (it for it in edges.get(value, ()) if it is not barred))
        )
        self._steps_left -= len(found)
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
                if not self._notes.is_query(user)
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
