"""Operators that `torch.export` writes for what has a simpler name, and a few of its own."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from ivalue.passes.builder.handles import Shape, Tensor, call
from ivalue.passes.decompose.operands import cast, dtype_or, full, require_sizes
from ivalue.passes.decompose.table import decomposition
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, UndecidedError

_VIEWS = """alias detach diagonal expand permute select.int slice.Tensor split.Tensor
    split_with_sizes squeeze squeeze.dim squeeze.dims t transpose.int unbind.int unfold unsqueeze
    view view.dtype view_as_real view_as_complex"""

for _view in _VIEWS.split():
    _name, _, _overload = _view.partition(".")
    decomposition(f"{_name}_copy.{_overload}".removesuffix("."))(
        lambda x, *rest, view=f"{_name}.{_overload}": call(
            view, x, *rest[: 1 if view == "expand." else None]
        )
    )


@decomposition("empty_strided empty_permuted")
def empty(shape: Shape, _: object, code: int | None, *options: object) -> Tensor:
    return full(shape, 0, dtype_or(code, DType.float32))


decomposition("new_empty_strided")(lambda x, shape, _, code, *rest: x.new_zeros(shape, dtype=code))
decomposition("randint_like")(lambda x, high, code, *_: _random_ints(x, 0, high, code))
decomposition("randint_like.low_dtype")(lambda x, *it: _random_ints(x, *it[:3]))


def _random_ints(x: Tensor, low: Size, high: Size, code: int | None) -> Any:
    return call("randint.low", low, high, x.shape, dtype=dtype_or(code, x.dtype))


@decomposition("sym_constrain_range")
def require_range(number: Size, least: int | None, most: int | None) -> None:
    if least is not None:
        require_sizes("ge", number, least, f"expected at least {least}")
    if most is not None:
        require_sizes("le", number, most, f"expected at most {most}")


decomposition("sym_constrain_range_for_size")(
    lambda number, least, most: require_range(number, least or 0, most)
)


@decomposition("_nested_tensor_from_mask_left_aligned")
def has_no_gaps(_: Tensor, mask: Tensor) -> Any:
    return call("Bool.Tensor", ~(mask[:, 1:] & ~mask[:, :-1]).any())


@decomposition("_grouped_mm transformers::grouped_mm_fallback")
def grouped_product(
    x: Tensor, weights: Tensor, ends: Tensor | None, bias: Any = None, *_: Any
) -> Any:
    """Each run of rows goes through its own matrix, as in a mixture of experts."""
    if ends is None or bias is not None or (x.rank, weights.rank) != (2, 3):
        raise UndecidedError("how to group anything but the rows of a matrix")
    edges = [0, *(call("Int.Tensor", it) for it in call("unbind.int", ends))]
    parts = [x[start:end] @ weights[at] for at, (start, end) in enumerate(pairwise(edges))]
    shape = [x.shape[0], weights.shape[2]]
    return call("cat.", [*parts, full(shape, 0, x.dtype)[edges[-1] :]], 0).reshape(shape)


@decomposition("nonzero_static")
def nonzero_static(x: Tensor, size: Size, filler: int) -> Tensor:
    padding = full([size, x.rank], cast(filler, DType.int64), DType.int64)
    found: Tensor = call("cat.", [x.nonzero(), padding], 0)
    return found[:size].reshape([size, x.rank])
