"""What a user may do to the attributes of a module: assign them, load them, fork and copy them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ivalue.calls.torch_objects import PACKED_WEIGHTS
from ivalue.errors import ConversionError, UsageError, brief, describe
from ivalue.runtime import weights
from ivalue.runtime.code import ModelCode
from ivalue.runtime.instances import methods_in
from ivalue.runtime.trees import Member
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import is_torch_tensor, to_numpy
from ivalue.tensors.info import set_tensor_info, tensor_info
from ivalue.values.class_registry import find_by_class
from ivalue.values.conversion import convert
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import CONTAINERS
from ivalue.values.objects import Object
from ivalue.values.tree import copying
from ivalue.values.tree.structure import Rebuilder
from ivalue.values.tree.walker import ATOMS, Visit, at_once


def _held_form(value: Any, tensors: str, *, is_state: bool = False) -> Any:
    """Return a tensor as a module holds it. An array is copied, so nothing else can change it."""
    from ivalue.runtime.boundary import for_numpy, for_torch

    if tensors == "torch":
        return for_torch(value)
    value = for_numpy(value.detach() if is_torch_tensor(value) else value)
    if isinstance(value, np.ndarray):
        value = np.array(value, value.dtype.newbyteorder("="))
        value.flags.writeable = is_state
    return value


def _is_known_state(target: Member, name: str) -> bool:
    if target._tree is None or not target._tree.ready:
        return False
    linker, slot = target._code.linker, (target._class_type, name)
    return slot in linker.written or slot in linker.effects.assigned


def assign(target: Member, name: str, value: Any) -> None:
    """Set an attribute to a value of its type."""
    value, attributes = convert(value, target._definition.attributes[name]), vars(target)
    if type(value) in ATOMS:
        attributes[name] = value
        return
    from ivalue.runtime.boundary import adapted

    is_state = _is_known_state(target, name)
    value = adapted(value, lambda leaf: _held_form(leaf, target._code.tensors, is_state=is_state))
    objects = [held for held in weights.contents(value) if isinstance(held, Object)]
    for held in objects:
        code = getattr(held, "_code", None)
        if code is None or not _is_same_code(code, target._code):
            raise ConversionError(f"expected an object from the same archive, got {held!r}")
    if is_tensor(old := attributes.get(name)):
        # Recurrent layers compute with a list of their parameters.
        for listed in attributes.values():
            if isinstance(listed, list):
                listed[:] = [value if item is old else item for item in listed]
    attributes[name] = value
    if objects or not is_state:
        target._own_tree().notice_assignment()


def _is_same_code(first: ModelCode, second: ModelCode) -> bool:
    return first is second or (first.tensors, first.sources()) == (second.tensors, second.sources())


def load_state_dict(
    module: Member, present: Mapping[str, Any], tensors: Mapping[str, Any], strict: bool
) -> None:
    lacking = [name for name in present if name not in tensors]
    unknown = [name for name in tensors if name not in present]
    if strict and (lacking or unknown):
        raise UsageError(f"the names differ: missing {brief(lacking)}, unexpected {brief(unknown)}")
    replacements = {
        id(old): _shaped_like(old, tensors[name], name, module._code.tensors)
        for name, old in present.items()
        if name in tensors
    }
    tree = module._own_tree()
    weights.replace(weights.contents([tree.root(module), module]), replacements)
    tree.notice_assignment()


def _shaped_like(old: Any, new: Any, name: str, tensors: str) -> Any:
    if not is_tensor(new) or tuple(new.shape) != tuple(old.shape):
        came = f"the shape {tuple(new.shape)}" if is_tensor(new) else describe(new)
        raise ConversionError(f"expected the shape {tuple(old.shape)}, got {came}").at(name)
    if is_torch_tensor(old):
        made = _held_form(new, tensors).detach().to(old.device, old.dtype, copy=True)
        return made.requires_grad_(old.requires_grad)
    if isinstance(old, np.ndarray):
        new = to_numpy(new).astype(old.dtype, copy=False)
    set_tensor_info(made := _held_form(new, tensors), tensor_info(old))
    return made


class _Fork(Rebuilder):
    def __init__(self, state: Mapping[int, Any]) -> None:
        super().__init__()
        self._state = state

    def visit(self, node: Any) -> Visit[Any]:
        if isinstance(node, (*CONTAINERS, Object)):
            return super().visit(node)
        entry = find_by_class(type(node))
        if entry is not None and not entry.name.startswith(PACKED_WEIGHTS):
            return at_once(copying.deep_copy(node))
        return at_once(node if isinstance(node, Foreign) else self._state.get(id(node), node))


def fork(module: Member) -> Any:
    """Copy every object and container, and the tensors that some method may change."""
    found = weights.contents(module)
    state = weights.held_in(found, module._code.linker.state_of(methods_in(found)))
    changing = [t for t in weights.with_aliases(state, found) if not weights.is_frozen(t)]
    return _adopting(_Fork(weights.copies_of(changing)).run(module))


def deep_copy(original: Member, memo: dict[int, Any]) -> Any:
    """Copy everything. Tensors that share memory go on doing so, as they do in torch."""
    found = weights.contents(original)
    tensors = [value for value in found if weights.is_dense(value) and id(value) not in memo]
    memo.update(copies := weights.copies_of(tensors))
    weights.freeze(copies[id(tensor)] for tensor in tensors if weights.is_frozen(tensor))
    return _adopting(copying.deep_copy(original, memo))


def _adopting(root: Member) -> Member:
    root._own_tree().adopt(weights.contents(root))
    return root
