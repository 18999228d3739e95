"""Operators on sizes while torch traces a module, when a size may be a symbol.

The usual kernels would turn a symbol into the number that it happens to have. A traced model also
computes its sizes in tensors without dimensions, so the value of each is kept beside it.
"""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ivalue.calls.torch_kernels import torch_device, torch_dtype
from ivalue.ir.operations import Operation
from ivalue.operators.kernel_table import Function
from ivalue.runtime.trace_refusal import outside_of_tracing

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ON_SYMBOLS: dict[str, Function] = {
    "prim::min": torch.sym_min,
    "prim::max": torch.sym_max,
    "aten::Int": lambda it: torch.sym_ite(it, 1, 0) if _is_bool(it) else torch.sym_int(it),
    "aten::Float": torch.sym_float,
    "aten::Bool": lambda number: number != 0,
    "aten::__not__": torch.sym_not,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::sqrt": lambda number: torch.sym_float(number) ** 0.5,
}
_ON_SIZES: dict[str, Function] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
    "div": lambda a, b, mode: a // b if mode == "floor" or a * b >= 0 else -(-a // b),
    **dict.fromkeys(("detach", "clone", "to"), lambda a, *_options: a),
}
_READERS: dict[str, Function] = {
    **dict.fromkeys(("aten::Int.Tensor", "aten::IntImplicit"), _ON_SYMBOLS["aten::Int"]),
    **dict.fromkeys(("aten::Float.Tensor", "aten::FloatImplicit"), torch.sym_float),
    **dict.fromkeys(("aten::item", "aten::ScalarImplicit"), lambda number: number),
}
_numbers: Any = WeakTensorKeyDictionary()


def _is_bool(number: Any) -> bool:
    return isinstance(number, bool | torch.SymBool)


def remember_number(tensor: Any, number: Any) -> Any:
    """Remember the number in a tensor, if it has no dimensions, until the tensor is written."""
    if not tensor.ndim and not tensor.is_inference():
        _numbers[tensor] = number, tensor._version
    return tensor


def _known(value: Any) -> Any:
    """Return the number in a tensor if it is known, and anything else as it is."""
    found = _numbers.get(value) if isinstance(value, torch.Tensor) else None
    return found[0] if found and found[1] == value._version else value


def _on_numbers(on_symbols: Function | None, run: Function, *values: Any) -> Any:
    if on_symbols is not None and any(isinstance(it, _SYMBOLS) for it in values):
        is_pair = len(values) > 1 or on_symbols not in (torch.sym_min, torch.sym_max)
        return on_symbols(*values) if is_pair else run(*values)
    return run(*values)


def _on_sizes(compute: Function | None, run: Function, *values: Any) -> Any:
    known, result = list(map(_known, values)), run(*values)
    if not isinstance(result, torch.Tensor) or any(isinstance(it, torch.Tensor) for it in known):
        return result
    if not any(isinstance(it, _SYMBOLS) for it in known):
        pairs = zip(values, known, strict=True)
        with outside_of_tracing():  # torch itself says how it rounds
            real = [it if it is n else torch.tensor(n, dtype=it.dtype) for it, n in pairs]
            return (
                remember_number(result, run(*real).item())
                if result.is_cpu and not result.ndim
                else result
            )
    is_exact = not any(isinstance(it, float | torch.SymFloat) for it in known)
    is_size = is_exact and result.dtype is torch.int64
    return remember_number(result, compute(*known)) if compute and is_size else result


def _read(convert: Function, tensor: Any) -> Any:
    number = _known(tensor)
    return convert(tensor.item() if number is tensor else number)


def _tensor_of(number: Any, dtype: int | None = None, device: Any = None, *_options: Any) -> Any:
    made = torch.tensor(number, dtype=torch_dtype(dtype), device=torch_device(device))
    return remember_number(made, number) if made.dtype is torch.int64 else made


def _number_to_tensor(run: Function, number: Any) -> Any:
    if isinstance(number, torch.SymFloat):
        return torch.scalar_tensor(number, dtype=torch.float64)
    if isinstance(number, torch.SymInt):
        return remember_number(torch.scalar_tensor(number, dtype=torch.int64), number)
    return _tensor_of(number) if type(number) is int else run(number)


def symbolic_kernel(operation: Operation) -> Function:
    """Return what runs an operator without fixing the symbols that it is given."""
    schema, run = operation.schema, operation.kernel.run
    if operation.is_users:
        return run
    if schema.full_name in _READERS:
        return partial(_read, _READERS[schema.full_name])
    if schema.name == "aten::_nested_tensor_from_mask_left_aligned":
        return lambda *_: False  # an eager nn.TransformerEncoder also leaves its fast path here
    if schema.name == "prim::NumToTensor":
        return partial(_number_to_tensor, run)
    if schema.full_name == "aten::tensor.int":
        return _tensor_of
    if operation.kernel.is_builtin:  # inlined, it would compare each int with the bounds of int64
        return partial(_on_numbers, _ON_SYMBOLS.get(schema.name), run)
    compute = _ON_SIZES.get(schema.name.removeprefix("aten::").removesuffix("_"))
    is_pointwise = operation.info.is_pointwise and operation.info.is_pure
    if compute or is_pointwise:
        return partial(_on_sizes, compute, run)
    # The inline form for a number holds a real tensor, which would become a constant.
    return partial(run) if schema.overload_name == "Scalar" else run
