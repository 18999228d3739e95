"""Templates for the cheapest call of each operator that torch offers from Python.

On small tensors most of an operator's time goes into parsing its arguments. So defaults are left
out, numbers become tensors ahead of time, and Tensor's own methods stand in for the dispatcher.
Small real models take longer without this: Silero VAD about 15%.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

from ivalue.backends.python.templates import Template, call_of
from ivalue.calls.torch_kernels import TO_TORCH, python_binding, torch_device, torch_dtype
from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import Operation
from ivalue.operators.kernel_table import Function
from ivalue.tensors.bridge import from_torch_constant, require_torch
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.schema import without_optional

_ARITHMETIC = ("add", "sub", "mul", "div")
_WITH_NUMBER = {
    f"aten::{name}.Scalar": name
    for name in (*_ARITHMETIC, *(f"{name}_" for name in _ARITHMETIC), "lt", "le", "gt", "ge")
}
_TAKE_SIZES = ("aten::view", "aten::reshape", "aten::permute", "aten::expand")
_AS_METHODS = ("aten::transpose.int", "aten::unsqueeze", "aten::squeeze.dim", "aten::select.int")
_LARGEST_SINGLE = 1e38

_code = cache(lambda dtype: from_torch_constant(dtype).code)
_our_device = cache(Device)


def torch_template(node: Node, operation: Operation) -> Template | None:
    """Return a quicker template than a call of the operation's kernel, if these inputs have one."""
    name, inputs = operation.schema.full_name, node.inputs
    if name in _WITH_NUMBER and all(_is(alpha, 1) for alpha in inputs[2:]):
        return _with_number(_WITH_NUMBER[name], inputs[1])
    if name == "prim::NumToTensor.Scalar" and inputs[0].type is model.INT:
        torch = require_torch()
        return Template("{h[0]}({0}, dtype={h[1]})", (torch.scalar_tensor, torch.int64))
    if name == "aten::slice.Tensor" and is_constant(inputs[1]) and is_constant(inputs[4]):
        at, step = constant_value(inputs[1]), constant_value(inputs[4])
        if type(at) is type(step) is int and -16 < at < 0 < step:
            return Template("{0}[..., {2}:{3}:{4}" + ", :" * (-1 - at) + "]")
    if name == "aten::to.dtype" and all(map(_is, inputs[3:], (False, None))):
        helpers: tuple[Any, ...] = require_torch()._C.TensorBase.to, torch_dtype
        return Template(
            "{0} if {0}.dtype is {h[1]}({1}) else {h[0]}({0}, None, {h[1]}({1}), {2})", helpers
        )
    if name == "aten::to.dtype_layout" and (_is(inputs[2], None) or _is(inputs[2], 0)):
        is_plain = _is(inputs[7], None) and (_is(inputs[4], None) or _is(inputs[4], False))
        helpers = require_torch()._C.TensorBase.to, torch_dtype, torch_device
        text = "{h[0]}({0}, {h[2]}({3}), {h[1]}({1}), {5}, {6})"
        return Template(text, helpers) if is_plain else None
    if name in _TAKE_SIZES and _is_filled(inputs[1]):
        method = getattr(require_torch()._C.TensorBase, name.removeprefix("aten::"))
        if is_constant(inputs[1]):
            sizes = constant_value(inputs[1])
            listed = ", ".join(f"{{h[{at + 1}]}}" for at in range(len(sizes)))
            return Template(f"{{h[0]}}({{0}}, {listed})", (method, *sizes))
        return Template("{h[0]}({0}, *{1})", (method,))
    if name == "aten::index.Tensor":
        return call_of(partial(_index, operation.kernel.run), 2)
    if name in _methods():
        constants, template = _methods()[name]
        return template if all(_is(inputs[at], it) for at, it in constants.items()) else None
    return _by_binding(inputs, operation)


def _is(value: Value, wanted: Any) -> bool:
    return is_constant(value) and type(it := constant_value(value)) is type(wanted) and it == wanted


def _is_filled(sizes: Value) -> bool:
    if is_constant(sizes):
        return isinstance(listed := constant_value(sizes), list) and 0 < len(listed) <= 64
    return sizes.node.kind == "prim::ListConstruct" and sizes.use_count == 1 <= len(
        sizes.node.inputs
    )


def _with_number(name: str, operand: Value) -> Template:
    torch = require_torch()
    method = getattr(torch._C.TensorBase, name)
    number = constant_value(operand) if is_constant(operand) else None
    if type(number) not in (int, float) or not abs(number or 0) < 2**24:
        return call_of(method, 2)
    with torch.inference_mode(False):
        single = torch.scalar_tensor(number, dtype=torch.float32, device="cpu")
    text = "{h[0]}({0}, {h[1]} if {0}.dtype is {h[2]} else {1})"
    return Template(text, (method, single, torch.float32))


