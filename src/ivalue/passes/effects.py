"""Find what calls may do: the operators that they reach and the attributes that they change.

Every value gets edges to what it may alias, and a write marks all that its target leads to. The
answer errs towards "written". A function is followed once for each set of flags that it is given,
so that `inplace=False` or `max_norm=None` rules out the branch that writes.

This must answer for every call before any is made, so it follows calls without inlining them and
knows attributes only by their classes. Passes over one inlined graph use `node_effects`.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.calls.registry import find_schema
from ivalue.ir.constants import constant_value
from ivalue.ir.graph import Graph
from ivalue.ir.linking import ABSENT
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.traversal import reached
from ivalue.operators.op_info import OpInfo, is_mutable, op_info
from ivalue.passes.node_effects import CALLS
from ivalue.types import model
from ivalue.types.model import CUSTOM_CLASSES, ClassType, DictType, ListType, TensorType, Type
from ivalue.types.relations import may_hold_tensors
from ivalue.types.schema import Argument

_UNKNOWN: Any = object()
_IN_SOME_CONTAINER = "anything that was put into a list or dict"
_MOST_VARIANTS = 16
_COST_OF_A_PAIR = 5
_ON_FLAGS: dict[str, Callable[..., bool]] = {
    "aten::__is__": operator.eq,
    "aten::eq": operator.eq,
    "aten::__isnot__": operator.ne,
    "aten::ne": operator.ne,
    "aten::__not__": operator.not_,
}


def check_dispatch(pairs: int) -> None:
    """Refuse an archive that pairs so many calls with so many classes that it stalls analysis."""
    limits.current().check("repeats", pairs * _COST_OF_A_PAIR, "the choice among classes")


class Slot(NamedTuple):
    """An attribute, of every instance of a class."""

    owner: ClassType
    name: str


@lru_cache(maxsize=4096)
def _info_of(overload: str) -> OpInfo | None:
    schema = find_schema(overload)
    return None if schema is None else op_info(schema)


def _is_resized(argument: Argument) -> bool:
    """Whether an operator changes a list or dict itself, rather than the tensors in it."""
    is_container = isinstance(argument.type, ListType | DictType)
    return is_container and argument.alias is not None and argument.alias.is_write


class _Frame:
    """One graph, as called with certain flags.

    It compares flags itself, since constant folding would have to import the kernels.
    """

    def __init__(self, graph: Graph, flags: Sequence[Any]) -> None:
        self.graph = graph
        self.known: dict[Value, Any] = dict(zip(graph.inputs, flags, strict=False))

    def flag(self, value: Value) -> Any:
        """Return None, a bool or a string if `value` is known to be that."""
        if value.type is model.NONE:
            return None
        if value.node.kind == "prim::Constant":
            constant = constant_value(value)
            return constant if constant is None or type(constant) in (bool, str) else _UNKNOWN
        return self.known.get(value, _UNKNOWN)

    def evaluate(self, node: Node) -> None:
        if node.kind in _ON_FLAGS and len(node.outputs) == 1:
            flags = [self.flag(value) for value in node.inputs]
            if _UNKNOWN not in flags:
                self.known[node.output] = _ON_FLAGS[node.kind](*flags)


class Effects:
    """What the graphs that were added so far, and all that they call, may do."""

    def __init__(self, callees: Callable[[Node], Iterable[Graph]]) -> None:
        self.overloads: dict[str, Node] = {}
        """One node for each overload that may be reached."""
        self.absent: set[str] = set()
        self.custom_classes: set[str] = set()
        self.assigned: set[Slot] = set()
        self._callees, self._choices = callees, 0
        self._frames: dict[Graph, dict[tuple[Any, ...], _Frame]] = defaultdict(dict)
        self._pending: list[_Frame] = []
        self._sources: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._writes: list[Hashable] = []
        self._resizes: list[Hashable] = []

    def add(self, graph: Graph) -> None:
        """Take in a graph that may be called with any arguments."""
        self._frame(graph, [_UNKNOWN] * len(graph.inputs))
        while self._pending:
            frame = self._pending.pop()
            open_blocks = [frame.graph.nodes()]
            while open_blocks:
                for node in open_blocks[-1]:
                    if blocks := self._visit(frame, node):
                        open_blocks += [block.nodes() for block in blocks]
                        break
                else:
                    open_blocks.pop()

    def written(self) -> tuple[set[Slot], list[Any]]:
        """Return the attributes, and the constants, whose tensors may be written in place."""
        places: list[Any] = list(self._reached(self._writes))
        values = [place[1] for place in places if type(place) is tuple]
        constants = [constant_value(v) for v in values if v.node.kind == "prim::Constant"]
        return {place for place in places if type(place) is Slot}, constants

    def writes_arguments(self, graph: Graph) -> bool:
        """Whether a graph that was added may write to an argument, then or in a later call."""
        frame = self._frames[graph].get((_UNKNOWN,) * len(graph.inputs))
        return not {(frame, value) for value in graph.inputs}.isdisjoint(
            self._reached(self._writes)
        )

    def returns_attributes(self, graph: Graph) -> bool:
        """Whether the result of a graph that was added may hold or view an attribute's tensor."""
        frame = self._frames[graph].get((_UNKNOWN,) * len(graph.inputs))
        results: list[Hashable] = [(frame, it) for it in graph.outputs if may_hold_tensors(it.type)]
        return any(type(place) is Slot for place in self._reached(results))

    def resized(self) -> set[Slot]:
        """Return the attributes whose lists or dicts may be changed, among others."""
        return {place for place in self._reached(self._resizes) if type(place) is Slot}

    def _reached(self, starts: list[Hashable]) -> Iterator[Hashable]:
        return reached(starts, self._sources.get)

    def _frame(self, graph: Graph, flags: list[Any]) -> _Frame:
        variants, key = self._frames[graph], tuple(flags)
        if key not in variants and len(variants) >= _MOST_VARIANTS:
            key = (_UNKNOWN,) * len(flags)
        if key not in variants:
            variants[key] = _Frame(graph, key)
            self._pending.append(variants[key])
        return variants[key]

    def _link(
        self, frame: _Frame, targets: Iterable[Value], origin: _Frame, sources: Iterable[Value]
    ) -> None:
        """Say that each target may be the source at its position."""
        for target, source in zip(targets, sources, strict=False):
            if is_mutable(target.type):
                self._sources[frame, target].append((origin, source))

    def _visit(self, frame: _Frame, node: Node) -> Sequence[Block]:
        """Record what `node` does, and return those of its blocks that may run."""
        kind, inputs, outputs, blocks = node.kind, node.inputs, node.outputs, node.blocks
        if node.overload is not None:
            self._operator(frame, node, node.overload)
        elif kind == "prim::GetAttr":
            if is_mutable(outputs[0].type):
                self._sources[frame, outputs[0]].append(_slot(node))
        elif kind == "prim::Constant":
            pass
        elif kind == "prim::SetAttr":
            self.assigned.add(slot := _slot(node))
            self._sources[slot].append((frame, inputs[1]))
        elif kind == "prim::If":
            if (taken := frame.flag(inputs[0])) is not _UNKNOWN:
                blocks = (blocks[not taken],)
            for block in blocks:
                self._link(frame, outputs, frame, block.outputs)
        elif kind == "prim::Loop":
            for carried in outputs, blocks[0].inputs[1:]:
                self._link(frame, carried, frame, inputs[2:])
                self._link(frame, carried, frame, blocks[0].outputs[1:])
        elif node.has_attribute(ABSENT):
            self.absent.add(node.attribute(ABSENT))
        elif kind in CALLS or kind == "prim::CreateObject":
            self._call(frame, node)
        else:
            self._mix(frame, outputs, inputs)
        return blocks

    def _mix(self, frame: _Frame, outputs: Sequence[Value], inputs: Sequence[Value]) -> None:
        """Say that the outputs may be, hold or be part of any of the inputs."""
        sources: list[Hashable] = [(frame, value) for value in inputs if is_mutable(value.type)]
        if any(_contains_tensors(value.type) for value in inputs):
            sources.append(_IN_SOME_CONTAINER)
        if sources and outputs:
            for output in outputs[1:]:
                self._sources[frame, output].append((frame, outputs[0]))
            self._sources[frame, outputs[0]] += sources

    def _operator(self, frame: _Frame, node: Node, overload: str) -> None:
        self.overloads.setdefault(overload, node)
        frame.evaluate(node)
        info, inputs = _info_of(overload), node.inputs
        if info is None:
            self._mix(frame, node.outputs, inputs)
            self._writes += ((frame, value) for value in inputs)
            return
        arguments = info.schema.arguments
        varargs = tuple(range(len(arguments), len(inputs)))
        if aliased := info.aliases + varargs:
            self._mix(frame, node.outputs, [inputs[at] for at in aliased])
        resized = [at for at in info.writes if _is_resized(arguments[at])]
        written = [at for at in info.writes if not (info.has_record and at in resized)]
        if not info.has_record:
            written += varargs
        if info.is_pure_unless is not None and frame.flag(inputs[info.is_pure_unless]) is not False:
            written += info.statistics
        self._writes += ((frame, inputs[at]) for at in written if is_mutable(inputs[at].type))
        if resized:
            self._resizes += ((frame, inputs[at]) for at in resized)
            self._sources[_IN_SOME_CONTAINER] += ((frame, value) for value in inputs[1:])

    def _call(self, frame: _Frame, node: Node) -> None:
        arguments = node.inputs[node.kind == "prim::CallFunction" :]
        subject = node.outputs[0] if node.kind == "prim::CreateObject" else None
        subject = node.inputs[0] if node.kind == "prim::CallMethod" else subject
        owner = None if subject is None else subject.type
        if isinstance(owner, ClassType) and owner.name.startswith(CUSTOM_CLASSES):
            self.custom_classes.add(owner.name)
        for choice, graph in enumerate(self._callees(node)):
            self._choices += choice > 0
            check_dispatch(self._choices)
            callee = self._frame(graph, [frame.flag(value) for value in arguments])
            self._link(callee, graph.inputs, frame, arguments)
            self._link(frame, node.outputs, callee, graph.outputs)


def _contains_tensors(declared: Type) -> bool:
    return not isinstance(declared, TensorType) and may_hold_tensors(declared)


def _slot(node: Node) -> Slot:
    owner = node.inputs[0].type
    assert isinstance(owner, ClassType)
    return Slot(owner, node.attribute("name"))
