"""Decompose a graph into the operators that have ONNX rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from ivalue.backends.onnx import strided
from ivalue.backends.onnx.dtypes import NEWEST_OPSET
from ivalue.backends.onnx.library import schemas
from ivalue.backends.onnx.size_checks import require_fitting_sizes
from ivalue.backends.onnx.squeezing import SqueezeDecomposer
from ivalue.backends.onnx.table import find_rule, load_rules
from ivalue.errors import UsageError, brief, describe
from ivalue.ir.graph import Graph
from ivalue.ir.linking import AUTOGRAD_MARKS
from ivalue.ir.nodes import Node
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.schemas import Schema
from ivalue.passes.builder.control_flow import branch
from ivalue.passes.builder.handles import Handle, Tensor, Unknown, leaves
from ivalue.passes.decompose import table
from ivalue.passes.node_effects import info_of
from ivalue.types.dtypes import DType
from ivalue.types.model import BOOL, TensorType
from ivalue.types.sizes import UndecidedError
from ivalue.types.symbols import qualified

UserRules = Mapping[str, Callable[..., Any]]


class OnnxDecomposer(SqueezeDecomposer):
    """Keeps a call whole if an ONNX rule takes it. The user's rules come before all others."""

    def __init__(self, source: Graph, rules: UserRules) -> None:
        load_rules()
        super().__init__(source, ())
        self._users_rules = {qualified(name)[0]: rule for name, rule in rules.items()}
        self.given_nodes: dict[Node, tuple[str, dict[str, Any]]] = {}
        """The operator and attributes of each ONNX node that a user's rule has added."""

    @cached_property
    def _layouts(self) -> strided.Layouts:
        return strided.Layouts(self.source, self.handles)

    def node(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        if node.kind in strided.KINDS and (found := self._layouts.results(node, inputs)):
            return found
        if node.kind in AUTOGRAD_MARKS:  # any gradient has been written out by now
            return inputs[: len(node.outputs)]
        name = node.overload if node.overload in self._users_rules else node.kind
        if name not in self._users_rules:
            require_fitting_sizes(node, inputs)
            return self._for_each_flag(node, inputs)
        found = self._users_rules[name](self._add_given, *inputs)
        results = [found] if len(node.outputs) == 1 else list(found or ())
        pairs = zip(results, node.outputs, strict=False)
        if len(results) != len(node.outputs) or any(
            isinstance(value.type, TensorType) and not isinstance(it, Tensor) for it, value in pairs
        ):
            wanted = ", ".join(it.type.schema_str for it in node.outputs)
            raise UsageError(
                f"expected the rule for {name} to give {wanted}, got {describe(found)}"
            )
        return results

    def _for_each_flag(self, node: Node, inputs: list[Handle]) -> list[Handle]:
        """Write an operator once for each value of an option that only a run knows."""
        info = info_of(node)
        if info is not None and not is_builtin(info.schema.full_name) and node.outputs:
            for at, (it, argument) in enumerate(zip(inputs, info.schema.arguments, strict=False)):
                if isinstance(it, Unknown) and argument.type is BOOL:
                    sides = ([*inputs[:at], flag, *inputs[at + 1 :]] for flag in (True, False))
                    then, otherwise = (partial(self._for_each_flag, node, side) for side in sides)
                    return branch(it, then, otherwise, [value.type for value in node.outputs])
        return super().node(node, inputs)

    def _add_given(
        self, kind: str, /, *inputs: Any, dtype: Any = None, shape: Any = None, **attributes: Any
    ) -> Handle:
        """Add an ONNX operator, whose result is like its first tensor unless the rule says more."""
        handles = [self.known(it) if isinstance(it, np.ndarray) else it for it in inputs]
        like = next((it for it in handles if isinstance(it, Tensor)), None)
        if like is None and (dtype is None or shape is None):
            raise UsageError(f"expected a dtype and a shape for {kind}, which takes no tensor")
        if "::" not in kind and not schemas.has_schema(kind, NEWEST_OPSET):
            raise UsageError(f"ONNX has no operator {brief(kind)}")
        first: Any = like
        dtype = first.dtype if dtype is None else dtype
        dtype = dtype if isinstance(dtype, DType) else DType[np.dtype(dtype).name]
        type = TensorType(dtype, tuple(first.shape if shape is None else shape))
        node = self.append(Node("onnx::Node", list(map(self.value_of, handles)), [type]))
        self.given_nodes[node] = kind, attributes
        return self.result(node.output, type)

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

    def needs_reason(self, schema: Schema) -> bool:
        return True  # it is in no normal form, so its usual rule will not do
