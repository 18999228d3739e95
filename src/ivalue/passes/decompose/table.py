"""The core operators, and the tables that rules register in.

A rule takes every argument of its overload by position, as a handle. One registered for an operator
serves all its overloads on tensors that have none of their own, and "name." only the unnamed one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from ivalue.operators.build_lock import import_package
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.schemas import Schema
from ivalue.types.symbols import qualified

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)


CORE = frozenset(
    qualified(
        """to.dtype scalar_tensor full arange.start_step rand randn clone
        size.int Int.Tensor Float.Tensor Bool.Tensor _assert_scalar
        neg abs sign floor ceil round reciprocal sqrt exp log sin cos tan asin acos atan
        sinh cosh tanh asinh acosh atanh erf sigmoid relu isnan isinf
        logical_not logical_and logical_or logical_xor
        bitwise_not bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor
        bitwise_left_shift.Tensor bitwise_right_shift.Tensor
        add.Tensor sub.Tensor mul.Tensor div.Tensor div.Tensor_mode remainder.Tensor fmod.Tensor
        pow.Tensor_Tensor maximum minimum eq.Tensor lt.Tensor le.Tensor where.self
        reshape unsqueeze squeeze.dims permute expand slice.Tensor select.int cat flip
        constant_pad_nd view_as_real view_as_complex
        index_select gather index.Tensor index_put scatter.src scatter_reduce.two nonzero
        sum.dim_IntList amax amin prod.dim_int argmax argmin cumsum sort.stable topk matmul"""
    )
)
"""What decomposing leaves of operators on tensors, each in its normal form.

Operands have one dtype, numbers among them are tensors without dimensions, and `alpha` is 1.
Dimensions are constants that count from the front. Logical operators take bools, and bitwise ones
and `div.Tensor_mode` integers. `matmul` takes matrices. Indices are int64: `index` has one after
some Nones, or several at the front, as `index_put` has. Pads are not negative.
"""

NORMAL_FORMS: dict[str, Rule] = {}
DECOMPOSITIONS: dict[str, Rule] = {}


def registering(table: dict[str, Rule]) -> Callable[[str], Callable[[R], R]]:
    def for_names(names: str) -> Callable[[R], R]:
        def register(rule: R) -> R:
            for name in qualified(names):
                assert name not in table, name
                table[name] = rule
            return rule

        return register

    return for_names


normal_form = registering(NORMAL_FORMS)
"""For a rule that brings its arguments into one form and `emit`s the operator. It always runs."""
decomposition = registering(DECOMPOSITIONS)
"""For a rule that computes an operator from others. It runs unless the operator is kept."""


@cache
def load_rules() -> None:
    import_package("ivalue.passes.decompose.rules")


def find_rule(table: dict[str, Rule], schema: Schema) -> Rule | None:
    """Return the rule of an overload."""
    if schema.is_mutable or is_builtin(schema.full_name):
        return None
    own = schema.full_name + "." * (schema.full_name == schema.name)
    return table.get(own) or table.get(schema.name)
