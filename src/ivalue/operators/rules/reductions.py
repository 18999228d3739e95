"""Reductions, norms, scans, sorting and counting."""

from __future__ import annotations

from collections.abc import Sequence

from ivalue.operators.dims import reduced_axes, wrap_dim
from ivalue.operators.rules.call import Call, Shape
from ivalue.operators.rules.pointwise import broadcast_all, promote_all
from ivalue.operators.rules.table import (
    BOOL,
    INT64,
    ShapeRule,
    accumulating,
    asked_or,
    broadcast_shapes,
    floating,
    given,
    no_dimensions,
    promoted,
    real,
    replaced,
    rule,
    same_dtype,
    same_shape,
    several,
    shape_of,
    shared_dtype,
    tensor,
    typed,
    with_indices,
)
from ivalue.types.dtypes import DType
from ivalue.types.model import TensorType
from ivalue.types.sizes import Size, UndecidedError, maximum, unknown


def without(shape: Shape, dims: int | Sequence[int] | None, keeps: bool = False) -> Shape:
    """Return what is left of `shape` after a reduction. None and [] mean all dimensions."""
    axes = reduced_axes([dims] if isinstance(dims, int) else dims, len(shape))
    return [1 if at in axes else size for at, size in enumerate(shape) if keeps or at not in axes]


def reduced(shape: ShapeRule) -> ShapeRule:
    def result(call: Call) -> Shape:
        dims, keeps = call.get("dim"), call.get("keepdim", False)
        return without(shape(call), dims, keeps) if keeps or dims is not None else ()

    return result


_REDUCED = reduced(same_shape)
_REAL = real(same_dtype)


def _tested(call: Call) -> Shape:
    return call.shape if call.get("dim") == [] else _REDUCED(call)


def _truth(call: Call) -> DType:
    """Only uint8 keeps its dtype."""
    return DType.uint8 if call.dtype is DType.uint8 else DType.bool


def _summed_to(call: Call) -> DType:
    """It returns its argument where there is nothing to sum."""
    if (summed := accumulating(same_dtype)(call)) is not call.dtype:
        raise UndecidedError("whether anything is summed")
    return summed


def _quantiles(call: Call) -> Shape:
    return [*call.tensor("q").shape, *_REDUCED(call)]


def _top(call: Call) -> Shape:
    return replaced(call.shape, call.dim(), call.size("k")) if call.rank else ()


def _distances(call: Call) -> Shape:
    first, second = call.shape, call.tensor(1).shape
    return [*broadcast_shapes(first[:-2], second[:-2]), first[-2], second[-2]]


def _differences(call: Call) -> Shape:
    dim, ends = call.dim(), [key for key in (0, "prepend", "append") if call.has(key)]
    if not call["n"]:
        return call.shape
    total = sum(call.tensor(key).shape[dim] for key in ends)
    return replaced(call.shape, dim, maximum(total - call["n"], 0))


def _norm_except(call: Call) -> Shape:
    if call["dim"] == -1:
        return ()
    return [size if at == call.dim() else 1 for at, size in enumerate(call.shape)]


def _index_dtype(call: Call) -> DType:
    return DType.int32 if call["out_int32"] else DType.int64


def _unique(call: Call) -> tuple[TensorType, ...]:
    """What was not asked for is left open, since its shape varies with the way that is taken."""
    count, dim, first = unknown(), call.get("dim"), call.tensor(0)
    shape: list[Size] = [count]
    places = first.known_shape
    if dim is not None:
        dim = wrap_dim(dim, call.rank)
        shape, places = replaced(call.shape, dim, count), [call.shape[dim]]
    inverse = typed(DType.int64, places if call["return_inverse"] else None)
    counts = typed(DType.int64, [count if call.get("return_counts") else None])
    return (typed(first.known_dtype, shape), inverse, counts)[: len(call.schema.returns)]


def _bin_dtype(call: Call) -> DType:
    if not call.has("weights"):
        return DType.int64
    return DType.float32 if call.tensor("weights").dtype is DType.float32 else DType.float64


rule("sum prod nansum", tensor(_REDUCED, asked_or(accumulating(same_dtype))))
rule("mean nanmean", tensor(_REDUCED, asked_or(same_dtype)))
rule("amax amin max min median nanmedian", tensor(_REDUCED))
rule("max.dim min.dim median.dim nanmedian.dim mode kthvalue", with_indices(_REDUCED))
rule("aminmax _aminmax", several(tensor(_REDUCED), tensor(_REDUCED)))
rule("argmax argmin count_nonzero", tensor(_REDUCED, INT64))
rule("all any", tensor(_tested, _truth))
rule("_is_all_true _is_any_true", tensor(no_dimensions, BOOL))
rule("trace", tensor(no_dimensions, accumulating(same_dtype)))
rule("logsumexp special_logsumexp", tensor(_REDUCED, floating(same_dtype)))
rule("std var frobenius_norm nuclear_norm", tensor(_REDUCED, _REAL))
rule("std_mean var_mean", several(tensor(_REDUCED, _REAL), tensor(_REDUCED)))
rule("quantile nanquantile", tensor(_quantiles))
rule("sum_to_size", tensor(given("size"), _summed_to))
rule(
    "norm linalg_norm linalg_vector_norm linalg_matrix_norm",
    tensor(_REDUCED, real(asked_or(same_dtype))),
)
rule("norm_except_dim", tensor(_norm_except, _REAL))
rule("dist", tensor(no_dimensions, real(promote_all)))
rule("cosine_similarity", tensor(reduced(broadcast_all), promote_all))
rule("linalg_vecdot", tensor(reduced(broadcast_all), shared_dtype))
rule(
    "pairwise_distance",
    tensor(
        lambda call: without(broadcast_all(call), -1, call["keepdim"]), real(floating(promote_all))
    ),
)
rule("cdist _cdist_forward", tensor(_distances))
rule("pdist _pdist_forward", tensor(lambda call: [call.shape[0] * (call.shape[0] - 1) // 2]))

rule("cumsum cumprod", tensor(dtype=asked_or(accumulating(same_dtype))))
rule("logcumsumexp _logcumsumexp msort renorm", tensor())
rule("cummax cummin sort", with_indices(same_shape))
rule("argsort", tensor(dtype=INT64))
rule("topk", with_indices(_top))
rule("diff", tensor(_differences, promoted(0, "prepend", "append")))
rule("bucketize searchsorted", tensor(shape_of("self"), _index_dtype))
rule("isin", tensor(dtype=BOOL))
rule("_unique _unique2 unique_consecutive unique_dim unique_dim_consecutive", _unique)
rule("bincount", tensor(lambda call: [unknown()], _bin_dtype))
rule("histc", tensor(lambda call: [call.size("bins")]))
