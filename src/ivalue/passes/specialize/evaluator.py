"""Walk a graph with terms in place of values: inline calls, pick branches, unroll short loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ivalue.errors import Error
from ivalue.ir import primitives
from ivalue.ir.constants import constant_value, is_shared
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Callee
from ivalue.ir.literals import Elided
from ivalue.ir.locations import Location, inlined
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.verifier import CASTS, STRUCTURAL_KINDS, may_fit
from ivalue.passes.known_graphs import KnownGraphs
from ivalue.passes.layouts import common_layout
from ivalue.passes.node_effects import has_effects
from ivalue.passes.specialize.operator_calls import Operators
from ivalue.passes.specialize.residual import LONGEST_LIST, STEPS
from ivalue.passes.specialize.terms import UNKNOWN, CannotSpecialize, LayoutsChange, Raised, Term
from ivalue.types import model
from ivalue.types.model import DictType, ListType, Type
from ivalue.types.relations import erase, is_subtype
from ivalue.values.leaves import ATOM_TYPES
from ivalue.values.tree.walker import ATOMS

_DEEPEST = 96
# On torch nothing is computed ahead from weights, so a long unrolled loop gains little.
_MOST_UNROLLED = {"numpy": 64, "torch": 8}
_STEPS_KEPT_FROM_UNROLLING = STEPS - 15_000
_NONE, _FALSE = Term(model.NONE, constant=None), Term(model.BOOL, constant=False)


class Evaluator:
    def __init__(self, code: KnownGraphs, operators: Operators, unrolls: bool) -> None:
        self._code, self._residual, self.operators = code, operators.residual, operators
        self.attributes, self._knows_layouts = operators.attributes, operators.knows_layouts
        self._handlers = HANDLERS
        self._terms: dict[Value, Term] = {}
        self._literals: dict[Node, Term] = {}
        self._merged: dict[Term, tuple[Node, Term, Term]] = {}
        self._call_site: Location | None = None
        self._depth = 0
        self.has_unrolled = False
        self._most_unrolled = _MOST_UNROLLED[code.tensors] if unrolls else 1
        self._seen: set[Graph] = set()

    def evaluate(self, graph: Graph, arguments: list[Term]) -> None:
        """Fill the residual graph with what a call of `graph` leaves to the run."""
        try:
            outputs = self._inline(graph, arguments)
        except Raised:
            outputs = []
        self._residual.graph.return_node.set_inputs(map(self._residual.escaped, outputs))

    def _inline(self, graph: Graph, arguments: Sequence[Term]) -> list[Term]:
        if graph not in self._seen:
            self._seen.add(graph)
            # Only what is repeated counts against the budget.
            self._residual.spend(-2 * self._code.checked_size(graph))
        outer = self._terms, self._call_site
        self._terms, self._call_site = {}, self._residual.location
        try:
            return self._block(graph, arguments)
        finally:
            self._residual.location = self._call_site
            self._terms, self._call_site = outer

    def _block(self, block: Block, arguments: Sequence[Term] = ()) -> list[Term]:
        residual, terms = self._residual, self._terms
        if self._depth > _DEEPEST:
            raise CannotSpecialize("calls and blocks nest too deeply")
        self._depth += 1
        terms.update(zip(block.inputs, arguments, strict=True))
        try:
            for node in block.nodes():
                residual.spend(1)
                if (known := self._literals.get(node)) is not None:
                    terms[node.output] = known
                    continue
                residual.location = inlined(self._call_site, node.location)
                inputs = [terms[value] for value in node.inputs]
                terms.update(zip(node.outputs, self._apply(node, inputs), strict=True))
        finally:
            self._depth -= 1
        return [terms[value] for value in block.outputs]

    def _apply(self, node: Node, inputs: list[Term]) -> list[Term]:
        if node.kind in STRUCTURAL_KINDS:
            return self._handlers.get(node.kind, Evaluator._keep)(self, node, inputs)
        return self.operators.apply(node, inputs)

    def _inside(
        self, target: Block, source: Block, arguments: Sequence[Term] = ()
    ) -> list[Term] | None:
        """Evaluate a block that may or may not run. Return None if it always raises."""
        residual = self._residual
        outer, residual.block = residual.block, target
        try:
            return self._block(source, arguments)
        except Raised:
            return None
        finally:
            residual.block = outer

    def _keep(self, node: Node, inputs: list[Term]) -> list[Term]:
        """Leave a node that runs no code of the model to the run."""
        residual = self._residual
        copy = residual.copy(node, map(residual.escaped, inputs))
        if node.kind == "prim::TupleIndex" or has_effects(copy):  # the first may fail
            residual.effects.append(copy)
        if node.kind == "prim::RaiseException":
            raise Raised
        return [residual.unknown(value) for value in copy.outputs]

    def _run_unseen(self, node: Node, inputs: list[Term]) -> list[Term]:
        """Leave to the run a node that may run code of the model which is not followed here."""
        if self._knows_layouts:
            raise LayoutsChange(node.kind)
        self.attributes.forget_everything()
        return self.operators.call_out(node, inputs)

    def _constant(self, node: Node, inputs: list[Term]) -> list[Term]:
        value, residual = node.output, self._residual
        payload = constant_value(value)
        if value.type is model.FUNCTION:  # it stays a name, for a call that cannot be inlined
            copy = residual.graph.prepend(node.clone())
            return [
                self._literals.setdefault(node, Term(value.type, copy.output, constant=payload))
            ]
        if type(payload) in ATOMS:
            term = self._literals[node] = Term(
                value.type, constant=payload, is_some=payload is not None
            )
            return [term]
        payload = primitives.adapted_tensors(payload, value.type, residual.tensors)
        is_long = isinstance(payload, list) and len(payload) > LONGEST_LIST
        if isinstance(payload, Elided):
            raise CannotSpecialize("a constant is missing")
        if is_long or (isinstance(payload, dict) and not is_shared(node)):
            return self._keep(node, inputs)
        return [residual.from_payload(payload, value.type)]

    def _branch(self, node: Node, inputs: list[Term]) -> list[Term]:
        residual, attributes, condition = self._residual, self.attributes, inputs[0].constant
        if condition is not UNKNOWN:
            return self._block(node.blocks[0 if condition else 1])
        branch = residual.add("prim::If", [residual.held(inputs[0])])
        before, ends = attributes.slots, []
        for source in node.blocks:
            residual.spend(len(before) // 32)
            attributes.slots, target = dict(before), branch.add_block()
            if (outputs := self._inside(target, source)) is not None:
                ends.append((target, outputs, attributes.slots))
        if not ends:
            raise Raised
        if len(ends) == 1:  # the other side raises, so this one can follow the check
            ((target, outputs, attributes.slots),) = ends
            for inner in target.nodes():
                residual.spend(1)
                residual.block.append(inner)
            return outputs
        (_, first, first_slots), (_, second, second_slots) = ends
        attributes.slots = {
            key: term for key, term in first_slots.items() if second_slots.get(key) is term
        }
        pairs = zip(node.outputs, first, second, strict=True)
        return [self._merge(branch, value.type, one, other) for value, one, other in pairs]

    def _merge(self, branch: Node, type: Type, first: Term, second: Term) -> Term:
        if first.is_same_as(second):
            return first
        for block, term in zip(branch.blocks, (first, second), strict=True):
            block.add_output(self._residual.escaped(term))
        layout = common_layout(first.layout, second.layout) if self._knows_layouts else None
        merged = self._residual.unknown(branch.add_output(type), layout)
        self._merged[merged] = branch, first, second
        return merged

    def _loop(self, node: Node, inputs: list[Term]) -> list[Term]:
        (body,), (trips, condition, *carried) = node.blocks, inputs
        count, test = trips.constant, body.outputs[0]
        if condition.constant is False or (count is not UNKNOWN and count <= 0):
            return carried
        never_breaks = test is node.inputs[1] or (
            test.node.kind == "prim::Constant" and constant_value(test) is True
        )
        if condition.constant is True and never_breaks and count is not UNKNOWN:
            spare = self._residual.steps_left - _STEPS_KEPT_FROM_UNROLLING
            if count <= self._most_unrolled and 4 * count * sum(1 for _ in body.walk()) <= spare:
                self.has_unrolled = True
                for index in range(count):
                    carried = self._block(body, [Term(model.INT, constant=index), *carried])[1:]
                return carried
        return self._rolled_loop(node, inputs)

    def _rolled_loop(self, node: Node, inputs: list[Term]) -> list[Term]:
        """Evaluate the body until it leaves true all that it took to be true on entry."""
        residual, attributes = self._residual, self.attributes
        operands, location = list(map(residual.escaped, inputs)), residual.location
        layouts = [term.layout if self._knows_layouts else None for term in inputs[2:]]
        serial, oldest, effects = (
            residual.next_serial(),
            residual.oldest_forgotten,
            len(residual.effects),
        )
        dropped: set[str | None] = set()
        while True:
            residual.location, residual.oldest_forgotten = location, serial
            loop = residual.add("prim::Loop", operands, [value.type for value in node.outputs])
            body, assignments = loop.add_block(), len(attributes.assigned)
            parameters = [body.add_input(value.type) for value in node.blocks[0].inputs]
            before, attributes.slots = attributes.slots, dict(attributes.slots)
            arguments = list(map(residual.unknown, parameters, [None, *layouts]))
            outputs = self._inside(body, node.blocks[0], arguments) or [_FALSE, *arguments[1:]]
            body.return_node.set_inputs(map(residual.escaped, outputs))
            kept = [
                common_layout(it, term.layout)
                for it, term in zip(layouts, outputs[1:], strict=True)
            ]
            assigned, attributes.slots = set(attributes.assigned[assignments:]), before
            attributes.drop(assigned)
            oldest = min(oldest, residual.oldest_forgotten)
            if residual.oldest_forgotten >= serial and kept == layouts and assigned <= dropped:
                residual.oldest_forgotten = oldest
                return list(map(residual.unknown, loop.outputs, layouts))
            layouts, dropped = kept, dropped | assigned
            residual.abandon(loop, effects)

    def _call(self, node: Node, inputs: list[Term]) -> list[Term]:
        linker = self._code.linker
        if node.kind == "prim::CallFunction":
            callee = _found(lambda: linker.function(constant_value(node.inputs[0])))
            arguments = inputs[1:]
        else:
            callee, arguments = self._method(node, inputs[0], node.attribute("name")), inputs
        if isinstance(callee, Graph):
            return self._inline(callee, arguments)
        if callee is None:
            return self._run_unseen(node, inputs)
        return self.operators.call_out(node, inputs, reachable=inputs[1:])

    def _method(self, node: Node, owner: Term, name: str) -> Callee | None:
        type = owner.type if owner.entry else node.inputs[0].type
        if not isinstance(type, model.ClassType):
            return None
        return _found(lambda: self._code.linker.method(type, name))

    def _with(self, node: Node, inputs: list[Term]) -> list[Term]:
        manager = inputs[0]
        enter, exit = (self._method(node, manager, name) for name in ("__enter__", "__exit__"))
        if not (isinstance(enter, Graph) and isinstance(exit, Graph)):
            raise CannotSpecialize("a context manager is not the model's own")
        if node.kind == "prim::Enter":
            results = self._inline(enter, inputs)
            self._note_with("ivalue::defer_exit", manager)
        else:
            self._note_with("ivalue::cancel_exit")
            results = self._inline(exit, [manager, _NONE, _NONE, _NONE])
        return results[: len(node.outputs)]

    def _note_with(self, kind: str, *manager: Term) -> None:
        residual = self._residual
        residual.effects.append(residual.add(kind, map(residual.escaped, manager)))

    def _fork(self, node: Node, inputs: list[Term]) -> list[Term]:
        residual, (result,) = self._residual, self._inline(node.attribute("Subgraph"), inputs)
        type, handing_on = node.output.type, Graph()
        handing_on.add_output(handing_on.add_input(type.parts[0]))
        future = residual.add("prim::fork", [residual.held(result)], [type])
        future.set_attribute("Subgraph", handing_on)
        return [Term(type, future.output, items=[result])]

    def _wait(self, node: Node, inputs: list[Term]) -> list[Term]:
        return inputs[0].items or self._keep(node, inputs)

    def _unpack(self, node: Node, inputs: list[Term]) -> list[Term]:
        items = inputs[0].items
        is_fit = items is not None and len(items) == len(node.outputs)
        return list(items or ()) if is_fit else self._keep(node, inputs)

    def _tuple_index(self, node: Node, inputs: list[Term]) -> list[Term]:
        items, index = inputs[0].items, inputs[1].constant
        if items is None or index is UNKNOWN or not -len(items) <= index < len(items):
            return self._keep(node, inputs)
        return [items[index]]

    def _container_item(self, node: Node, inputs: list[Term]) -> list[Term]:
        key = inputs[1].constant
        if inputs[0].entry is None or str(key) not in vars(inputs[0].entry.instance):
            return self._keep(node, inputs)
        load = Node("prim::GetAttr", (), [node.output.type], {"name": str(key)})
        return [self.attributes.get(load, inputs[0])]

    def _cast(self, node: Node, inputs: list[Term]) -> list[Term]:
        (term,), wanted = inputs, node.output.type
        atom = ATOM_TYPES.get(term.constant.__class__)
        found = term.value.type if term.value else atom or term.type
        is_known = term.value is None and term.constant is not None
        return inputs if is_known or may_fit(found, wanted) else self._keep(node, inputs)

    def _uninitialized(self, node: Node, inputs: list[Term]) -> list[Term]:
        is_int = node.output.type is model.INT
        return [Term(model.INT, constant=0)] if is_int else self._keep(node, inputs)

    def _is_instance(self, node: Node, inputs: list[Term]) -> list[Term]:
        answer = self._known_instance(inputs[0], node.attribute("types"))
        return self._keep(node, inputs) if answer is None else [answer]

    def _known_instance(self, term: Term, types: list[Type]) -> Term | None:
        """Answer from where a value was made."""
        self._residual.spend(1)
        if term in self._merged:
            branch, *sides = self._merged[term]
            answers = [self._known_instance(side, types) for side in sides]
            if answers[0] and answers[1]:
                return self._merge(branch, model.BOOL, answers[0], answers[1])
        payload = term.layout.blank() if term.layout else term.constant
        if payload is not UNKNOWN:
            answer = primitives.is_instance(payload, types, self._code.linker)
        else:
            answer = any(is_subtype(erase(term.type), type) for type in types)
            if not (answer or isinstance(term.type, ListType | DictType)):
                return None
        return Term(model.BOOL, constant=answer, is_some=True)

    def _set_attribute(self, node: Node, inputs: list[Term]) -> list[Term]:
        self.attributes.assign(node, *inputs)
        return []


def _found(find: Callable[[], Callee]) -> Callee | None:
    """A callee that cannot be had is an error only for a run that reaches it."""
    try:
        return find()
    except Error:
        return None


HANDLERS: dict[str, Callable[[Any, Node, list[Term]], list[Term]]] = {
    **dict.fromkeys(CASTS, Evaluator._cast),
    **dict.fromkeys(["prim::CallMethod", "prim::CallFunction"], Evaluator._call),
    **dict.fromkeys(["prim::Enter", "prim::Exit"], Evaluator._with),
    **dict.fromkeys(["prim::ListUnpack", "prim::TupleUnpack"], Evaluator._unpack),
    "prim::Constant": Evaluator._constant,
    "prim::If": Evaluator._branch,
    "prim::Loop": Evaluator._loop,
    "prim::GetAttr": lambda self, node, inputs: [self.attributes.get(node, inputs[0])],
    "prim::SetAttr": Evaluator._set_attribute,
    "prim::ListConstruct": lambda self, node, items: [
        self._residual.new_list(node.output.type, items)
    ],
    "prim::TupleConstruct": lambda self, node, items: [
        self._residual.new_tuple(node.output.type, items)
    ],
    "prim::TupleIndex": Evaluator._tuple_index,
    "prim::ModuleContainerIndex": Evaluator._container_item,
    "prim::isinstance": Evaluator._is_instance,
    "prim::Uninitialized": Evaluator._uninitialized,
    "prim::fork": Evaluator._fork,
    "aten::wait": Evaluator._wait,
    "prim::awaitable_wait": Evaluator._run_unseen,
}
