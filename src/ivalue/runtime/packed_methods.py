"""The methods that archives call on torch's classes of packed weights."""

from __future__ import annotations

from operator import methodcaller
from typing import NamedTuple

from ivalue.operators.kernel_table import Function
from ivalue.types.model import (
    BOOL,
    CUSTOM_CLASSES,
    INT,
    TENSOR,
    ListType,
    OptionalType,
    TupleType,
    Type,
)

_BIAS = OptionalType(TENSOR)


class PackedMethod(NamedTuple):
    result: Type
    run: Function


def _own(name: str, result: Type) -> dict[str, PackedMethod]:
    return {name: PackedMethod(result, methodcaller(name))}


def _option(name: str, result: Type) -> PackedMethod:
    return PackedMethod(result, lambda packed: packed.options()._asdict()[name])


_LINEAR = _own("unpack", TupleType([TENSOR, _BIAS])) | _own("bias", _BIAS)
_CONVOLUTION = {
    **_LINEAR,
    **_own("weight", TENSOR),
    **{
        name: _option(name, ListType(INT))
        for name in ("stride", "padding", "dilation", "output_padding")
    },
    "groups": _option("groups", INT),
    "transpose": _option("transpose", BOOL),
}
_METHODS = {
    f"{CUSTOM_CLASSES}quantized.{layer}PackedParamsBase": methods
    for layer, methods in {
        "Linear": _LINEAR,
        "Conv2d": _CONVOLUTION,
        "Conv3d": _CONVOLUTION,
        "Embedding": _own("unpack", TENSOR),
    }.items()
}


def packed_method(class_name: str, name: str) -> PackedMethod | None:
    return _METHODS.get(class_name, {}).get(name)
