"""Keep the nested tensors of `nn.TransformerEncoder` padded, since only dense ones have a shape.

Such a tensor is followed as a tuple of the padded tensor and a mask of its padding.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ivalue.ir.constants import constant_value
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node
from ivalue.ir.overloads import add_call
from ivalue.passes.flat.residual import PADDED, TypedResidual
from ivalue.passes.specialize.terms import Term
from ivalue.types import model
from ivalue.values.inference import infer

_AS_IF_DENSE = ("aten::dim", "prim::dtype", "prim::device", "prim::requires_grad", "prim::is_cuda")
_MASKS_KEYS = 1


class PaddedTensors:
    """`apply` evaluates an operator on terms."""

    def __init__(
        self, residual: TypedResidual, apply: Callable[[Node, list[Term]], list[Term]]
    ) -> None:
        self._residual, self._apply = residual, apply

    def evaluate(self, node: Node, terms: list[Term]) -> list[Term] | None:
        """Return the results of an operator that makes or takes such a tensor, else None."""
        residual = self._residual
        if node.kind == "aten::_nested_tensor_from_mask" and terms[2].constant is False:
            lengths = self.call("aten::sum", terms[1], [1], True)
            places = self.call("aten::arange", self.call("aten::size", terms[1], 1))
            return [residual.new_tuple(PADDED, [terms[0], self.call("aten::ge", places, lengths)])]
        if all(term.type is not PADDED for term in terms):
            return None
        if terms[0].type is PADDED and (results := self._on_padded(node, *terms)) is not None:
            return results
        return self._apply(node, list(map(self._nested, terms)))

    def _on_padded(self, node: Node, first: Term, *rest: Term) -> list[Term] | None:
        residual, (tensor, padding) = self._residual, first.items or []
        if node.kind == "prim::is_nested":
            return [residual.from_payload(True, model.BOOL)]
        if node.kind in _AS_IF_DENSE:
            return self._apply(node, [tensor])
        if node.kind == "aten::_transformer_encoder_layer_fwd" and rest[-2].constant is None:
            masking = padding, residual.from_payload(_MASKS_KEYS, model.INT)
            results = self._apply(node, [tensor, *rest[:-2], *masking])
            return [residual.new_tuple(PADDED, [*results, padding])]
        if node.kind != "aten::to_padded_tensor" or (sizes := rest[1].items) is None:
            return None
        filled = self.call(
            "aten::masked_fill", tensor, self.call("aten::unsqueeze", padding, -1), rest[0]
        )
        widths = []
        for dim, size in reversed(list(enumerate(sizes))):
            extra = self.call("aten::sub", size, self.call("aten::size", tensor, dim))
            widths += [residual.from_payload(0, model.INT), extra]
        listed = residual.new_list(model.ListType(model.INT), widths)
        return [self.call("aten::constant_pad_nd", filled, listed, rest[0])]

    def _nested(self, term: Term) -> Term:
        if term.type is not PADDED:
            return term
        tensor, padding = term.items or []
        mask = self.call("aten::logical_not", padding)
        return self.call("aten::_nested_tensor_from_mask", tensor, mask, True)

    def call(self, name: str, *arguments: Any) -> Term:
        """Evaluate an operator, with its defaults, on terms and constants."""
        residual, scratch = self._residual, Graph()
        terms = [
            it if isinstance(it, Term) else residual.from_payload(it, infer(it)[0])
            for it in arguments
        ]
        node = add_call(scratch, name, [scratch.add_input(residual.type_of(it)) for it in terms])
        defaults = [
            residual.from_payload(constant_value(it), it.type) for it in node.inputs[len(terms) :]
        ]
        results = self._apply(node, terms + defaults)
        return results[0] if results else residual.from_payload(None, model.NONE)
