"""Sparse and nested tensors, and segments. Types do not tell layouts, so ranks may be open."""

from __future__ import annotations

from ivalue.operators.rules.call import Call, Shape
from ivalue.operators.rules.table import (
    INT64,
    replaced,
    rule,
    tensor,
    typed,
)
from ivalue.types.sizes import unknown


def _segments(call: Call) -> Shape:
    is_by_offsets = call.has("offsets")
    count = call.tensor("offsets" if is_by_offsets else "lengths").shape[-1] - is_by_offsets
    return replaced(call.shape, call.dim("axis"), count)


rule("segment_reduce", tensor(_segments))
rule("to_sparse to_sparse_csr to_sparse_csc coalesce", tensor())
rule("_sparse_mm", tensor(lambda call: [call.shape[0], call.tensor(1).shape[1]]))
rule("indices _indices", tensor(lambda call: [unknown(), unknown()], INT64))
rule(
    "values _values _nested_tensor_from_mask to_padded_tensor",
    lambda call: typed(call.dtype, None),
)
