"""The interpreter's operators on any number or type of values, for calls outside a graph."""

from __future__ import annotations

from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np

from ivalue.kernels.builtins.numbers import builtin
from ivalue.kernels.builtins.strings import display_text
from ivalue.operators.kernel_table import find_kernel, kernel
from ivalue.operators.schema_table import table_schemas
from ivalue.operators.schemas import choose_overload
from ivalue.tensors.tensor_record import UNDEFINED

_LETTERS = dict(enumerate(ascii_uppercase + ascii_lowercase))


def _call(name: str, *arguments: Any) -> Any:
    """Run the default overload of an operator on arguments that no schema has checked yet."""
    default = [schema for schema in table_schemas(name) if not schema.overload_name]
    found = find_kernel(name)
    assert found is not None
    return found.run(*choose_overload(default, arguments, {})[1])


kernel("prim::VarConcat")(lambda *values: _call("aten::cat", values[:-1], values[-1]))
kernel("prim::VarStack")(lambda *values: _call("aten::stack", values[:-1], values[-1]))
builtin("prim::BroadcastSizes")(lambda *shapes: list(np.broadcast_shapes(*shapes)))


@kernel("aten::einsum.sublist")
def _einsum(*values: Any) -> Any:
    """Take each operand followed by its subscripts, and then perhaps those of the result."""
    equation = ",".join(map(_term, values[1::2]))
    if len(values) % 2:
        equation, values = f"{equation}->{_term(values[-1])}", values[:-1]
    return _call("aten::einsum", equation, values[::2])


def _term(subscripts: Sequence[int]) -> str:
    if not all(subscript in _LETTERS for subscript in subscripts):
        raise ValueError(f"expected subscripts from 0 to {len(_LETTERS) - 1}")
    return "".join(_LETTERS[subscript] for subscript in subscripts)


def _is_defined(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_defined, value))
    return value is not None and value is not UNDEFINED


builtin("prim::AutogradAnyNonZero")(lambda *values: any(map(_is_defined, values)))
builtin("prim::AutogradAllNonZero")(lambda *values: all(map(_is_defined, values)))
builtin("prim::AutogradAllZero")(lambda *values: not any(map(_is_defined, values)))

builtin("prim::TupleUnpack")(lambda items: (*items,))
builtin("prim::unchecked_cast")(lambda value: value)
builtin("prim::Print")(lambda *values: print(*map(display_text, values)))
builtin("wait")(lambda future: future.result())
