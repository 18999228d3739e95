"""Decide whether a call runs on NumPy or on torch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from ivalue.calls.registry import Backend
from ivalue.errors import UsageError, brief
from ivalue.operators.binding import is_wrapped_number
from ivalue.operators.schemas import Schema
from ivalue.tensors.bridge import is_torch_instance, require_torch, to_torch
from ivalue.tensors.tensor_record import UNDEFINED, TensorRecord
from ivalue.types import model
from ivalue.types.relations import is_subtype
from ivalue.values.identity_dict import CONTAINERS, DICTS
from ivalue.values.tree.structure import contents
from ivalue.values.tree.walker import ATOMS

CHOICE = "tensors"
"""The keyword by which a caller chooses the back end of a call that has no tensors."""

_OUR_TENSORS = (np.ndarray, TensorRecord)
_TORCH_CLASSES = ("Tensor", "Generator", "ScriptObject", "UntypedStorage", "TypedStorage", "Stream")


def leaves(values: Iterable[Any]) -> list[Any]:
    """Return what `values` and the containers among them hold, but for numbers and strings."""
    found = []
    for value in values:
        if not isinstance(value, CONTAINERS):
            if type(value) not in ATOMS:
                found.append(value)
        elif isinstance(value, DICTS) or not ATOMS.issuperset(map(type, value)):
            found += [each for each in contents(value) if not isinstance(each, CONTAINERS)]
    return found


def backends_of(held: Iterable[Any]) -> set[Backend]:
    """Return the libraries that the tensors among the leaves of a call belong to."""
    found: set[Backend] = set()
    for leaf in held:
        if isinstance(leaf, _OUR_TENSORS):
            if leaf is not UNDEFINED and not is_wrapped_number(leaf):
                found.add("numpy")
        elif is_torch_instance(leaf, *_TORCH_CLASSES):
            found.add("torch")
    return found


def split_choice(
    schemas: Sequence[Schema], kwargs: dict[str, Any]
) -> tuple[Backend | None, dict[str, Any]]:
    """Take `tensors="torch"` out of a call's keywords. The `tensors` of `cat` is never a string."""
    choice = kwargs.get(CHOICE)
    if not isinstance(choice, str) or any(
        argument.name == CHOICE and is_subtype(model.STR, argument.type)
        for schema in schemas
        for argument in schema.arguments
    ):
        return None, kwargs
    if choice not in ("numpy", "torch"):
        raise UsageError(f'expected {CHOICE}="numpy" or "torch", got {brief(choice)}')
    if choice == "torch":
        require_torch()
    return cast("Backend", choice), {key: value for key, value in kwargs.items() if key != CHOICE}


def wrapped_to_torch(value: Any) -> Any:
    """Return an argument with torch tensors in place of the arrays that stand for numbers."""
    if isinstance(value, list) and any(map(is_wrapped_number, value)):
        return [wrapped_to_torch(item) for item in value]
    return to_torch(value) if is_wrapped_number(value) else value
