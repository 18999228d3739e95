"""Factories, random numbers, copies and casts."""

from __future__ import annotations

import math
from typing import Any

from ivalue.operators.rules.call import Call, Shape, Tensor, number_class
from ivalue.operators.rules.numbers import keeping_number, range_length
from ivalue.operators.rules.pointwise import broadcast_all, promote_all
from ivalue.operators.rules.table import (
    FLOAT32,
    INT64,
    always,
    asked_or,
    common_dtype,
    dtype_of,
    given,
    no_dimensions,
    promoted,
    rule,
    same_dtype,
    tensor,
)
from ivalue.types.dtypes import BY_SCALAR_NAME, DType, dtype_from_code
from ivalue.types.model import ListType
from ivalue.types.sizes import Size, UndecidedError, unknown

_LIKE, _FLOATS, _INTEGERS = asked_or(same_dtype), asked_or(FLOAT32), asked_or(INT64)
_ENDS = ("start", "end", "step")


def _range_dtype(call: Call) -> DType:
    classes = {number_class(call.raw(key)) for key in _ENDS if key in call}
    return DType.float32 if float in classes else DType.int64


def _range(call: Call) -> Shape:
    ends = [call.raw(key) if key in call else int(key == "step") for key in _ENDS]
    start, end, step = ends
    if all(type(it) in (int, float) for it in ends) and any(type(it) is float for it in ends):
        if asked_or(_range_dtype)(call).category == "float":  # else the ends are rounded first
            return [math.ceil((end - start) / step)]
    elif isinstance(step, int) and all(isinstance(it, Size) for it in ends):
        return [range_length(start, end, step)]
    return [unknown()]


def _spaced_dtype(call: Call) -> DType:
    ends = [call.raw(0), call.raw(1)]
    if any(isinstance(it, Tensor) and it.dtype.category == "complex" for it in ends):
        return DType.complex64
    return common_dtype([0.0, *(it for it in ends if not isinstance(it, Tensor))])


def _nesting(data: Any) -> tuple[list[Size], Any]:
    """Return the shape of nested lists, and their first number."""
    shape: list[Size] = []
    while isinstance(data, list | ListType):
        shape.append(len(data) if isinstance(data, list) else unknown())
        if data == []:
            raise UndecidedError("the items of an empty list")
        data = data[0] if isinstance(data, list) else data.item
    number_class(data)
    return shape, data


def _autocast(call: Call) -> DType:
    """Arrays are on the CPU, but torch's tensors may be anywhere."""
    is_reduced = "cpu_dtype" in call
    if call.dtype not in ([DType.float32] if is_reduced else [DType.float16, DType.bfloat16]):
        return call.dtype
    if not call["cpu_enabled"]:
        if call["cuda_enabled"]:
            raise UndecidedError("a device")
        return call.dtype
    return dtype_from_code(call["cpu_dtype"]) if is_reduced else DType.float32


def _eye(call: Call) -> Shape:
    return [call.size("n"), call.size("m" if "m" in call else "n")]


def _length(call: Call) -> Shape:
    return [call.size(0)]


rule("zeros ones empty empty_permuted empty_strided rand randn", tensor(given("size"), _FLOATS))
rule("normal.float_float", tensor(given("size"), _FLOATS))
rule("full", tensor(given("size"), asked_or(promoted("fill_value"))))
rule("randint", tensor(given("size"), _INTEGERS))
rule("new_empty new_empty_strided new_zeros new_ones new_full", tensor(given("size"), _LIKE))
rule(
    "empty_like zeros_like ones_like full_like rand_like randn_like randint_like",
    tensor(dtype=_LIKE),
)
rule("scalar_tensor", tensor(no_dimensions, _FLOATS))
rule("arange", tensor(_range, asked_or(_range_dtype)))
rule("range", tensor(lambda call: [unknown()], _FLOATS))
rule("_dim_arange", tensor(lambda call: [call.shape[call["dim"]]], INT64))
rule("linspace logspace", tensor(lambda call: [call.size("steps")], asked_or(_spaced_dtype)))
rule("eye", tensor(_eye, _FLOATS))
rule("randperm", tensor(_length, _INTEGERS))
rule("tril_indices triu_indices", tensor(lambda call: [2, unknown()], _INTEGERS))
rule(
    "bartlett_window blackman_window hamming_window hann_window kaiser_window fft_fftfreq",
    tensor(_length, _FLOATS),
)
rule("fft_rfftfreq", tensor(lambda call: [call.size(0) // 2 + 1], _FLOATS))
rule(
    "tensor as_tensor.bool as_tensor.int as_tensor.float as_tensor.complex as_tensor.list",
    tensor(
        lambda call: _nesting(call.raw(0))[0],
        asked_or(lambda call: common_dtype([_nesting(call.raw(0))[1]])),
    ),
)

rule("clone contiguous cpu cuda lift_fresh_copy", keeping_number(tensor()))
rule("to _to_copy as_tensor to_dense", keeping_number(tensor(dtype=_LIKE)))
rule("to.other type_as", tensor(dtype=dtype_of("other")))
rule("copy fill zero", tensor())
rule("chalf", tensor(dtype=always(DType.complex32)))
for _name in "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short":
    rule(f"_cast_{_name}", tensor(dtype=always(BY_SCALAR_NAME[_name])))
rule("_autocast_to_reduced_precision _autocast_to_full_precision", tensor(dtype=_autocast))

rule(
    """bernoulli cauchy exponential geometric log_normal normal_functional poisson random uniform
    _sample_dirichlet _standard_gamma""",
    tensor(),
)
rule("binomial", tensor(broadcast_all))
rule("normal", tensor(broadcast_all, promote_all))
rule("multinomial", tensor(lambda call: [*call.shape[:-1], call.size("num_samples")], INT64))
