"""ONNX's element types, and those that each operator has a kernel for in ONNX Runtime on a CPU.

The table is fixed, so that a file does not depend on the runtime that is installed.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ivalue.backends.onnx.library import messages, schemas
from ivalue.backends.onnx.values import Unsupported
from ivalue.types.dtypes import DType

OLDEST_OPSET, NEWEST_OPSET = 20, 26
"""A file declares the oldest that has all its operators. Rules must hold in each."""

_NAMES = {
    **{it: it for it in ("bool", "int8", "int16", "int32", "int64", "float16", "bfloat16")},
    **{it: it for it in ("uint8", "uint16", "uint32", "uint64")},
    **{f"float8_{it}": f"float8{it}" for it in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    "float32": "float",
    "float64": "double",
}
_BY_TYPE = {f"tensor({theirs})": DType[ours] for ours, theirs in _NAMES.items()}

# The runtime itself computes float16 in float32 where it has no kernel.
_FLOAT = "float16 float32"
_KERNELS = {
    _FLOAT: """Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan Erf Elu Celu Selu Gelu HardSigmoid
        HardSwish LeakyRelu PRelu Softplus Softsign Mish ThresholdedRelu Conv ConvTranspose
        AveragePool GlobalAveragePool GlobalMaxPool LpPool MaxRoiPool Col2Im LRN Det Multinomial
        InstanceNormalization GroupNormalization RMSNormalization Attention RNN LSTM GRU""",
    f"{_FLOAT} float64": """BatchNormalization LayerNormalization LpNormalization Ceil Floor Round
        Cos Sin Exp Log Reciprocal Sqrt Sigmoid Tanh Softmax LogSoftmax Gemm GridSample RoiAlign
        DFT STFT IsInf IsNaN DepthToSpace SpaceToDepth DeformConv""",
    f"{_FLOAT} float64 int32": "Relu",
    f"{_FLOAT} float64 int32 int64": """Add Sub Mul Div Mod Pow Neg Abs Sign Max Min Less
        LessOrEqual Greater GreaterOrEqual MatMul Einsum CumSum TopK ArgMax ArgMin Range Trilu
        ReduceSum ReduceProd ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceLogSumExp""",
    f"{_FLOAT} float64 int32 int64 bool": "Equal SplitToSequence",
    f"{_FLOAT} float64 int32 int64 uint8": "Where",
    f"{_FLOAT} float64 int32 int64 uint8 int8": "Clip",
    f"{_FLOAT} float64 int32 int64 uint8 int8 bool": "Pad Tile Expand Size",
    f"{_FLOAT} float64 uint8 int8": "MaxPool",
    f"{_FLOAT} int32 uint8 int8": "Resize",
    "float32 float64 int64 int8": "Unique",
    "float32 int32 int64 uint8 bool": "NonZero",
}
_WITH_KERNELS = {
    kind: frozenset(DType[it] for it in dtypes.split())
    for dtypes, kinds in _KERNELS.items()
    for kind in kinds.split()
}


class Signature(NamedTuple):
    """The type parameter of each input and output. The last may repeat."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    choices: dict[str, frozenset[DType]]
    main: str
    """The parameter of the operands that it computes on."""


@cache
def needed_opset(kind: str) -> int:
    for opset in range(OLDEST_OPSET, NEWEST_OPSET):
        if schemas.has_schema(kind, opset) and not schemas.get_schema(kind, opset).deprecated:
            return opset
    return NEWEST_OPSET


@cache
def signature(kind: str) -> Signature:
    schema = schemas.get_schema(kind, needed_opset(kind))
    inputs, outputs = (
        tuple(it.type_str for it in side) for side in (schema.inputs, schema.outputs)
    )
    allowed = {it.type_param_str: it.allowed_type_strs for it in schema.type_constraints}
    choices = {
        name: frozenset(_BY_TYPE[it] for it in allowed.get(name, [name]) if it in _BY_TYPE)
        for name in (*inputs, *outputs)
    }
    main = "T" if "T" in inputs or not inputs else inputs[0]
    if kind in _WITH_KERNELS:
        choices[main] &= _WITH_KERNELS[kind]
    return Signature(inputs, outputs, choices, main)


def has_kernel(kind: str, dtype: DType) -> bool:
    found = signature(kind)
    return dtype in found.choices[found.main]


def computing_dtype(kind: str, dtype: DType) -> DType:
    """Return `dtype`, or else one that holds all its values and that the operator runs in."""
    wider = [DType.float32] if dtype.category == "float" and dtype.itemsize < 4 else []
    if dtype.category != "float":
        wider += [DType.uint8] * (dtype is DType.bool)
        wider += [it for it in (DType.int32, DType.int64) if it.itemsize > dtype.itemsize]
        wider += [it for it in (DType.float32, DType.float64) if it.itemsize > dtype.itemsize]
    for candidate in dtype, *wider:
        if has_kernel(kind, candidate):
            return candidate
    raise Unsupported(f"ONNX Runtime has no {kind} for {dtype.name}")


def dtype_name(element: int) -> str:
    """Return NumPy's name for an element type."""
    name = str(messages.TensorProto.DataType.Name(element)).lower()
    return next((ours for ours, theirs in _NAMES.items() if theirs == name), name)


def element_type(dtype: DType) -> int:
    if dtype.name not in _NAMES:
        raise Unsupported(f"ONNX has no tensors of {dtype.name}")
    return int(getattr(messages.TensorProto, _NAMES[dtype.name].upper()))
