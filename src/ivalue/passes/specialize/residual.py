"""The graph of what is left for the run to do, and what is known about its parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from ivalue.calls.registry import Backend
from ivalue.errors import Attribute
from ivalue.ir.constants import constant_value
from ivalue.ir.graph import Graph
from ivalue.ir.guards import Check, Guard, Path
from ivalue.ir.locations import Location
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.operations import Operation
from ivalue.ir.primitives import tuple_class
from ivalue.passes.annotations import Annotations, Derived
from ivalue.passes.dead_code import reached, sweep
from ivalue.passes.layouts import Layout, has_layout, is_frozen
from ivalue.passes.specialize.terms import UNKNOWN, CannotSpecialize, Content, Term, TooLarge
from ivalue.types import model
from ivalue.types.model import ListType, TupleType, Type
from ivalue.types.relations import alternatives
from ivalue.values.objects import Object

LONGEST_LIST = 256
STEPS = 150_000


class Residual(Annotations):
    """Builds the graph. Nodes go at the end of `block`, and `finish` drops those not needed."""

    def __init__(self, tensors: Backend, earlier: Sequence[Derived], keeps_strides: bool) -> None:
        super().__init__(Graph(), tensors, keeps_strides, earlier)
        self.block: Block = self.graph
        self.location: Location | None = None
        self.paths: dict[Value, Path] = {}
        """Where the call finds each input of the graph."""
        self.guards: list[Guard] = []
        self.effects: list[Node] = []
        """The nodes that must run, for what they change or for the error that they may raise."""
        self.measured: list[Value] = []
        """The tensors whose layouts have answered for a call that is gone."""
        self.steps_left = STEPS
        self._serials = count()
        self._contents: list[Content] = []
        self.outside_lists = Content(None, next(self._serials))
        """The lists that the call starts with. Any two may be one, so they share one claim."""
        self.oldest_forgotten = float("inf")

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise TooLarge("inlining its calls and following its loops takes too many steps")

    def add(self, kind: str, inputs: Iterable[Value], types: Iterable[Type] = ()) -> Node:
        return self.block.add(kind, inputs, types, location=self.location)

    def copy(self, node: Node, inputs: Iterable[Value]) -> Node:
        """Add a node like `node`, with other inputs."""
        copy = self.add(node.kind, inputs, [value.type for value in node.outputs])
        copy.copy_attributes(node)
        return copy

    def add_operator(self, node: Node, operation: Operation, inputs: Iterable[Value]) -> Node:
        """Add a call that takes the place of `node`."""
        call = self.add(node.kind, inputs, [value.type for value in node.outputs])
        is_same = operation.schema.name == node.kind  # or else a reshape runs a view
        call.overload = operation.schema.full_name if is_same else str(node.kind)
        self.operations[call] = operation
        return call

    def load(self, path: Path, type: Type) -> Value:
        """Return an input of the graph for what is at `path` when the call starts."""
        self.paths[value := self.graph.add_input(type)] = path
        return value

    def guard(self, check: Check, path: Path, expected: Any = None) -> None:
        self.guards.append(Guard(check, path, expected))

    def guard_object(self, instance: Object, declared: Type, path: Path) -> None:
        """An attribute has the class that it was declared with, as plain code takes on trust."""
        is_declared = declared is instance._class_type and type(path[-1]) is Attribute
        expected = None if is_declared else instance._class_type
        self.guard(Check.OBJECT, path, (type(instance), expected))

    def is_in_loop(self) -> bool:
        block: Block | None = self.block
        while block is not None and block.owner is not None:
            if block.owner.kind == "prim::Loop":
                return True
            block = block.owner.block
        return False

    def new_content(self) -> Content:
        self._contents.append(content := Content(self.block, next(self._serials)))
        return content

    def next_serial(self) -> int:
        return next(self._serials)

    def unknown(self, value: Value, layout: Layout | None = None, is_some: bool = False) -> Term:
        if layout is not None:
            self.layouts[value] = layout
            narrow(value, model.TENSOR)
        return Term(value.type, value, layout=layout, is_some=is_some)

    def new_list(self, type: Type, items: list[Term], value: Value | None = None) -> Term:
        """Return a list of known items. It is built here unless `value` holds it already."""
        self.spend(len(items) // 4)
        value = value or self.add("prim::ListConstruct", map(self.held, items), [type]).output
        content = self.new_content()
        content.held += items
        return Term(type, value, items=list(items), content=content)

    def new_tuple(self, type: Type, items: list[Term]) -> Term:
        value = self.add("prim::TupleConstruct", map(self.held, items), [type]).output
        return Term(type, value, items=list(items))

    def from_payload(self, payload: Any, type: Type) -> Term:
        """Return the term of a constant of the model. Each run gets lists of its own."""
        if isinstance(payload, (list, tuple)):
            sort = ListType if isinstance(payload, list) else TupleType
            type = next((it for it in alternatives(type) if isinstance(it, sort)), model.ANY)
            parts = type.parts * len(payload) if sort is ListType else type.parts
            parts = parts if len(parts) == len(payload) else (model.ANY,) * len(payload)
            items = list(map(self.from_payload, payload, parts))
            return self.new_list(type, items) if sort is ListType else self.new_tuple(type, items)
        if is_frozen(payload):
            return Term(model.TENSOR, constant=payload, layout=Layout.of(payload))
        if isinstance(payload, np.ndarray) or hasattr(payload, "data_ptr"):
            is_known = self.tensors == "torch" and has_layout(payload)
            layout = Layout.of(payload) if is_known else None
            return Term(
                model.TENSOR, self.constant(payload, model.TENSOR), layout=layout, is_some=True
            )
        if isinstance(payload, Mapping):
            raise CannotSpecialize("a constant holds a dict")
        return Term(type, constant=payload, is_some=payload is not None)

    def concrete(self, term: Term, leaf: Callable[[Term], Any] | None = None) -> Any:
        """Return the payload of a term, or UNKNOWN. `leaf` stands in for its unknown parts."""
        constant, items = term.constant, term.items
        if constant is not UNKNOWN:
            return constant
        if items is None or isinstance(term.type, model.FutureType):
            return UNKNOWN if leaf is None else leaf(term)
        self.spend(len(items) // 4 + 1)
        payloads = [self.concrete(item, leaf) for item in items]
        if any(payload is UNKNOWN for payload in payloads):
            return UNKNOWN
        return payloads if term.content else tuple.__new__(tuple_class(term.type), payloads)

    def held(self, term: Term) -> Value:
        """Return the real value, for a holder that keeps track of it."""
        return term.value or self.constant(term.constant, term.type)

    def escaped(self, term: Term) -> Value:
        """Return the real value, for a user that may change or keep it."""
        pending = [term]
        while pending:
            current = pending.pop()
            content = current.content
            if current.has_escaped or content is self.outside_lists:
                continue
            current.has_escaped = True
            pending += content.held if content else current.items or ()
            if content is not None:
                self.forget(content)
        return self.held(term)

    def forget(self, content: Content) -> None:
        if content.is_known:
            content.is_known = False
            self.oldest_forgotten = min(self.oldest_forgotten, content.serial)

    def read(self, term: Term, keeps_tensors: bool = False) -> Value:
        """Return an equal value, for a user that only reads it.

        One that `keeps_tensors` may change them or return views of them, but not so for lists.
        """
        if term.content is None and term.items is not None:
            return self.escaped(term)
        if term.items is None:
            if term.constant is UNKNOWN or keeps_tensors:
                return self.escaped(term)
            return self.constant(term.constant, term.type)
        values = [self.read(item, keeps_tensors) for item in term.items]
        self.spend(len(values) // 4)
        if all(value.node.kind == "prim::Constant" for value in values):
            payloads = list(map(constant_value, values))
            shared = self.derive("list", [term.type, payloads], lambda: payloads)
            return self.constant(shared, term.type)
        return self.add("prim::ListConstruct", values, [term.type]).output

    def abandon(self, attempt: Node, effects: int) -> None:
        """Take back a node that was built when there were so many `effects`."""
        del self.effects[effects:]
        for node in attempt.blocks[0].walk():
            self.predictions.pop(node, None)
        blocks = {*attempt.blocks, *(it for node in attempt.blocks[0].walk() for it in node.blocks)}
        self._contents = [content for content in self._contents if content.block not in blocks]
        self.spend(len(self._contents) // 32)

    def finish(self) -> None:
        writes = [node for it in self._contents if not it.is_known for node in it.writes]
        behind = self.predictions.keys() & reached((), self.measured)[0]
        may_fail = [node for node in behind if not self.predictions[node].is_checked]
        sweep(self.graph, {*self.effects, *writes, *may_fail})
        self._constants = {}

    def used_paths(self) -> list[Path]:
        """Drop the inputs that were loaded in vain, and return the paths of the others."""
        paths = [path for value, path in self.paths.items() if value.use_count]
        self.graph.param_node.remove_outputs([it.offset for it in self.paths if not it.use_count])
        return paths


def narrow(value: Value, type: Type) -> None:
    """Give a value that was declared as one of several types the one that it is known to have."""
    if value.type.kind is None:
        value.type = type