def _by_binding(inputs: tuple[Value, ...], operation: Operation) -> Template | None:
    schema = operation.schema
    if not operation.info.has_record or [it.type for it in schema.returns] != [model.TENSOR]:
        return None
    binding, arguments = python_binding(schema), list(schema.arguments)
    # The bindings of the losses read their own default for `reduction` as "none".
    while arguments and arguments[-1].has_default and arguments[-1].name != "reduction":
        value, default = inputs[len(arguments) - 1], arguments[-1].default
        is_unit = schema.name.startswith("aten::elu") and _is(value, 1.0)
        if not (_is(value, default) or is_unit):
            break
        arguments.pop()
    if binding is None or any(
        it.is_keyword_only or without_optional(it.declared_type) in TO_TORCH for it in arguments
    ):
        return None
    is_simple = [it.name for it in arguments] in (["self"], ["self", "other"])
    if schema.full_name in _AS_METHODS or (operation.info.is_pointwise and is_simple):
        binding = getattr(require_torch()._C.TensorBase, schema.name.partition("::")[2], binding)
    return call_of(binding, len(arguments))._replace(fallback=operation.kernel.run)


@cache
def _methods() -> dict[str, tuple[dict[int, Any], Template]]:
    """For overloads without a binding: the constants that some inputs must be, and a template."""
    torch = require_torch()
    tensor = torch._C.TensorBase
    converters = tensor.to, torch_dtype, torch_device
    to_device = Template("{h[0]}({0}, {h[2]}({1}), {h[1]}({2}), {3}, {4})", converters)
    return {
        "prim::dtype": ({}, Template("{h[0]}({0}.dtype)", (_code,))),
        "prim::device": ({}, Template("{h[0]}({0}.device)", (_our_device,))),
        "prim::is_cuda": ({}, Template("{0}.is_cuda")),
        "prim::is_nested": ({}, Template("{0}.is_nested")),
        "prim::requires_grad": ({}, Template("{0}.requires_grad")),
        "aten::is_grad_enabled": ({}, call_of(torch.is_grad_enabled, 0)),
        "aten::is_autocast_enabled": ({}, call_of(torch.is_autocast_enabled, 0)),
        "aten::set_grad_enabled": ({}, call_of(torch._C._set_grad_enabled, 1)),
        "aten::dim": ({}, Template("{0}.ndim")),
        "aten::size": ({}, Template("[*{0}.shape]")),
        "aten::size.int": ({}, call_of(tensor.size, 2)),
        "aten::len.Tensor": ({}, Template("{h[0]}({0}, 0)", (tensor.size,))),
        "aten::numel": ({}, call_of(tensor.numel, 1)),
        "aten::item": ({}, call_of(tensor.item, 1)),
        "aten::Bool.Tensor": ({}, call_of(tensor.is_nonzero, 1)),
        "aten::Int.Tensor": ({}, call_of(_number_reader(int), 1)),
        "aten::Float.Tensor": ({}, call_of(_number_reader(float), 1)),
        "aten::copy_": ({}, call_of(tensor.copy_, 3)),
        "aten::contiguous": ({1: 0}, call_of(tensor.contiguous, 1)),
        "aten::to.dtype": ({4: None}, Template("{h[0]}({0}, {h[1]}({1}), {2}, {3})", converters)),
        "aten::to.device": ({5: None}, to_device),
        "aten::to.prim_Device": ({}, to_device),
        "aten::tensor.float": ({3: False}, call_of(_tensor_maker("float"), 3)),
        "aten::tensor.int": ({3: False}, call_of(_tensor_maker("int"), 3)),
    }


def _index(dispatch: Function, tensor: Any, indices: list[Any]) -> Any:
    # A subscript takes an index without dimensions for a number, and then gives a view.
    if not indices or not all(index is not None and index.ndim for index in indices):
        return dispatch(tensor, indices)
    return tensor[tuple(indices)]


def _number_reader(wanted: type) -> Function:
    torch = require_torch()
    item, operator = torch._C.TensorBase.item, getattr(torch.ops.aten, wanted.__name__.title())

    def read(tensor: Any) -> Any:
        number = item(tensor)
        return wanted(number) if type(number) in (wanted, int) else operator.Tensor(tensor)

    return read


def _tensor_maker(overload: str) -> Function:
    torch = require_torch()
    largest = {DType.float32.code: _LARGEST_SINGLE, DType.int64.code: 2**62 * (overload == "int")}

    def make(number: float, code: int | None, device: Device | None) -> Any:
        is_exact = code is not None and abs(number) < largest.get(code, 0)
        function = torch.scalar_tensor if is_exact else getattr(torch.ops.aten.tensor, overload)
        return function(number, dtype=torch_dtype(code), device=torch_device(device))

    return make
