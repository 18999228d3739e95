"""Compute, without writing, what an operator would store in its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from ivalue.ir.constants import add_constant
from ivalue.ir.nodes import Node, Value
from ivalue.ir.verifier import refusal
from ivalue.operators.functional_forms import functional_forms
from ivalue.operators.op_info import OpInfo
from ivalue.passes.functionalize.emitter import Emitter, known, tensor_type
from ivalue.types.model import INT


def stored_values(out: Emitter, node: Node, info: OpInfo, inputs: Sequence[Value]) -> list[Value]:
    """Return the new value of each argument in `info.writes`."""
    schema, targets = info.schema, [inputs[at] for at in info.writes]
    if schema.name in ("aten::_no_grad_fill_", "aten::_no_grad_zero_"):
        return [out.call(schema.name.removeprefix("aten::_no_grad_").rstrip("_"), *inputs)]
    if schema.name == "aten::fill_diagonal_" and known(node.input(2)) is False:
        matrix, value, _ = inputs
        if len(tensor_type(node.input(0)).shape or ()) == 2:
            filled = out.call("fill", out.call("diagonal", matrix), value)
            return [out.call("diagonal_scatter", matrix, filled)]
    functional = next(iter(functional_forms(schema)), None)
    if functional is None:
        raise refusal(f"{schema.full_name} writes in place, and has no form that does not", node)
    if not schema.arguments[info.writes[0]].is_keyword_only:
        arguments = list(inputs)
    else:
        given = dict(zip([it.name for it in schema.arguments], inputs, strict=True))
        if "dtype" not in given:  # a factory or a sum makes the dtype of its `out`
            given["dtype"] = out.add("prim::dtype", targets[:1], [INT], "prim::dtype").output
        arguments = [
            given.get(it.name) or add_constant(out.block, it.default) for it in functional.arguments
        ]
    types = [it.type for it in functional.returns]
    results = out.add(functional.name, arguments, types, functional.full_name).outputs
    return [
        result if _is_quantized(node.input(at)) else out.call("type_as", result, inputs[at])
        for at, result in zip(info.writes, results, strict=True)
    ]


def _is_quantized(tensor: Value) -> bool:
    dtype = tensor_type(tensor).dtype
    return dtype is not None and dtype.category == "quantized"


def training_batch_norm(
    out: Emitter, node: Node, info: OpInfo, inputs: Sequence[Value]
) -> tuple[Value, list[Value]]:
    """Return the result of a batch norm that trains, and its next running mean and variance."""
    shape = tensor_type(node.input(0)).shape
    if info.schema.name != "aten::batch_norm" or not shape or known(node.input(5)) is not True:
        raise refusal(f"{info.schema.name} may update its running statistics; call eval()", node)
    x, weight, bias, mean, variance, *options = inputs
    dims = [0, *range(2, len(shape))]
    data = out.call("detach", x)
    batch = out.call("mean", data, dims), out.call("var", data, dims, True)
    running = [
        out.call("lerp", old, out.call("type_as", new, old), options[1])
        for old, new in zip((mean, variance), batch, strict=True)
    ]
    return out.call("batch_norm", x, weight, bias, None, None, *options), running
