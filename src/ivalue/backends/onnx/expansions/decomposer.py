"""A decomposer that tries the expansions first."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ivalue.backends.onnx.expansions import mobile, quantized, sparse, spectral  # noqa: F401
from ivalue.backends.onnx.expansions.table import EXPANSIONS, Record
from ivalue.ir.constants import constant_value
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node, Value
from ivalue.ir.overloads import node_schema
from ivalue.kernels.support.packed import Packed
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.handles import Handle, Unknown, emit, leaves
from ivalue.passes.decompose.rewriting import GIVING_UP, Decomposer
from ivalue.passes.decompose.table import find_rule
from ivalue.passes.flat.quantization import DEQUANTIZING
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.sparse import SparseTensor
from ivalue.types.model import Type


class ExpandingDecomposer(Decomposer):
    def __init__(self, source: Graph, keep: Collection[str]) -> None:
        super().__init__(source, keep)
        self._records: dict[Value, Record] = {}

    def add(
        self,
        schema: Schema,
        arguments: list[Handle],
        declared: Sequence[Type] | None = None,
        *,
        is_distinct: bool = False,
    ) -> list[Handle]:
        is_distinct |= schema.name in DEQUANTIZING  # which keeps it from being folded
        return super().add(schema, arguments, declared, is_distinct=is_distinct)

    def emit(self, schema: Schema, arguments: list[Handle]) -> list[Handle]:
        rule = find_rule(spectral.SPECTRAL, schema)
        return self._by_rule(rule, schema, arguments) if rule else super().emit(schema, arguments)

    def has_rule(self, schema: Schema) -> bool:
        return find_rule(spectral.SPECTRAL, schema) is not None or super().has_rule(schema)

    def node(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        if not node.kind.startswith("prim::"):
            with suppress(*GIVING_UP):  # and the node is refused as it stands
                if (results := self._expanded(node, inputs)) is not None:
                    return results
        results = super().node(node, inputs)
        for result in results if node.kind == "prim::If" else ():
            if isinstance(result, Unknown) and result.value.node.kind == "prim::If":
                self._note_merged(result)
        return results

    def _note_merged(self, result: Unknown) -> None:
        """A quantized tensor keeps its scale through a branch whose sides agree on it."""
        value = result.value
        first, second = (self._records.get(it.outputs[value.offset]) for it in value.node.blocks)
        if isinstance(first, quantized.Quantized) and first.is_like(second):
            self._records[value] = replace(first, integers=emit("int_repr.", result))

    def _expanded(self, node: Node, inputs: list[Handle]) -> list[Handle] | None:
        arguments = list(map(self._opened, inputs))
        kind = next((type(it) for it in leaves(arguments) if isinstance(it, Record)), None)
        schema, rules = node_schema(node), EXPANSIONS[kind]
        rule = rules.get(schema.full_name) or rules.get(schema.name)
        if rule is None and kind is quantized.Quantized:
            rule = quantized.derived_rule(schema)
        if rule is None or schema.is_mutable:
            return None
        found = rule(*arguments)
        results = [found] if len(node.outputs) == 1 else found
        return [self._closed(it, node, inputs) for it in results]

    def _opened(self, handle: Handle) -> Any:
        if isinstance(handle, list):
            return list(map(self._opened, handle))
        if not isinstance(handle, Unknown):
            return handle
        value = handle.value
        payload = constant_value(value) if value.node.kind == "prim::Constant" else None
        if isinstance(payload, QuantizedTensor):
            return quantized.of_constant(payload)
        if isinstance(payload, SparseTensor):
            return sparse.of_constant(payload)
        return payload if isinstance(payload, Packed) else self._records.get(value, handle)

    def _closed(self, result: Any, node: Node, inputs: list[Handle]) -> Handle:
        if isinstance(result, list):
            return [self._closed(it, node, inputs) for it in result]
        if not isinstance(result, Record):
            return result
        if (handle := result.handle()) is None:  # it is refused if anything is left that needs it
            (handle,) = self.copy(node, inputs, f"ONNX has no {result.kind}")
        self._records[handle.value] = result
        return Unknown(handle.value)
