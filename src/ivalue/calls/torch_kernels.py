"""Torch's eager kernels, behind the calling convention of ours.

An overload runs through the Python binding that torch generated from its schema, such as
`torch.add`, which costs about half of what `torch.ops` does. One that has no such binding, or
whose binding turns the arguments down, runs through the dispatcher as `torch.ops` would run it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ivalue.calls.generated import FunctionBuilder
from ivalue.calls.torch_objects import holds_packed, to_torch_objects
from ivalue.errors import OperatorError
from ivalue.operators.kernel_table import Function
from ivalue.operators.schema_table import binding_owner, table_schemas
from ivalue.operators.schemas import Schema, parse_schema
from ivalue.tensors.bridge import as_constant, loaded_torch, require_torch, to_torch_constant
from ivalue.tensors.devices import Device, Stream
from ivalue.tensors.tensor_record import UNDEFINED
from ivalue.types import model
from ivalue.types.dtypes import Layout, MemoryFormat, dtype_from_code
from ivalue.types.model import ListType, Type
from ivalue.types.schema import Argument, without_optional
from ivalue.values.leaves import is_device

_TENSOR_LIST = ListType(model.TENSOR)
_PLAIN_RESULTS = (
    model.TENSOR,
    _TENSOR_LIST,
    model.INT,
    model.SYM_INT,
    model.SYM_BOOL,
    model.FLOAT,
    model.BOOL,
)
_CONSTANT_RESULTS = (
    model.DEVICE,
    model.SCALAR_TYPE,
    model.LAYOUT,
    model.MEMORY_FORMAT,
    model.QSCHEME,
)
_BUILT_IN = ("aten::", "prim::", "quantized::")
# The dispatcher cannot convert the `t[]` or the `...` that these take.
_THROUGH_PYTHON: dict[str, Callable[[Any], Function]] = {
    "aten::tensor": lambda torch: torch.tensor,
    "aten::as_tensor.list": lambda torch: torch.as_tensor,
    "aten::einsum.sublist": lambda torch: torch.einsum,
    "prim::VarConcat": lambda torch: lambda *values: torch.cat(values[:-1], values[-1]),
    "prim::VarStack": lambda torch: lambda *values: torch.stack(values[:-1], values[-1]),
}


def registered_schemas(name: str) -> list[Schema]:
    """Return the overloads that torch has of `name` just now; none unless torch is imported."""
    torch = loaded_torch()
    if torch is None or not all(map(str.isidentifier, name.partition("::")[::2])):
        return []
    return [parse_schema(str(found)) for found in torch._C._jit_get_schemas_for_operator(name)]


def torch_kernel(schema: Schema) -> Function | None:
    """Return a function that runs an overload in torch, or None if torch does not have it."""
    operation = require_torch()._C._get_operation_overload(schema.name, schema.overload_name)
    if operation is None:
        return None
    if schema.full_name in _THROUGH_PYTHON:
        return _adapt(schema, _THROUGH_PYTHON[schema.full_name](require_torch()), None)
    is_in_table = schema in table_schemas(schema.name)
    # The interpreter's operators with `...` trust a count that they pop off its stack.
    if is_in_table and (schema.is_vararg or schema.is_varret):
        return None
    if is_in_table and (boxed := _boxed_call_on_packed(schema)) is not None:
        return _adapt(schema, boxed, None)
    if is_in_table and schema.name.startswith(_BUILT_IN):
        return _adapt(schema, operation[0], python_binding(schema))
    return _adapt(schema, _looked_up_on_use(schema), None)


def _boxed_call_on_packed(schema: Schema) -> Function | None:
    """The usual way asks packed weights for `__torch_function__`, which is slow to fail."""
    native = require_torch()._C
    takes_packed = any(holds_packed(argument.type) for argument in schema.arguments)
    if not takes_packed or not native._dispatch_has_kernel(schema.full_name):
        return None
    handle = native._dispatch_find_schema_or_throw(schema.name, schema.overload_name)
    return partial(native._dispatch_call_boxed, handle)


def _looked_up_on_use(schema: Schema) -> Function:
    """A library may withdraw its operators, and a handle kept past that would dangle."""
    namespace, _, name = schema.name.partition("::")
    operators = getattr(require_torch().ops, namespace)
    overload_name = schema.overload_name or "default"
    last_seen = None

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        nonlocal last_seen
        overload = getattr(getattr(operators, name), overload_name)
        if overload is not last_seen:
            if parse_schema(str(overload._schema)) != schema:
                raise OperatorError(f"expected {schema} in torch, got {overload._schema}")
            last_seen = overload
        return overload._op(*args, **kwargs)

    return dispatch


def python_binding(schema: Schema) -> Function | None:
    """Return the function or method that torch generated from an overload, if it acts the same."""
    owner = getattr(require_torch()._C, binding_owner(schema.full_name), None)
    # A binding reads dtype=None as its default, where the dispatcher reads it as float32.
    has_own_dtype = any(
        argument.name == "dtype" and argument.default is not None for argument in schema.arguments
    )
    if has_own_dtype or any(
        result.declared_type not in _PLAIN_RESULTS for result in schema.returns
    ):
        return None
    binding: Function | None = getattr(owner, schema.name.partition("::")[2], None)
    return binding if owner is not None else None


@cache
def torch_dtype(code: int | None) -> Any:
    """Return torch's dtype for the number that operators pass. None stays None."""
    return None if code is None else to_torch_constant(dtype_from_code(code))


