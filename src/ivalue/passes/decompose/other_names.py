"""Operators that `torch.export` writes for what has a simpler name, and its checks of ranges."""

from __future__ import annotations

from typing import Any

from ivalue.passes.builder.handles import Shape, Tensor, call
from ivalue.passes.decompose.operands import cast, dtype_or, full, require_sizes
from ivalue.passes.decompose.table import decomposition
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size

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


@decomposition("nonzero_static")
def nonzero_static(x: Tensor, size: Size, filler: int) -> Tensor:
    padding = full([size, x.rank], cast(filler, DType.int64), DType.int64)
    found: Tensor = call("cat.", [x.nonzero(), padding], 0)
    return found[:size].reshape([size, x.rank])
