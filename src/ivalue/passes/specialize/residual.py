"""The graph of what is left for the run to do, and what is known about its parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any, TypeVar

import numpy as np

from ivalue.backends.python.templates import Template
from ivalue.calls.registry import Backend
from ivalue.ir.constants import constant_value
from ivalue.ir.graph import Graph
from ivalue.ir.locations import Location
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.operations import Operation
from ivalue.ir.primitives import tuple_class
from ivalue.passes.dead_code import sweep
from ivalue.passes.specialize.probing import Probe
from ivalue.passes.specialize.terms import (
    UNKNOWN,
    CannotSpecialize,
    Content,
    Layout,
    Term,
    TooLarge,
    has_layout,
    is_frozen,
    key_of,
)
from ivalue.types import model
from ivalue.types.model import ListType, TupleType, Type
from ivalue.types.relations import alternatives
from ivalue.values.leaves import ATOM_TYPES
from ivalue.values.objects import Box

T = TypeVar("T")
Derived = dict[object, tuple[Any, Any]]
"""What was worked out from constants, each with the constants that its key refers to."""

BOOKKEEPING = "ivalue::spelled"
"""The kind of the nodes that exist only as their template."""
LONGEST_LIST = 256
STEPS = 150_000


class Residual:
    """Builds the graph. Nodes go at the end of `block`, and `sweep` drops those not needed."""

    def __init__(self, tensors: Backend, earlier: Sequence[Derived], keeps_strides: bool) -> None:
        self.tensors = tensors
        self.keeps_strides = keeps_strides
        """Results are laid out as torch's are, since the model could tell the difference."""
        self.graph = Graph()
        self.block: Block = self.graph
        self.location: Location | None = None
        self.templates: dict[Node, Template] = {}
        self.operations: dict[Node, Operation] = {}
        self.probes: dict[Node, Probe] = {}
        self.layouts: dict[Value, Layout] = {}
        self.effects: list[Node] = []
        self.derived: Derived = {}
        self.steps_left = STEPS
        self._earlier = earlier
        self._serials = count()
        self._guards: list[Node] = []
        self._unguarded: dict[Value, object] = {}
        """The key of each item that is loaded and has no guard yet."""
        self._checks: set[Node] = set()
        self._contents: list[Content] = []
        self._constants: dict[object, Value] = {}
        self._end_of_checks = self.graph.add("prim::Constant", (), (model.NONE,))
        self.outside_lists = Content(None, next(self._serials))
        """The lists that the call starts with. Any two may be one, so they share one claim."""
        self.oldest_forgotten = float("inf")

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise TooLarge

    def derive(self, name: str, constants: Sequence[Any], compute: Callable[[], T]) -> T:
        """Compute something from constants once, for this variant and its siblings alike."""
        key = name, self.keeps_strides, key_of(constants)
        tables = (self.derived, *self._earlier)
        found = next((table[key] for table in tables if key in table), None)
        self.derived[key] = found = found or (compute(), constants)
        result: T = found[0]
        return result

    def constant(self, payload: Any, type: Type = model.ANY) -> Value:
        """Return a value that is `payload` itself in every run."""
        atom = ATOM_TYPES.get(payload.__class__)
        key = key_of(payload) if atom else id(payload)
        if key not in self._constants:
            held = {"value": Box.wrap(model.OPAQUE, payload)}
            node = Node("prim::Constant", (), (atom or type,), held)
            self._constants[key] = self.graph.prepend(node).output
        return self._constants[key]

    def add(self, kind: str, inputs: Iterable[Value], types: Iterable[Type] = ()) -> Node:
        return self.block.add(kind, inputs, types, location=self.location)

    def copy(self, node: Node, inputs: Iterable[Value]) -> Node:
        """Add a node like `node`, with other inputs."""
        copy = self.add(node.kind, inputs, [value.type for value in node.outputs])
        copy.copy_attributes(node)
        return copy

    def add_operator(self, node: Node, operation: Operation, inputs: Iterable[Value]) -> Node:
        """Add a call that takes the place of `node`."""
        call = self.add(operation.schema.name, inputs, [value.type for value in node.outputs])
        call.overload, self.operations[call] = operation.schema.full_name, operation
        if call.kind != node.kind:
            call.set_attribute("instead_of", str(node.kind))
        return call

    def spelled(self, template: Template, inputs: Iterable[Value], *types: Type) -> Node:
        node = self.add(BOOKKEEPING, inputs, types)
        self.templates[node] = template
        return node

    def at_start(self, template: Template, source: Value, *types: Type) -> Node:
        """Add a node that runs before the run has changed anything."""
        node = Node(BOOKKEEPING, (source,), types, location=self.location)
        self.templates[node] = template
        return node.insert_before(self._end_of_checks)

    def load(self, source: Value, key: object, type: Type) -> Value:
        """Read an item at the start."""
        value = self.at_start(Template("{0}[{h[0]}]", (key,)), source, type).output
        self._unguarded[value] = key
        return value

    def guard(self, mismatch: str, helpers: tuple[Any, ...], subject: Value) -> None:
        """Make the run return UNKNOWN, before it has changed anything, if `mismatch` holds."""
        # Most of a large model's code is loads and guards, so one statement does both.
        key = self._unguarded.pop(subject, None)
        text = _guard_text(mismatch, len(helpers), key is not None)
        template = Template(text, (*helpers, UNKNOWN, key), is_statement=True)
        node = self.at_start(template, subject) if key is None else subject.node
        self.templates[node] = template
        self._guards.append(node)

    def keep_check(self, node: Node) -> None:
        """Have a node run for the error that it may raise, even if nothing needs its result."""
        self.effects.append(node)
        self._checks.add(node)

    def is_in_loop(self) -> bool:
        block: Block | None = self.block
        while block is not None and block.owner is not None:
            if block.owner.kind == "prim::Loop":
                return True
            block = block.owner.block
        return False

    def is_new_tensor(self, value: Value) -> bool:
        """Whether `value` is a tensor in memory that its own operator made."""
        made = self.operations.get(value.node)
        return made is not None and len(value.node.outputs) == 1 and made.info.gives_new_tensors

    def is_query(self, node: Node) -> bool:
        """Whether a node reads layouts and no data."""
        return node in self.operations and self.operations[node].info.is_query

    def new_content(self) -> Content:
        self._contents.append(content := Content(self.block, next(self._serials)))
        return content

    def next_serial(self) -> int:
        return next(self._serials)

    def unknown(self, value: Value, layout: Layout | None = None, is_some: bool = False) -> Term:
        if layout is not None:
            self.layouts[value] = layout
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
            return Term(type, self.constant(payload, type), layout=layout, is_some=True)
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
        self._checks.difference_update(self.effects[effects:])
        del self.effects[effects:]
        blocks = {*attempt.blocks, *(it for node in attempt.blocks[0].walk() for it in node.blocks)}
        self._contents = [content for content in self._contents if content.block not in blocks]
        self.spend(len(self._contents) // 32)

    def live_effects(self) -> list[Node]:
        effects = set(self.effects)
        return [node for node in self.graph.walk() if node in effects]

    def sweep(self) -> None:
        writes = [node for it in self._contents if not it.is_known for node in it.writes]
        sweep(self.graph, {self._end_of_checks, *self._guards, *self.effects, *writes})
        used = {node for node in self._checks if any(it.use_count for it in node.outputs)}
        self.effects = [node for node in self.effects if node not in used]
        self._constants, self._checks = {}, set()


@cache
def _guard_text(mismatch: str, helpers: int, loads: bool) -> str:
    if loads:
        load = f"({{out}} := {{0}}[{{h[{helpers + 1}]}}])"
        mismatch = mismatch.replace("{0}", "{out}").replace("{out}", load, 1)
    return f"if {mismatch}: return {{h[{helpers}]}}"
