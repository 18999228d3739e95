"""Decompose a graph into the operators that have ONNX rules."""

from __future__ import annotations

from contextlib import suppress

from ivalue.backends.onnx.table import find_rule, load_rules
from ivalue.ir.graph import Graph
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.handles import Handle, Unknown, leaves
from ivalue.passes.decompose import table
from ivalue.passes.decompose.translation import Translation
from ivalue.types.model import Type
from ivalue.types.sizes import UndecidedError


class Lowering(Translation):
    """Keeps a call whole if an ONNX rule takes it."""

    def __init__(self, source: Graph) -> None:
        load_rules()
        super().__init__(source, ())

    def is_kept(self, schema: Schema) -> bool:
        return find_rule(schema) is not None

    def emit(self, schema: Schema, arguments: list[Handle]) -> list[Handle]:
        rule = find_rule(schema)
        if rule is None or rule.when is None:
            return super().emit(schema, arguments)
        with suppress(UndecidedError):
            if not any(isinstance(it, Unknown) for it in leaves(arguments)) and rule.when(
                *arguments
            ):
                return self.add(schema, arguments)
        if (decomposition := table.find_rule(table.DECOMPOSITIONS, schema)) is None:
            raise UndecidedError("how to write it for such arguments")
        return self._by_rule(decomposition, schema, arguments)

    def _whole(
        self, schema: Schema, inputs: list[Handle], declared: list[Type], reason: str
    ) -> list[Handle]:
        before = len(self.steps)
        results = self.add(schema, inputs, declared)
        if len(self.steps) > before:  # it is in no normal form, so its usual rule will not do
            self._reasons[next(reversed(self.steps))] = reason
        return results
