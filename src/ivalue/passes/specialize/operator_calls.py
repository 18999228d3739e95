"""Evaluate an operator as far as its arguments are known, and leave the rest to the run."""

from __future__ import annotations

import math
from typing import Any

from ivalue.errors import Error
from ivalue.ir.constants import constant_value, is_constant, is_immutable
from ivalue.ir.guards import Check
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import Operation
from ivalue.operators.facts import Reads
from ivalue.operators.records import LIST_OPERATORS
from ivalue.passes.layouts import Layout, Prediction, common_layout, key_of
from ivalue.passes.node_effects import info_of
from ivalue.passes.specialize import predicting
from ivalue.passes.specialize.precomputing import SMALL_ELEMENTS, Folder
from ivalue.passes.specialize.residual import LONGEST_LIST, Residual
from ivalue.passes.specialize.slots import Attributes
from ivalue.passes.specialize.terms import UNKNOWN, CannotSpecialize, LayoutsChange, Term
from ivalue.types import model
from ivalue.types.model import TensorType
from ivalue.types.relations import alternatives

_DROPOUTS = frozenset(
    f"aten::{name}dropout{suffix}" for name in ("", "alpha_", "feature_") for suffix in ("", "_")
)
_TO_INT = ("aten::Int.Tensor", "aten::IntImplicit", "aten::ScalarImplicit")
_NEW_VIEWS = ("aten::transpose", "aten::permute", "aten::unsqueeze", "aten::view")
_IS = ("aten::__is__", "aten::__isnot__")
_MODES = ("aten::is_grad_enabled", "aten::is_autocast_enabled")
_NUMBERS = (model.INT, model.FLOAT, model.BOOL)


