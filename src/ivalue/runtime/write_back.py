"""Pass on a model's writes to the arguments that its back end can take only as copies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ivalue.errors import BindError
from ivalue.operators.kernel_table import Function
from ivalue.tensors.bridge import (
    has_torch_layout,
    is_torch_tensor,
    require_torch,
    to_numpy,
    to_torch,
)
from ivalue.values.tree.structure import Substitution, contents
from ivalue.values.tree.walker import ATOMS


def writing_back(tensors: str, run: Function, arguments: Sequence[Any]) -> Any:
    """Call `run`, which may write to the tensors anywhere in `arguments`."""
    found = contents(arguments)
    originals = [value for value in found if _needs_copy(value, tensors)]
    if not originals:
        return run(*arguments)
    for original in originals:
        if isinstance(original, np.ndarray) and any(
            other is not original and isinstance(other, np.ndarray) and overlap(original, other)
            for other in found
        ):
            raise BindError(
                "two arguments share memory that the model may write, and one of them must be "
                "copied for its byte order or strides; pass a copy of it"
            )
    copies = {id(original): _native_copy(original) for original in originals}
    before = {key: copy.tobytes() for key, copy in copies.items()}
    given = copies if tensors == "numpy" else {key: to_torch(it) for key, it in copies.items()}
    try:
        return run(*Substitution(lambda node: given.get(id(node), node)).run(tuple(arguments)))
    finally:
        for original in originals:
            if (copy := copies[id(original)]).tobytes() == before[id(original)]:
                continue
            if isinstance(original, np.ndarray):
                original[...] = copy
            else:
                original.copy_(to_torch(copy))


def are_writable_arrays(values: Iterable[Any], depth: int = 3) -> bool:
    """Whether each tensor in some arguments is plainly an array that kernels can write to."""
    for value in values:
        if (cls := type(value)) is np.ndarray:
            if not (value.flags.writeable and value.dtype.isnative):
                return False
        elif cls not in ATOMS:
            items = value.values() if cls is dict else value if cls in (list, tuple) else None
            if items is None or not depth or not are_writable_arrays(items, depth - 1):
                return False
    return True


def overlap(first: Any, second: Any) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=10_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _needs_copy(value: Any, tensors: str) -> bool:
    """Read-only arrays are left out, since no write may reach them."""
    if isinstance(value, np.ndarray):
        is_fit = value.dtype.isnative
        if tensors == "torch":
            is_fit = value.flags.aligned and has_torch_layout(value)
        return value.flags.writeable and not is_fit and not value.dtype.hasobject
    if tensors == "torch" or not is_torch_tensor(value) or value.requires_grad:
        return False
    is_dense = value.layout is require_torch().strided and not (value.is_quantized or value.is_meta)
    return is_dense and bool(not value.is_cpu or value.is_conj() or value.is_neg())


def _native_copy(value: Any) -> Any:
    array = to_numpy(value)
    return array.astype(array.dtype.newbyteorder("="))
