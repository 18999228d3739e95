"""Which tensors of a checkpoint a cast to another float dtype may touch.

Quantized checkpoints keep scales, and even packed bits, in float tensors. A cast would round a
small scale to 0 and garble the bits. Only names and dtypes tell them from weights, so the rule
needs no data, and it holds for every reader and writer that casts.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ivalue.errors import UsageError, brief
from ivalue.types.dtypes import DType

CAST_TARGETS = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")

# The last part of a name that only quantization uses: in compressed-tensors, fp8, GPTQ, AWQ, HQQ,
# ModelOpt and bitsandbytes.
_QUANTIZATION_NAME = re.compile(
    r"(weight|input|output|act|activation|[qkv]|kv)_(global_)?scales?(_\d)?|scale_(weight|input)"
    r"|(\w*_)?(scale_inv|absmax\d*|amax|quant_map|qmap\d*|zero_point)"
    r"|qweight|qzeros|w_q|weight_packed|scb",
    re.IGNORECASE,
)
# Ordinary layers have such names too (`logit_scale`), so these count only beside quantized codes.
_SCALE_NAME = re.compile(r"scale|(^|_)(zeros?|biases|offsets?)$", re.IGNORECASE)
_PACKED_WEIGHT = re.compile(r"(.+)\.(?:absmax|quant_map|quant_state(?:\.\w+)?)")
_WIDE_FLOATS = frozenset({DType.float16, DType.bfloat16, DType.float32, DType.float64})
_NEVER_CODES = _WIDE_FLOATS | {DType.bool, DType.int64, DType.complex64, DType.complex128}


def cast_target(dtype: object) -> DType:
    """Return the dtype that a user asks to cast to: a name, or a dtype of ours, NumPy or torch."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in CAST_TARGETS:
        raise UsageError(f"dtype must be one of {', '.join(CAST_TARGETS)}, got {brief(dtype)}")
    return DType[name]


def kept_from_cast(dtypes: Mapping[str, DType]) -> set[str]:
    """Return the float tensors that belong to a quantization, and so must keep their dtype.

    `dtypes` has every tensor of the checkpoint under its dotted name. Any other tensor whose
    dtype has the category "float" may be cast, unless it is tied to one of these.
    """
    kept: set[str] = set()
    quantized_modules: set[str] = set()
    for name, dtype in dtypes.items():
        is_named = _QUANTIZATION_NAME.fullmatch(name.rpartition(".")[2])
        if is_named or dtype is DType.float8_e8m0fnu:
            kept.add(name)
        if is_named or dtype not in _NEVER_CODES:
            quantized_modules.update(_parents(name))
    if not quantized_modules:
        return kept
    for name in dtypes:
        parent, _, last = name.rpartition(".")
        if parent in quantized_modules and _SCALE_NAME.search(last):
            kept.add(name)
    scaled_modules = {name.rpartition(".")[0] for name in kept}
    for name, dtype in dtypes.items():
        if packed := _PACKED_WEIGHT.fullmatch(name):
            kept.add(packed[1])
        # With a scale, 8-bit floats are codes. With none they are the weights themselves.
        if dtype.itemsize == 1 and not scaled_modules.isdisjoint([name, *_parents(name)]):
            kept.add(name)
    return {name for name in kept if name in dtypes and dtypes[name].category == "float"}


def _parents(name: str) -> Iterator[str]:
    """Yield the module of a tensor and the one around that, which may hold the scales."""
    for _ in range(2):
        name = name.rpartition(".")[0]
        yield name