class Operators:
    def __init__(self, residual: Residual, attributes: Attributes, knows_layouts: bool) -> None:
        self.residual, self.attributes = residual, attributes
        self.knows_layouts = knows_layouts
        self._predictions: dict[object, Prediction | None] = {}
        self._folder = Folder(residual, knows_layouts)
        self._modes: dict[str, Term] = {}
        self._changes_modes = False
        self.answered = 0
        """How many operators on tensors have been answered ahead of the run."""

    def apply(self, node: Node, terms: list[Term]) -> list[Term]:
        try:
            operation = self.residual.find(node)
        except Error:
            return self.call_out(node, terms)
        if not operation.info.has_record:
            return self.call_out(node, terms, operation)
        flag = operation.info.is_pure_unless
        is_pure = operation.info.is_pure or (flag is not None and _is_off(terms[flag]))
        results = self._simplify(node, operation, terms)
        if results is None and is_pure:
            results = self._folder.fold(node, operation, terms)
            self.answered += results is not None and not operation.kernel.is_builtin
        return self._leave(node, operation, terms, is_pure) if results is None else results

    def call_out(
        self,
        node: Node,
        terms: list[Term],
        operation: Operation | None = None,
        reachable: list[Term] | None = None,
    ) -> list[Term]:
        """Leave to the run a call of Python code, which may do anything with its arguments."""
        residual = self.residual
        if self.knows_layouts and operation and operation.schema.is_mutable:
            raise LayoutsChange(operation.schema.full_name)
        call = residual.copy(node, map(residual.escaped, terms))
        info = operation.info if operation else info_of(node)
        call.overload = node.overload if info is None else info.schema.full_name
        residual.effects.append(call)
        self._changes_modes = self._folder.may_have_written = True
        # It can reach the model's lists and objects only through its arguments.
        arguments = terms if reachable is None else reachable
        if not all(is_immutable(it.type) or isinstance(it.type, TensorType) for it in arguments):
            self.attributes.forget_everything()
        return [residual.unknown(value) for value in call.outputs]

    def _simplify(self, node: Node, operation: Operation, terms: list[Term]) -> list[Term] | None:
        name, residual = operation.schema.full_name, self.residual
        if name in LIST_OPERATORS:
            return self._move_items(node, operation, terms)
        if name in _IS and (is_same := self._is_same(*terms)) is not None:
            return [residual.from_payload(is_same == (name == "aten::__is__"), model.BOOL)]
        if name in _MODES and not self._changes_modes and not residual.is_in_loop():
            return [self._assume_mode(operation)]
        if terms and (undone := self._look_through(name, terms[0])):
            return [undone]
        if name == "aten::_unwrap_optional" and terms[0].is_some:
            return terms
        if name in _DROPOUTS and terms[2].constant is False:
            rate = terms[1].constant
            return terms[:1] if isinstance(rate, float) and 0 <= rate <= 1 else None
        if self.knows_layouts and _is_answered(operation, terms):
            arguments = [residual.concrete(term, _blank) for term in terms]
            if any(term.layout for term in terms) and not any(it is UNKNOWN for it in arguments):
                self.answered += 1
                self._measure(terms)
                return self._folder.fold_plain(node, operation, arguments)
        return None

    def _measure(self, terms: list[Term]) -> None:
        self.residual.measured += [it.value for it in terms if it.value and it.constant is UNKNOWN]

    def _is_same(self, first: Term, second: Term) -> bool | None:
        """Answer `first is second`, where that is known."""
        if first is second and isinstance(first.type, TensorType):
            return True
        nones = _is_none(first), _is_none(second)
        if None not in nones and any(nones):
            return all(nones)
        are_known = self.knows_layouts and first.layout and second.layout
        if are_known and common_layout(first.layout, second.layout) is None:
            self._measure([first, second])
            return False
        origins = {self._origin(it.value) for it in (first, second) if it.value}
        older = [value for value in origins if not self._is_new(value)]
        are_arguments = all(it.node is self.residual.graph.param_node for it in older)
        return False if len(origins) == 2 and len(older) < 2 and are_arguments else None

    def _origin(self, value: Value) -> Value:
        """Go back through the operators that may return their first argument itself."""
        while not self._is_new(value) and (made := self.residual.operations.get(value.node)):
            is_handed_on = made.info.is_view or tuple(made.info.writes) == (0,)
            ends = *value.node.inputs[:1], value
            if not is_handed_on or not all(isinstance(it.type, TensorType) for it in ends):
                break
            value = value.node.input(0)
        return value

    def _is_new(self, value: Value) -> bool:
        return value.node.kind in _NEW_VIEWS or self.residual.is_new_tensor(value)

    def _assume_mode(self, operation: Operation) -> Term:
        name = operation.schema.full_name
        if name not in self._modes:
            self._modes[name] = self.residual.from_payload(
                is_on := operation.kernel.run(), model.BOOL
            )
            self.residual.guard(Check.MODE, (), (name, is_on))
        return self._modes[name]

    def _look_through(self, name: str, term: Term) -> Term | None:
        """Answer from the node that has just made a value, if nothing else has seen that value."""
        residual = self.residual
        if term.value is None or term.has_escaped or term.value.node.block is not residual.block:
            return None
        if term.content is not None and not term.content.is_known:  # a view of it has escaped
            return None
        made = term.value.node
        if made.kind == "prim::DictConstruct" and name.startswith("aten::len") and not made.inputs:
            return residual.from_payload(0, model.INT)
        # Traced models carry each size in a tensor of its own.
        if made.kind == "prim::NumToTensor" and name in _TO_INT and made.input(0).type is model.INT:
            number = made.input(0)
            if is_constant(number):
                return residual.from_payload(constant_value(number), model.INT)
            return residual.unknown(number)
        return None

    def _move_items(self, node: Node, operation: Operation, terms: list[Term]) -> list[Term] | None:
        """Run the kernel of an operator that only moves items on the terms of those items."""
        residual, target, content = self.residual, terms[0], terms[0].content
        arguments: list[Any] = [
            term if isinstance(argument.type, model.TypeVariable) else term.stand_in()
            for term, argument in zip(terms, operation.schema.arguments, strict=True)
        ]
        changed = arguments[0]
        if content is None or any(it is UNKNOWN for it in arguments):
            return None
        if operation.info.writes and not self._follows_changes(target):
            return None
        try:
            if node.kind == "aten::mul" and len(changed) * arguments[1] > LONGEST_LIST:
                return None
            result = operation.kernel.run(*arguments)
        except Exception:
            return None
        if isinstance(result, list) and len(result) > max(LONGEST_LIST, len(changed)):
            return None
        if operation.info.writes:
            # The run makes the change only if it turns out to need the container.
            added = [
                self._wrapped(it, term.type) if isinstance(it, list | dict) else term
                for term, it in zip(terms[1:], arguments[1:], strict=True)
            ]
            inputs = map(residual.held, [target, *added])
            content.writes.append(residual.add_operator(node, operation, inputs))
            content.held += added
            self._refill(target, changed)
        if not node.outputs:
            return []
        return [target if result is changed else self._wrapped(result, node.output.type)]

    def _follows_changes(self, target: Term) -> bool:
        """Another block may or may not run, and nothing here takes its changes back."""
        is_own = target.content is not None and target.content.block is self.residual.block
        return is_own and len(target.items or ()) < LONGEST_LIST

    def _refill(self, target: Term, changed: Any) -> None:
        assert target.items is not None
        target.items[:] = changed

    def _wrapped(self, result: Any, type: model.Type) -> Term:
        residual = self.residual
        if isinstance(result, list):
            return residual.new_list(type, [self._wrapped(it, type.parts[0]) for it in result])
        if isinstance(result, tuple):
            return residual.new_tuple(type, list(map(self._wrapped, result, type.parts)))
        return result if isinstance(result, Term) else residual.from_payload(result, type)

    def _leave(
        self, node: Node, operation: Operation, terms: list[Term], is_pure: bool
    ) -> list[Term]:
        residual, info, writes = self.residual, operation.info, operation.info.writes
        for at in writes:
            self._note_write(operation, terms[at])
        predicted = self._predict(operation, terms) if is_pure or writes == (0,) else None
        # Where our strides make it the identity, torch's may not. Lowering decides on those.
        if predicted and predicted.is_identity and not info.depends_on_strides:
            self._measure(terms[1:])
            return terms[:1]
        gives_numbers = all(is_immutable(value.type) for value in node.outputs)
        only_reads = is_pure and (gives_numbers or info.is_query) and not info.compares_identity
        if operation.kernel.is_builtin and not only_reads:
            inputs = list(map(residual.escaped, terms))
        else:
            is_new = only_reads or (
                is_pure and info.gives_new_tensors and not info.compares_identity
            )
            inputs = [
                residual.escaped(term)
                if at in writes
                else residual.read(term, at in predicted.viewed if predicted else not is_new)
                for at, term in enumerate(terms)
            ]
        call = residual.add_operator(node, operation, inputs)
        if not is_pure:
            residual.effects.append(call)
            self._changes_modes |= not call.outputs
            self._folder.may_have_written |= not residual.keeps_to_itself(call)
        elif info.can_fail and not (predicted and predicted.is_checked):
            residual.effects.append(call)
        if predicted is None:
            is_some = is_pure and not operation.kernel.is_builtin
            return [
                residual.unknown(it, None, is_some and it.type.kind is not None)
                for it in call.outputs
            ]
        residual.predictions[call] = predicted
        return list(map(self._result, call.outputs, predicted.layouts))

    def _note_write(self, operation: Operation, target: Term) -> None:
        residual = self.residual
        if target.value is None:
            raise CannotSpecialize("the model writes to a constant")
        residual.escaped(target)
        if operation.kernel.is_builtin:
            if target.content is None or target.content is residual.outside_lists:
                residual.forget(residual.outside_lists)
        elif self.knows_layouts and not operation.info.keeps_layouts:
            raise LayoutsChange(operation.schema.full_name)

    def _result(self, value: Value, layout: Layout | list[Layout] | None) -> Term:
        residual = self.residual
        if not isinstance(layout, list):
            return residual.unknown(value, layout)
        if len(layout) > LONGEST_LIST:
            return residual.unknown(value)
        unpacked = residual.add("prim::ListUnpack", [value], [model.TENSOR] * len(layout))
        return residual.new_list(value.type, list(map(residual.unknown, unpacked.outputs, layout)))

    def _predict(self, operation: Operation, terms: list[Term]) -> Prediction | None:
        residual, info = self.residual, operation.info
        if not self.knows_layouts or operation.kernel.is_builtin or not info.is_static:
            return None
        # No number affects the layout of a pointwise result, and no index that of a selection.
        is_select = operation.schema.name == "aten::select" and terms[1].constant is not UNKNOWN
        ignores_numbers = info.is_pointwise or is_select
        # Reading `layout` makes each run check it, which is needless where it changes no result.
        deciding = {term for at, term in enumerate(terms) if at not in info.layout_ignores}

        def stand_in(term: Term) -> Any:
            layout = term.seen_layout if term in terms and term not in deciding else term.layout
            return layout or (term.type if ignores_numbers and term.type in _NUMBERS else UNKNOWN)

        arguments = [predicting.described(residual.concrete(term, stand_in)) for term in terms]
        if any(argument is UNKNOWN for argument in arguments):
            return None
        key = operation.schema.full_name, key_of(arguments)
        if key not in self._predictions:
            self._predictions[key] = predicting.predict(
                operation, arguments, residual.tensors, residual.keeps_strides
            )
        if (predicted := self._predictions[key]) is None:
            return None
        # Kernels plan on blanks, so what a run may never reach must be small.
        sizes = (math.prod(it.shape) for it in predicted.layouts if isinstance(it, Layout))
        is_due = residual.block is residual.graph or residual.tensors == "torch"
        return predicted if is_due or sum(sizes) <= SMALL_ELEMENTS else None


def _is_answered(operation: Operation, terms: list[Term]) -> bool:
    """Whether an operator asks for no more than the layouts of its arguments tell."""
    if operation.info.reads is not Reads.LAYOUT:
        return operation.info.reads is Reads.SHAPE
    layout, name = terms[0].seen_layout, operation.schema.name
    if layout is None or not layout.is_array:
        return False
    if name == "aten::stride":  # that of a dimension of size 1 is arbitrary, and not predicted
        return layout.strides is not None and 1 not in layout.shape
    return layout.strides is not None or name != "aten::is_contiguous"


def _blank(term: Term) -> Any:
    return UNKNOWN if term.layout is None else term.layout.blank()


def _is_off(flag: Term) -> bool:
    return isinstance(flag.constant, int | float) and not flag.constant


def _is_none(term: Term) -> bool | None:
    if term.constant is None or term.is_some:
        return term.constant is None
    # An undefined tensor is None too.
    vague = (None, model.NONE.kind, model.TENSOR.kind)
    return None if any(it.kind in vague for it in alternatives(term.type)) else False
