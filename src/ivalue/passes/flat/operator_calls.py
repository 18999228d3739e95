"""Evaluate an operator by the rule for its types, and those on containers on their cells."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.ir.nodes import Node
from ivalue.ir.operations import Operation
from ivalue.ir.verifier import may_fit
from ivalue.operators.abstract import Abstract, NumberTensor
from ivalue.operators.records import LIST_OPERATORS
from ivalue.passes.flat.inputs import CallStart
from ivalue.passes.flat.nested_tensors import PaddedTensors
from ivalue.passes.flat.quantization import DEQUANTIZING, frozen_observer
from ivalue.passes.flat.residual import CopyChanged, TypedResidual, common_type, with_sizes_of
from ivalue.passes.flat.store import Container
from ivalue.passes.node_effects import info_of
from ivalue.passes.specialize.operator_calls import Operators
from ivalue.passes.specialize.terms import Term
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import DictType, ListType, TensorType, TupleType, Type
from ivalue.types.sizes import SymInt
from ivalue.types.symbols import qualified

_ON_DICTS = qualified(
    """__getitem__ _set_item __contains__ len keys values items get pop popitem Delete update copy
    dict setdefault clear"""
)
# Each has the same answer for all tensors, until the model uses an operator with such a name.
_ALIKE_UNTIL = {
    **{f"prim::{it}": "sparse" for it in ("layout", "is_sparse", "is_sparse_csr")},
    **{f"prim::is_{it}": None for it in ("cpu", "cuda", "meta", "mps", "xla", "xpu", "mkldnn")},
    "prim::device": None,
    "aten::get_device": None,
    "prim::requires_grad": "requires_grad",
}
_KEEP_ITEM_TYPES = qualified("add.t mul.left_t slice.t list.t copy.t pop.t")
_MODES = ("aten::is_autocast_enabled", "aten::is_autocast_cpu_enabled", "aten::get_autocast_dtype")


def moves_items(node: Node, operation: Operation) -> bool:
    """Whether an operator only moves the items of a container about, and never looks at one."""
    is_on_dict = bool(node.inputs) and isinstance(node.input(0).type, DictType)
    name = operation.schema.full_name
    return node.kind in _ON_DICTS if is_on_dict else name in LIST_OPERATORS


class TypedOperators(Operators):
    residual: TypedResidual
    attributes: CallStart

    def __init__(self, residual: TypedResidual, start: CallStart) -> None:
        super().__init__(residual, start, knows_layouts=False)
        self._padded = PaddedTensors(residual, self.apply)

    def apply(self, node: Node, terms: list[Term]) -> list[Term]:
        is_moved = any(isinstance(term, Container) for term in terms[:1])
        if not is_moved and (results := self._padded.evaluate(node, terms)) is not None:
            return results
        if (frozen := frozen_observer(node, terms)) is not None:
            return [self._padded.call(*frozen)]
        self.attributes.kinds_met.add(node.kind)
        results = super().apply(node, terms)
        for term in results:
            if term.value is not None and isinstance(term.constant, np.ndarray):
                term.value.type = self.residual.constant(term.constant, term.type).type
        return results

    def _simplify(self, node: Node, operation: Operation, terms: list[Term]) -> list[Term] | None:
        residual, name = self.residual, operation.schema.full_name
        if moves_items(node, operation):
            return self._move_items(node, operation, terms)
        if node.kind in DEQUANTIZING:
            return self._leave(node, operation, terms, True)
        if name == "aten::dict":
            return [residual.new_dict(node.output.type, {})]
        if name in ("aten::is_grad_enabled", "aten::set_grad_enabled"):
            return self.attributes.grad_mode(terms)
        if name in _MODES:  # NumPy has no autocast to switch on
            arguments = [term.constant for term in terms]
            return self._folder.fold_plain(node, operation, arguments)
        if name == "prim::is_nested" and getattr(residual.type_of(terms[0]), "shape", None):
            return [residual.from_payload(False, model.BOOL)]
        if name in _ALIKE_UNTIL and not self._has_met(_ALIKE_UNTIL[name]):
            return self._folder.fold_plain(node, operation, [np.zeros(())])
        return super()._simplify(node, operation, terms)

    def _has_met(self, word: str | None) -> bool:
        met = (kind for kind in self.attributes.kinds_met if kind not in _ALIKE_UNTIL)
        return word is not None and any(word in it for it in met)

    def _follows_changes(self, target: Term) -> bool:
        self._check_not_copied(target)
        return isinstance(target, Container)

    def _refill(self, target: Any, changed: Any) -> None:
        entries = changed if isinstance(changed, dict) else dict(enumerate(changed))
        target.fill(entries)
        self.residual.note_items(target, map(self.residual.type_of, entries.values()))

    def _check_not_copied(self, target: Term) -> None:
        if isinstance(target, Container) and target.is_copied:
            raise CopyChanged

    def _wrapped(self, result: Any, type: Type) -> Term:
        is_dict = isinstance(result, dict)
        return self.residual.new_dict(type, result) if is_dict else super()._wrapped(result, type)

    def call_out(
        self,
        node: Node,
        terms: list[Term],
        operation: Operation | None = None,
        reachable: list[Term] | None = None,
    ) -> list[Term]:
        info = info_of(node)
        found = None if info is None else info.infer(list(map(self.residual.abstract, terms)))
        results = super().call_out(node, terms, operation, reachable)
        return results if found is None else list(map(self._refined, results, found))

    def _leave(
        self, node: Node, operation: Operation, terms: list[Term], is_pure: bool
    ) -> list[Term]:
        residual, info, is_builtin = self.residual, operation.info, operation.kernel.is_builtin
        if is_pure and is_builtin and not info.compares_identity:
            terms = [_copy_of(residual, term) for term in terms]  # so that the original stays known
        arguments = list(map(residual.abstract, terms))
        found = info.infer(arguments, residual.fresh_symbol)
        types = [value.type for value in node.outputs]
        if operation.schema.full_name in _KEEP_ITEM_TYPES and not isinstance(found[0], list):
            lists = [it for it in map(residual.type_of, terms) if isinstance(it, ListType)]
            if isinstance(item := common_type(it.item for it in lists), TensorType):
                item = with_sizes_of(residual.symbols, item)
                found = [item if info.writes else ListType(item)]
        if is_pure and all(isinstance(it, int | float | str) for it in found):
            return list(map(residual.from_payload, found, types))
        if node.kind in ("aten::size", "aten::sym_size") and isinstance(found[0], list):
            sizes = [self._size(terms[0], at, size) for at, size in enumerate(found[0])]
            return [residual.new_list(types[0], sizes)]
        results = list(map(self._refined, super()._leave(node, operation, terms, is_pure), found))
        if is_builtin and info.writes:
            parts = [residual.type_of(term) for term in terms[1:]]
            parts = [it.item if isinstance(it, ListType) else it for it in parts]
            residual.note_items(terms[0], [it for it in parts if isinstance(it, TensorType)])
        if operation.schema.full_name == "aten::add_.t":
            return terms[:1]
        if results and info.writes and operation.schema.returns[0].is_mutable:
            targets = [terms[at] for at in info.writes]
            return list(
                map(self._after_write, targets, results, [info.keeps_layouts] * len(results))
            )
        return results

    def _size(self, tensor: Term, dim: int, size: Any) -> Term:
        residual = self.residual
        if isinstance(size, int):
            return residual.from_payload(size, model.INT)
        term = residual.call("aten::size", tensor, residual.from_payload(dim, model.INT))
        return self._refined(term, size)

    def _note_write(self, operation: Operation, target: Term) -> None:
        """A write to a weight is let pass: it shows that the weight is state."""
        residual, type = self.residual, self.residual.type_of(target)
        self._check_not_copied(target)
        residual.escaped(target)
        is_integer = isinstance(type, TensorType) and type.dtype in (None, DType.int64)
        if is_integer and set(getattr(type, "shape", None) or ()) <= {1}:
            residual.forget_number_tensors()

    def _after_write(self, target: Term, result: Term, keeps_layouts: bool) -> Term:
        """Return the written argument, which is the result too, with the shape that it has now."""
        residual, old, new = self.residual, target.value, self.residual.held(result)
        if old is None or keeps_layouts or new.type is old.type:
            return target
        if not isinstance(old.type, TensorType):
            return target
        made = residual.operations.get(old.node)
        users = [user for user, _ in old.uses if user is not new.node]
        may_be_another = made is None or made.info.depends_on_strides or "aten::to" in old.node.kind
        if (
            may_be_another
            or old.node.block is not residual.block
            or any(self._hands_on(user, old.type) for user in users)
        ):
            problem = "the shape of an argument, or of a tensor with an alias, is changed in place"
            raise residual.refusal(problem)
        target.value, target.type = new, new.type
        return target

    def _hands_on(self, user: Node, tensor: TensorType) -> bool:
        """Whether a node may keep or return a tensor itself. A view of another rank is not it."""
        if (operation := self.residual.operations.get(user)) is None:
            return True
        shapes: list[Any] = [
            getattr(it, "shape", None) for it in (tensor, *(it.type for it in user.outputs))
        ]
        is_other = (
            operation.info.is_view and None not in shapes and len(shapes[0]) != len(shapes[1])
        )
        return bool(operation.info.aliases) and not (operation.info.writes or is_other)

    def _refined(self, term: Term, found: Abstract) -> Term:
        """Return the term of a new value, given what a rule says of it."""
        residual, value = self.residual, self.residual.held(term)
        if isinstance(found, list) and isinstance(value.type, ListType):
            types = [value.type.item] * len(found)
            parts = residual.add("prim::ListUnpack", [value], types).outputs
            items = [
                self._refined(Term(it.type, it), of) for it, of in zip(parts, found, strict=True)
            ]
            return residual.new_list(value.type, items, value)
        if isinstance(found, SymInt | NumberTensor):
            residual.numbers[value] = found
            found = found.type if isinstance(found, NumberTensor) else model.INT
        elif type(found) is int:
            return residual.from_payload(found, model.INT)
        if isinstance(found, Type) and not isinstance(found, TupleType):
            value.type = found if may_fit(found, value.type) else value.type
        operation = residual.operations.get(value.node)
        if isinstance(value.type, ListType) and operation and _makes_list(operation):
            return residual.open_list(value)
        return term if term.items is not None else residual.unknown(value, None, term.is_some)


def _makes_list(operation: Operation) -> bool:
    is_copy = operation.schema.full_name in _KEEP_ITEM_TYPES and not operation.info.writes
    return is_copy or not operation.kernel.is_builtin


def _copy_of(residual: TypedResidual, term: Term) -> Term:
    items = term.items if isinstance(term, Container) else None
    return term if items is None else residual.new_list(term.type, items)
