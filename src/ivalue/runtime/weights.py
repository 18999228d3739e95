"""Tell weights from state among the tensors of a module, and copy or replace them.

On NumPy every array is read-only after loading. Before a method runs that may write to one, or
the user reads it, that array and its aliases are replaced by writable copies. So compiled code can
trust what is read-only, and loading analyses no method.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np

from ivalue.tensors.bridge import is_torch_tensor
from ivalue.tensors.info import set_tensor_info, tensor_info
from ivalue.tensors.packing import pack
from ivalue.tensors.storage import storage_key
from ivalue.tensors.views import strided_view
from ivalue.values.identity_dict import CONTAINERS
from ivalue.values.objects import Object
from ivalue.values.tree import structure
from ivalue.values.tree.walker import ATOMS


def contents(root: Any) -> list[Any]:
    """Return what the model's code can reach from `root`: nothing inside a custom class."""
    return structure.contents(root, (*CONTAINERS, Object), _entries)


def _entries(node: Any) -> Any:
    return vars(node).items() if isinstance(node, Object) else structure.children(node)


def is_dense(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return is_torch_tensor(value) and not value.is_meta


def freeze(found: Iterable[Any]) -> None:
    """Make the arrays among `found` read-only."""
    for value in found:
        if isinstance(value, np.ndarray):
            value.flags.writeable = False


def is_frozen(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable


def held_in(found: Iterable[Any], slots: Container[Any]) -> list[Any]:
    """Return the attributes in `slots`, which are pairs of class and name, of some objects."""
    return [
        value
        for node in found
        if isinstance(node, Object)
        for name, value in vars(node).items()
        if (node._class_type, name) in slots
    ]


def with_aliases(values: Any, found: Iterable[Any]) -> list[Any]:
    """Return the tensors among `found` that share a storage with any in `values`."""
    inside = structure.contents(values)
    keys = {storage_key(tensor) for tensor in inside if is_dense(tensor)}
    return [t for t in found if is_dense(t) and storage_key(t) in keys] if keys else []


def copies_of(tensors: list[Any]) -> dict[int, Any]:
    """Return a writable copy of each tensor, by its id. Those that overlapped still do."""
    arrays = [tensor for tensor in tensors if isinstance(tensor, np.ndarray)]
    others = [tensor for tensor in tensors if is_torch_tensor(tensor)]
    regions, views = pack(arrays)
    roots = [np.array(region.data()) for region in regions]
    made = [
        strided_view(roots[view.region], array.dtype, view.offset, array.shape, view.strides)
        for array, view in zip(arrays, views, strict=True)
    ]
    for array, copied in zip(arrays, made, strict=True):
        set_tensor_info(copied, tensor_info(array))
    made += copy.deepcopy([tensor if tensor.is_leaf else tensor.detach() for tensor in others])
    return dict(zip(map(id, arrays + others), made, strict=True))


def substitution(replacements: Mapping[int, Any]) -> Callable[[Any], Any]:
    """Return what copies lists, dicts and tuples, with what they hold replaced by its id."""
    return structure.Substitution(lambda node: replacements.get(id(node), node)).run


def replace(objects: Iterable[Any], replacements: Mapping[int, Any]) -> None:
    """Put each replacement, given by the id of its original, in the attributes of `objects`."""
    substitute = substitution(replacements)
    for attributes in (vars(node) for node in objects if isinstance(node, Object)):
        for name, value in attributes.items():
            if id(value) in replacements:
                attributes[name] = replacements[id(value)]
            elif type(value) in ATOMS or isinstance(value, Object):
                continue
            elif any(id(held) in replacements for held in structure.contents(value)):
                attributes[name] = substitute(value)


def thaw(found: list[Any], slots: Container[Any]) -> None:
    """Make the arrays in `slots` of the objects among `found` writable, and their aliases too."""
    frozen = list(filter(is_frozen, with_aliases(held_in(found, slots), found)))
    if frozen:
        replace(found, copies_of(with_aliases(frozen, found)))
