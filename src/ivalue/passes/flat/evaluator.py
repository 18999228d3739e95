"""The evaluator for flat programs: what it does otherwise with branches, loops and containers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ivalue.errors import Error
from ivalue.ir import primitives
from ivalue.ir.constants import constant_value
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node, Value
from ivalue.ir.verifier import CASTS, STRUCTURAL_KINDS, may_fit
from ivalue.passes.flat.control_flow import ControlFlow
from ivalue.passes.flat.operator_calls import TypedOperators, moves_items
from ivalue.passes.flat.residual import PADDED, TypedResidual, common_type
from ivalue.passes.flat.store import Choice, Container
from ivalue.passes.known_graphs import KnownGraphs
from ivalue.passes.specialize.evaluator import HANDLERS, Evaluator
from ivalue.passes.specialize.residual import LONGEST_LIST
from ivalue.passes.specialize.terms import UNKNOWN, Term
from ivalue.types import model
from ivalue.types.model import ClassType, ListType, TensorType, Type
from ivalue.types.relations import alternatives, erase, is_subtype

# For the nodes that hand most inputs on unread: how many of the first they do read.
_INPUTS_READ = {
    **dict.fromkeys([*CASTS, "prim::Loop", "prim::CallFunction", "prim::fork"], 0),
    **dict.fromkeys(["prim::ListConstruct", "prim::TupleConstruct", "prim::DictConstruct"], 0),
    **dict.fromkeys(["prim::CallMethod", "prim::SetAttr"], 1),
}


class _NotUnrolled(Exception):
    """Whether a loop goes on depends on the run, or it goes on for too long."""


class FlatEvaluator(Evaluator):
    _residual: TypedResidual

    def __init__(self, code: KnownGraphs, operators: TypedOperators) -> None:
        super().__init__(code, operators, unrolls=True)
        self._handlers, self._flow = _HANDLERS, ControlFlow(operators.residual)

    def results(self, graph: Graph, arguments: list[Term]) -> list[Term]:
        return self._inline(graph, arguments)

    def _apply(self, node: Node, inputs: list[Term]) -> list[Term]:
        """A node that reads a choice is evaluated once for each option."""
        if not self._residual.has_choices:
            return super()._apply(node, inputs)
        read, is_deep = _INPUTS_READ.get(node.kind, len(inputs)), node.kind not in STRUCTURAL_KINDS
        with suppress(Error):
            if is_deep and moves_items(node, self._residual.find(node)):
                read, is_deep = 1, False
        choices: list[Choice] = []
        inputs = [
            self._opened(term, choices if at < read else [], is_deep)
            for at, term in enumerate(inputs)
        ]
        if choices:
            return self._for_each(choices[0].options, partial(self._apply, node, inputs))
        results = super()._apply(node, inputs)
        self._follow_cases(node, inputs, results)
        return results

    def _opened(self, term: Term, choices: list[Choice], is_deep: bool) -> Term:
        """Resolve a term as far as the facts allow, and note the choices that are left in it."""
        term = self._residual.store.resolved(term)
        if isinstance(term, Choice):
            choices.append(term)
        elif is_deep and isinstance(term, Container) and (items := term.items):
            resolved = [self._opened(item, choices, False) for item in items]
            return term if resolved == items else self._residual.new_list(term.type, resolved)
        return term

    def _for_each(
        self, options: list[tuple[Term, Term]], body: Callable[[], list[Term]]
    ) -> list[Term]:
        outcomes: list[tuple[Term, list[Term]]] = []

        def from_option(at: int) -> list[Term]:
            def taken() -> list[Term]:
                outcomes.append((options[at][0], results := body()))
                return results

            if at == len(options) - 1:
                return taken()
            return self._flow.branch(options[at][0], taken, partial(from_option, at + 1))

        merged = from_option(0)
        for at, term in enumerate(merged):
            if term.value is not None and term.type in (model.BOOL, model.INT):
                known = [(flag, results[at].constant) for flag, results in outcomes]
                self._flow.cases[term] = [it for it in known if it[1] is not UNKNOWN]
        return merged

    def _follow_cases(self, node: Node, inputs: list[Term], results: list[Term]) -> None:
        """So `if len(x) == 0` tells which form `x` has."""
        unknown = [term for term in inputs if term.constant is UNKNOWN]
        cases = self._flow.cases.get(unknown[0]) if len(unknown) == len(results) == 1 else None
        made = results[0].value.node if cases and results[0].value else None
        # A node that only hands its input on has a result that some other node made.
        if not cases or made is None or made.kind != node.kind or results[0] in inputs:
            return
        operation = self._residual.operations.get(made)
        if not (operation and operation.info.is_pure and operation.kernel.is_builtin):
            return
        with suppress(ArithmeticError, Error):
            self._flow.cases[results[0]] = [
                (
                    flag,
                    operation.kernel.run(
                        *[case if it in unknown else it.constant for it in inputs]
                    ),
                )
                for flag, case in cases
            ]

    def _branch(self, node: Node, inputs: list[Term]) -> list[Term]:
        return self._flow.branch(inputs[0], *(partial(self._block, it) for it in node.blocks))

    def _rolled_loop(self, node: Node, inputs: list[Term]) -> list[Term]:
        residual, (trips, condition, *_) = self._residual, inputs
        if trips.constant is not UNKNOWN and condition.constant is True:
            trial, effects = residual.add("prim::If", []), len(residual.effects)
            with suppress(_NotUnrolled):
                body = partial(self._unrolled, node, inputs)
                if outcome := self._flow.inside(trial.add_block(), body, {}):
                    return self._flow.adopt(outcome)
            residual.abandon(trial, effects)
        return self._kept_loop(node, inputs)

    def _kept_loop(self, node: Node, inputs: list[Term]) -> list[Term]:
        """A list that only grows by `+=` is not carried, so that it stays the one list it is."""
        (block,), first = node.blocks, inputs[2:]
        is_kept = list(map(_is_same_list, block.outputs[1:], block.inputs[1:]))

        def carried(terms: Sequence[Term]) -> list[Term]:
            return [it for it, flag in zip(terms, is_kept, strict=True) if not flag]

        def whole(terms: Sequence[Term]) -> list[Term]:
            rest = iter(terms)
            return [it if flag else next(rest) for it, flag in zip(first, is_kept, strict=True)]

        def body(arguments: Sequence[Term]) -> list[Term]:
            goes_on, *last = self._block(block, [arguments[0], *whole(arguments[1:])])
            return [goes_on, *carried(last)]

        return whole(self._flow.loop(inputs[:2], carried(first), body))

    def _unrolled(self, node: Node, inputs: list[Term]) -> list[Term]:
        """Follow a loop that may end early, such as `while len(shape) < 4`."""
        (body,), (trips, condition, *carried) = node.blocks, inputs
        if body.outputs[0] is node.input(1):
            raise _NotUnrolled  # it never ends early, and has been found too long
        for index in range(min(trips.constant, self._most_unrolled)):
            condition, *carried = self._block(body, [Term(model.INT, constant=index), *carried])
            if condition.constant is UNKNOWN:
                break
            if not condition.constant or index + 1 == trips.constant:
                return carried
        raise _NotUnrolled

    def _note_with(self, kind: str, *manager: Term) -> None:
        """A call that fails leaves no state, so there is nothing for `__exit__` to put right."""

    def _constant(self, node: Node, inputs: list[Term]) -> list[Term]:
        payload = constant_value(node.output)
        if isinstance(payload, dict) and len(payload) <= LONGEST_LIST:
            return [self._residual.from_payload(payload, node.output.type)]
        return super()._constant(node, inputs)

    def _cast(self, node: Node, inputs: list[Term]) -> list[Term]:
        (term,), wanted, residual = inputs, node.output.type, self._residual

        def fits(option: Term) -> bool:
            return may_fit(
                model.TENSOR if option.type is PADDED else residual.type_of(option), wanted
            )

        if isinstance(term, Choice):
            return [term.among([it for it in term.options if fits(it[1])] or term.options)]
        if term.type is PADDED:
            return inputs
        if (results := super()._cast(node, inputs)) is inputs:
            return inputs
        members = [it for it in alternatives(residual.type_of(term)) if erase(it) is wanted]
        return self._retyped(results, members[0]) if len(members) == 1 else results

    def _retyped(self, terms: list[Term], type: Type | None) -> list[Term]:
        values = list(map(self._residual.held, terms))
        if not isinstance(type, TensorType):
            return terms
        for value in values:
            value.type = type
        return list(map(self._residual.unknown, values))

    def _item_of(self, node: Node, inputs: list[Term]) -> list[Term]:
        """Unpack a list, or index a tuple. Where that is left to the run, the items keep a type."""
        items, type_of = inputs[0].items, self._residual.type_of
        results = HANDLERS[node.kind](self, node, inputs)
        if items is not None and set(results) <= set(items):
            return results
        parts = type_of(inputs[0]).parts if items is None else map(type_of, items)
        return self._retyped(results, common_type(parts))

    def _to_list(self, node: Node, inputs: list[Term]) -> list[Term]:
        residual, type = self._residual, node.output.type
        if (known := inputs[0].constant) is not UNKNOWN and known.size <= LONGEST_LIST:
            with suppress(Error):
                return [residual.from_payload(primitives.to_list(known, type), type)]
        (listed,), shape = (
            self._keep(node, inputs),
            getattr(residual.type_of(inputs[0]), "shape", ()),
        )
        match shape, type:
            case (int(count),), ListType(item) if count <= LONGEST_LIST:
                parts = residual.add("prim::ListUnpack", [residual.held(listed)], [item] * count)
                return [residual.new_list(type, list(map(residual.unknown, parts.outputs)))]
        return [listed]

    def _new_dict(self, node: Node, inputs: list[Term]) -> list[Term]:
        keys = [term.constant for term in inputs[::2]]
        if not all(isinstance(key, str | int) for key in keys):
            return self._keep(node, inputs)
        entries = dict(zip(keys, inputs[1::2], strict=True))
        return [self._residual.new_dict(node.output.type, entries)]

    def _new_object(self, node: Node, inputs: list[Term]) -> list[Term]:
        type = node.output.type
        if not isinstance(type, ClassType) or type.name.startswith(model.CUSTOM_CLASSES):
            return self._keep(node, inputs)
        return [self._residual.new_object(type)]

    def _tuple_slice(self, node: Node, inputs: list[Term]) -> list[Term]:
        items = (inputs[0].items or [])[node.attribute("beg") : node.attribute("end")]
        return [self._residual.new_tuple(node.output.type, items)]

    def _known_instance(self, term: Term, types: list[Type]) -> Term | None:
        is_definite = term.type.kind is not None and not isinstance(term.type, ClassType)
        if (answer := super()._known_instance(term, types)) is None and is_definite:
            is_instance = any(is_subtype(erase(term.type), type) for type in types)
            return self._residual.from_payload(is_instance, model.BOOL)
        return answer


_HANDLERS: dict[str, Callable[[Any, Node, list[Term]], list[Term]]] = {
    **HANDLERS,
    **dict.fromkeys(CASTS, FlatEvaluator._cast),
    **dict.fromkeys(["prim::ListUnpack", "prim::TupleIndex"], FlatEvaluator._item_of),
    "prim::Constant": FlatEvaluator._constant,
    "prim::If": FlatEvaluator._branch,
    "prim::DictConstruct": FlatEvaluator._new_dict,
    "prim::CreateObject": FlatEvaluator._new_object,
    "prim::TupleSlice": FlatEvaluator._tuple_slice,
    "prim::tolist": FlatEvaluator._to_list,
    "prim::Uninitialized": Evaluator._keep,
}


def _is_same_list(value: Value, source: Value) -> bool:
    """Whether `value` is `source`, handed on through `+=`, branches and loops."""
    node, at = value.node, value.offset
    if value is source or not isinstance(source.type, ListType):
        return value is source and isinstance(source.type, ListType)
    if node.kind == "prim::If":
        return all(_is_same_list(block.outputs[at], source) for block in node.blocks)
    if node.kind == "prim::Loop":
        (body,) = node.blocks
        is_passed_on = _is_same_list(body.outputs[at + 1], body.inputs[at + 1])
        return is_passed_on and _is_same_list(node.input(at + 2), source)
    return node.kind == "aten::add_" and _is_same_list(node.input(0), source)
