"""Write chains of slices and selections as the one subscript that the model's author wrote."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ivalue.backends.python.templates import Template
from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import named_operation
from ivalue.passes.annotations import Annotations
from ivalue.passes.node_effects import has_effects
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.bridge import to_torch_constant
from ivalue.types import model
from ivalue.types.dtypes import DType

SUBSCRIPTS = ("aten::select.int", "aten::slice.Tensor")
_FROM_NUMBERS = ("aten::tensor.float", "aten::tensor.int")
_MOST_DIMENSIONS = 16

_Index = list[tuple[Value, ...]]
"""For each dimension: nothing if it is taken whole, a position, or a start, end and step."""


def merge_subscripts(notes: Annotations) -> dict[Node, Template]:
    """Return the templates of such chains, and of assignments of numbers through them."""
    chains: dict[Value, tuple[Value, _Index]] = {}
    templates: dict[Node, Template] = {}
    for node in list(notes.graph.walk()):
        if (
            node.overload in SUBSCRIPTS
            and node in notes.operations
            and (chain := _extended(node, chains))
        ):
            chains[node.output] = base, index = chain
            text, operands = _subscript(index, first=1)
            # With an ellipsis, NumPy gives an array even of one element.
            text = f"{{0}}[{text}{', ...' * (notes.tensors == 'numpy')}]"
            templates[node] = Template(text, operation=notes.operations[node])
            node.set_inputs([base, *operands])
        elif node.overload == "aten::copy_" and node.inputs[0] in chains:
            if template := _assign_number(notes, node, *chains[node.inputs[0]]):
                templates[node] = template
            chains.clear()
        elif chains and has_effects(node, notes.operations.get(node)):
            chains.clear()  # it may have changed a shape in place
    return templates


def _extended(node: Node, chains: dict[Value, tuple[Value, _Index]]) -> tuple[Value, _Index] | None:
    source, dimension, *bounds = node.inputs
    at = constant_value(dimension) if is_constant(dimension) else None
    if type(at) is not int or not 0 <= at < _MOST_DIMENSIONS:
        return None
    if len(bounds) > 1 and not (is_constant(bounds[2]) and constant_value(bounds[2]) > 0):
        return None
    if any(bound.type not in (model.INT, model.NONE) for bound in bounds):
        return None
    if source in chains and source.use_count == 1 and source.node.block is node.block:
        base, index = chains[source]
        index = index + [()] * (at + 1)
        place = [n for n, entry in enumerate(index) if len(entry) != 1][at]
        if not index[place]:
            index[place] = tuple(bounds)
            return base, index[: max(place + 1, len(chains[source][1]))]
    return source, [()] * at + [tuple(bounds)]


def _subscript(
    index: _Index, first: int, outside_brackets: bool = False
) -> tuple[str, list[Value]]:
    """Return the text, and its operands from number `first` on."""
    operands = [bound for entry in index for bound in entry]
    numbers = iter(range(first, first + len(operands)))
    texts = []
    for entry in index:
        bounds = [f"{{{next(numbers)}}}" for _ in entry]
        if outside_brackets and len(bounds) != 1:
            texts.append(f"{{h[1]}}({', '.join(bounds) or 'None'})")
        else:
            texts.append(":".join(bounds) or ":")
    return ", ".join(texts), operands


def _assign_number(notes: Annotations, copy: Node, base: Value, index: _Index) -> Template | None:
    """`x[i] = 0.5` compiles to a tensor of the dtype and device of `x`, which is then copied."""
    made = copy.inputs[1].node
    if made.overload not in _FROM_NUMBERS or copy.output.use_count or made.output.use_count > 1:
        return None
    number, dtype, *options = made.inputs
    if is_constant(dtype):
        layout = notes.layouts.get(base)
        is_own = layout and constant_value(dtype) == dtype_of(layout.blank()).code
    else:
        is_own = dtype.node.kind == "prim::dtype" and dtype.node.inputs[0] in (base, copy.inputs[0])
    device = options[0].node
    is_own = is_own and (is_constant(options[0]) or device.kind == "prim::device")
    if not is_own or not is_constant(options[1]) or constant_value(options[1]):
        return None
    text, operands = _subscript(index, first=2, outside_brackets=True)
    assign = _assigner(notes, notes.operations[made].kernel.run, notes.operations[copy].kernel.run)
    copy.set_inputs([base, number, *operands])
    text = f"{{h[0]}}({{0}}, ({text}), {{1}})"
    return Template(text, (assign, slice), operation=notes.operations[copy])


def _assigner(notes: Annotations, make: Callable[..., Any], copy: Callable[..., Any]) -> Any:
    is_torch = notes.tensors == "torch"
    single = to_torch_constant(DType.float32) if is_torch else np.dtype(np.float32)
    code_of = named_operation("prim::dtype", notes.tensors).kernel.run

    def assign(tensor: Any, index: Any, number: float) -> None:
        # Torch rounds the number to float32 on its way into any dtype, and lets it overflow.
        if tensor.dtype is not single or not -1e38 < number < 1e38:
            target = tensor[(*index, ...) if type(index) is tuple else (index, ...)]
            copy(target, make(number, code_of(tensor), None, False), False)
        elif is_torch:
            tensor[index].fill_(number)  # an assignment would first make a tensor of it
        else:
            tensor[index] = number

    return assign