def torch_device(device: Any) -> Any:
    """Return torch's device for ours. None stays None."""
    return device and _device_of(device.type, device.index)  # a Device is slow to hash


@cache
def _device_of(type: str, index: int | None) -> Any:
    return require_torch().device(type, index)


def _torch_stream(stream: Any) -> Any:
    if not isinstance(stream, Stream):
        return stream
    torch = require_torch()
    default = torch.Stream(torch_device(stream.device))
    return torch.Stream(stream.stream_id, default.device_index, default.device_type)


TO_TORCH: dict[Type, Callable[[Any], Any]] = {
    model.SCALAR_TYPE: torch_dtype,
    model.LAYOUT: cache(lambda code: to_torch_constant(Layout(code))),
    model.MEMORY_FORMAT: cache(lambda code: to_torch_constant(MemoryFormat(code))),
    model.DEVICE: torch_device,
    model.STREAM: _torch_stream,
}


def _gives_constants(schema: Schema) -> bool:
    """Whether a result is, or holds, a device, a dtype or one of their kin."""
    return any(_holds_constant(result.declared_type) for result in schema.returns)


def _holds_constant(declared: Type) -> bool:
    return declared in _CONSTANT_RESULTS or any(map(_holds_constant, declared.parts))


def _constants_from_torch(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_constants_from_torch, value))
    if (constant := as_constant(value)) is not None:
        return constant.code
    return Device(value) if is_device(value) else value


def _converter_to_torch(declared: Type) -> Callable[[Any], Any] | None:
    """Return what makes torch's value of ours, or None where the two are the same."""
    if holds_packed(declared):
        return to_torch_objects
    if not isinstance(declared, ListType):
        return TO_TORCH.get(declared)
    convert = _converter_to_torch(without_optional(declared.item))
    if convert is None:
        return None
    return lambda items: [None if item is None else convert(item) for item in items]


def _adapt(schema: Schema, dispatch: Function, binding: Function | None) -> Function:
    arguments = schema.arguments
    names = [f"a{at}" for at in range(len(arguments))]
    rest = ["*rest"] * schema.is_vararg
    code = FunctionBuilder(dispatch=dispatch, binding=binding)
    for name, argument in zip(names, arguments, strict=True):
        declared = without_optional(argument.declared_type)
        convert = _converter_to_torch(declared)
        if convert is not None:
            code.add(f"if {name} is not None: {name} = {code.constant(convert, 'convert')}({name})")
    if binding is not None:
        code.add("try:", *(f"    {line}" for line in _binding_calls(code, schema, names)))
        code.add("except TypeError:", "    pass")
    undefined = code.constant(UNDEFINED, "undefined")
    values = [
        f"None if {name} is {undefined} else {name}"
        if without_optional(argument.type) is model.TENSOR
        else name
        for name, argument in zip(names, arguments, strict=True)
    ]
    call = f"dispatch({', '.join(filter(None, [code.passing(arguments, values), *rest]))})"
    if _gives_constants(schema):
        call = f"{code.constant(_constants_from_torch, 'convert')}({call})"
    code.add(f"return {call}")
    return code.build("run_in_torch", names + rest)


def _binding_calls(code: FunctionBuilder, schema: Schema, names: list[str]) -> list[str]:
    """Emit the call of a binding, leaving out the keywords where all are at their defaults."""

    def call(arguments: tuple[Argument, ...]) -> str:
        text = f"binding({code.passing(arguments, names)})"
        if len(schema.returns) > 1:
            return f"return tuple({text})"
        if not schema.returns:
            return f"{text}; return None"
        return (
            f"return list({text})" if schema.returns[0].type is _TENSOR_LIST else f"return {text}"
        )

    pairs = zip(names, schema.arguments, strict=True)
    keywords = [(name, argument) for name, argument in pairs if argument.is_keyword_only]
    if not keywords or not all(argument.has_default for _, argument in keywords):
        return [call(schema.arguments)]
    at_defaults = " and ".join(
        f"{name} is {code.constant(argument.default, 'default')}" for name, argument in keywords
    )
    short = call(schema.arguments[: -len(keywords)])
    return [f"if {at_defaults}: {short}", call(schema.arguments)]
