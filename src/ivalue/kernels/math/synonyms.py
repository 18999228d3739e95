"""Operators that scripted library code and torch's optimisers emit in place of public ones."""

from __future__ import annotations

from typing import Any

from ivalue.kernels.math.arithmetic import add
from ivalue.kernels.math.comparisons import clamp
from ivalue.operators.kernel_table import find_kernel, kernel
from ivalue.tensors.bridge import Array


def _alias(name: str, public: str) -> None:
    def run(*arguments: Any) -> Any:
        found = find_kernel(public)
        assert found is not None
        return found.run(*arguments)

    kernel(name)(run)


_alias("aten::_no_grad_fill_", "aten::fill_.Scalar")
for _name in ("zero_", "normal_", "uniform_", "embedding_renorm_"):
    _alias(f"aten::_no_grad_{_name}", f"aten::{_name}")


@kernel("aten::_add_relu.Tensor", "aten::_add_relu.Scalar")
def add_relu(x: Array, other: Any, alpha: Any) -> Any:
    return clamp(add(x, other, alpha), 0, None)
