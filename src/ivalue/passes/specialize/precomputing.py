"""Compute ahead of the run what depends on constants alone, within a bound on memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ivalue.ir.constants import constant_value, is_constant, is_immutable
from ivalue.ir.guards import Check
from ivalue.ir.nodes import Node
from ivalue.ir.operations import Operation, is_cheap
from ivalue.passes.layouts import Layout, arrays_in, has_layout, is_frozen
from ivalue.passes.specialize.residual import LONGEST_LIST, Residual
from ivalue.passes.specialize.terms import UNKNOWN, Term
from ivalue.tensors.bridge import require_torch
from ivalue.types import model
from ivalue.types.model import ListType, TensorType, Type

# A result may have this many elements, or twice those of its operands.
_FREE_ELEMENTS = 1 << 18
# All results may take this many bytes, and twice those of the weights that they come from.
_FREE_BYTES = 1 << 26
_LONGEST_STRING = 4096
SMALL_ELEMENTS = 1 << 22
"""So many are cheap enough for code that a run may never reach."""
_TO_NUMBER = ("aten::Int", "aten::Float", "aten::Bool", "aten::IntImplicit", "aten::ScalarImplicit")
_TENSORS = ListType(model.TENSOR)


class Folder:
    """Each method returns None where it leaves the operator to the run, as when it fails."""

    def __init__(self, residual: Residual, knows_layouts: bool) -> None:
        self._residual, self._knows_layouts = residual, knows_layouts
        self._bytes_left = _FREE_BYTES
        self._counted: set[int] = set()
        self.may_have_written = False
        """The run may have changed a tensor since it started."""

    def fold(self, node: Node, operation: Operation, terms: list[Term]) -> list[Term] | None:
        """Evaluate a pure operator if all its arguments are known."""
        residual, is_builtin = self._residual, operation.kernel.is_builtin
        if operation.info.compares_identity:  # folding would make equal tensors one
            return None
        if residual.tensors == "torch" and not is_builtin:
            return self._fold_on_torch(node, operation, terms) if self._knows_layouts else None
        arguments = []
        for term in terms:
            arguments.append(residual.concrete(term))
            if arguments[-1] is UNKNOWN:
                return None
        if not self._is_affordable(operation, arguments):
            return None
        types = [value.type for value in node.outputs]
        if all(map(_is_plain, types)):
            return self.fold_plain(node, operation, arguments)
        if types == [_TENSORS] and operation.info.is_view and terms[0].content is None:
            return self._split_weight(operation, arguments)
        if (
            is_builtin
            or operation.info.is_query
            or len(types) > 1
            or not isinstance(types[0], TensorType)
        ):
            return None
        return self._fold_tensor(node, operation, terms, arguments)

    def fold_plain(
        self, node: Node, operation: Operation, arguments: list[Any]
    ) -> list[Term] | None:
        """Evaluate an operator whose results are numbers, strings and lists of them."""
        types = [value.type for value in node.outputs]
        if not all(map(_is_plain, types)):
            return None
        try:
            returned = operation.kernel.run(*arguments)
        except Exception:
            return None
        results = returned if len(types) > 1 else [returned]
        if any(_is_unfit(result, arguments) for result in results):
            return None
        return list(map(self._residual.from_payload, results, types))

    def _is_affordable(self, operation: Operation, arguments: list[Any]) -> bool:
        for array in (it for argument in arguments for it in arrays_in(argument)):
            if id(array) not in self._counted and 0 not in array.strides:
                self._counted.add(id(array))
                self._bytes_left += 2 * array.nbytes
        if (cost := operation.info.cost) is None:
            # What lies outside every branch and loop is about to be computed in any case.
            return self._residual.block is self._residual.graph
        try:
            return cost(arguments) <= min(_most_elements(arguments), self._bytes_left)
        except ValueError:  # the shapes do not broadcast
            return False

    def _compute(self, operation: Operation, arguments: list[Any]) -> Any:
        try:
            array = operation.kernel.run(*arguments)
        except Exception:
            return None
        if type(array) is not np.ndarray:
            return None
        if array.flags.writeable:
            if array.size > _most_elements(arguments) or array.nbytes > self._bytes_left:
                return None
            self._bytes_left -= array.nbytes
            array.flags.writeable = False
        return array

    def _split_weight(self, operation: Operation, arguments: list[Any]) -> list[Term] | None:
        residual, name = self._residual, operation.schema.full_name
        try:
            parts = residual.derive(name, arguments, lambda: operation.kernel.run(*arguments))
        except Exception:
            return None
        if _is_unfit(parts, arguments) or not all(map(is_frozen, parts)):
            return None
        return [residual.from_payload(parts, _TENSORS)]

    def _fold_tensor(
        self, node: Node, operation: Operation, terms: list[Term], arguments: list[Any]
    ) -> list[Term] | None:
        residual, name = self._residual, operation.schema.full_name
        array = residual.derive(name, arguments, lambda: self._compute(operation, arguments))
        if array is None:
            return None
        self._counted.add(id(array))
        viewed = [
            source
            for term in terms
            for source in term.items or [term]
            if any(_may_view(operation, array, it) for it in arrays_in(source.constant))
        ]
        if operation.info.depends_on_strides and terms[0].content is not None:
            viewed = terms[:1]  # as it may be with torch's strides
        if viewed and viewed[0].content is None:
            return [residual.from_payload(array, model.TENSOR)]  # a view of a weight
        if viewed and (len(viewed) > 1 or viewed[0] not in terms):
            return None
        return self._known_tensor(node, operation, terms, array, viewed)

    def _fold_on_torch(
        self, node: Node, operation: Operation, terms: list[Term]
    ) -> list[Term] | None:
        """Compute sizes, positions and masks. No weight is known here, since any may be written."""
        residual, scalars = self._residual, []

        def scalar(term: Term) -> Any:
            if self.may_have_written or residual.is_in_loop() or not _is_traced_scalar(term):
                return UNKNOWN
            scalars.append(tensor := constant_value(residual.held(term)))
            return tensor

        arguments = [residual.concrete(term, scalar) for term in terms]
        if any(argument is UNKNOWN for argument in arguments) or operation.info.is_query:
            return None
        viewed = terms[:1] if operation.info.is_view and terms[0].content else []
        results = self.fold_plain(node, operation, arguments) if node.kind in _TO_NUMBER else None
        is_known = operation.info.is_static and (viewed or operation.info.gives_new_tensors)
        if is_known and _is_small(operation, arguments):
            tensor = self._compute_on_torch(operation, arguments)
            if tensor is not None:
                results = self._known_tensor(node, operation, terms, tensor, viewed)
        for tensor in scalars if results else ():
            residual.guard(Check.NUMBER, (), (tensor, tensor.item()))
        return results

    def _compute_on_torch(self, operation: Operation, arguments: list[Any]) -> Any:
        try:
            with require_torch().inference_mode(False):  # or autograd would refuse it later
                tensor = operation.kernel.run(*arguments)
        except Exception:
            return None
        if not has_layout(tensor) or tensor.numel() > _FREE_ELEMENTS:
            return None
        self._bytes_left -= tensor.nbytes
        return tensor if self._bytes_left > 0 else None

    def _known_tensor(
        self, node: Node, operation: Operation, terms: list[Term], array: Any, viewed: list[Term]
    ) -> list[Term]:
        """The run computes it too, but only if something needs a tensor of its own."""
        residual = self._residual
        inputs = [residual.held(it) if it in viewed else residual.read(it) for it in terms]
        value, layout = residual.add_operator(node, operation, inputs).output, Layout.of(array)
        if self._knows_layouts:
            residual.layouts[value] = layout
        content = viewed[0].content if viewed else residual.new_content()
        return [Term(value.type, value, constant=array, content=content, layout=layout)]


def _may_view(operation: Operation, result: Any, source: Any) -> bool:
    """Whether an array is a view of an argument. An empty view shares no memory, yet is one."""
    if result is source or np.may_share_memory(result, source):
        return True
    return not result.size and not operation.info.gives_new_tensors


def _is_small(operation: Operation, arguments: list[Any]) -> bool:
    if tensors := [tensor for argument in arguments for tensor in arrays_in(argument)]:
        return sum(math.prod(it.shape) for it in tensors) <= SMALL_ELEMENTS
    return is_cheap(operation, arguments, SMALL_ELEMENTS)


def _is_traced_scalar(term: Term) -> bool:
    """Tracing turns each number that meets a tensor into a constant without dimensions."""
    if term.value is None or not is_constant(term.value) or term.layout is None:
        return False
    return not term.layout.shape and not constant_value(term.value).requires_grad


def _is_plain(type: Type) -> bool:
    return is_immutable(type.item if isinstance(type, ListType) else type)


def _most_elements(arguments: list[Any]) -> int:
    return _FREE_ELEMENTS + 2 * sum(it.size for argument in arguments for it in arrays_in(argument))


def _is_unfit(result: Any, arguments: list[Any]) -> bool:
    """Whether a result is too long to keep, or is a list whose identity matters."""
    if isinstance(result, list):
        return len(result) > LONGEST_LIST or any(result is argument for argument in arguments)
    return isinstance(result, str) and len(result) > _LONGEST_STRING
