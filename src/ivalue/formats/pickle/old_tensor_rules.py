"""The forms in which tensors were pickled up to torch 0.4."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ivalue.formats.pickle.builder import Builder, Rule, expect
from ivalue.formats.pickle.tensor_rules import PLAIN_CLASSES, dense, sparse, variable
from ivalue.formats.storages import STORAGE_CLASSES
from ivalue.types.dtypes import (
    DType,
    Layout,
)
from ivalue.values.foreign import Foreign

_PARAMETER = "torch.nn.parameter.Parameter"


def _old_sparse(builder: Builder, *data: Any) -> Any:
    return sparse(builder, Layout.sparse_coo, data) if len(data) == 3 else NotImplemented


def _old_variable(name: str, builder: Builder, *arguments: Any) -> Any:
    """Up to torch 0.4 a variable was its class called on the data, or an empty one and a state."""
    if arguments:
        data, requires_grad = (*arguments, name == _PARAMETER)[:2]
        made = variable(builder, data, requires_grad, name == _PARAMETER)
    else:
        made = Foreign(name)
    return made if made is NotImplemented else builder.await_state(made, partial(_old_state, name))


def _old_state(name: str, builder: Builder, made: Any, state: Any) -> Any:
    if len(expect(state, tuple)) == 4:
        made = dense(builder, *state)
        return variable(builder, made, True, True) if name == _PARAMETER else made
    data, requires_grad = (state[0], state[3]) if len(state) == 5 else (made, state[0])
    return variable(builder, data, requires_grad, name == _PARAMETER)


def _old_tensor(name: str, dtype: DType, builder: Builder, *arguments: Any) -> Any:
    if not arguments:
        return builder.await_state(Foreign(name, form="call"), partial(_old_state, name))
    # The earliest pickles spell the elements out as nested lists.
    level, shape = list(arguments), []
    while level and all(type(row) is list and len(row) == len(level[0]) for row in level):
        shape.append(len(level[0]))
        builder.budget.spend(len(level) * shape[-1] + 1)
        level = [item for row in level for item in row]
    if len(arguments) > 1 or not shape or not all(type(item) in (int, float) for item in level):
        return NotImplemented
    with np.errstate(all="ignore"):
        return builder.reading.adopt(np.array(level, dtype.numpy).reshape(shape))


_OLD_TENSORS = {
    name.removesuffix("Storage") + "Tensor": dtype
    for name, dtype in STORAGE_CLASSES.items()
    if dtype is not None
    and (dtype.code <= DType.float64.code or dtype.name in ("bool", "bfloat16"))
}
RULES: dict[str, Rule] = {
    **{name: partial(_old_tensor, name, dtype) for name, dtype in _OLD_TENSORS.items()},
    **{".sparse.".join(name.rsplit(".", 1)): _old_sparse for name in _OLD_TENSORS},
    **{
        name: partial(_old_variable, name)
        for name in (*PLAIN_CLASSES, _PARAMETER, "torch.autograd.variable.Variable")
    },
}
