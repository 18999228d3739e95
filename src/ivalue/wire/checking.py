"""Check that a received value is of a type, as it stands: nothing is converted."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from itertools import repeat
from typing import Any, NamedTuple

from ivalue.errors import ConversionError, WireError, describe
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.model import DictType, ListType, OptionalType, TupleType, Type, UnionType
from ivalue.types.relations import alternatives, erase, is_subtype
from ivalue.values.conversion import convert
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import DICTS
from ivalue.values.keys import KeyGuard
from ivalue.values.leaves import ATOM_TYPES, INT_PAYLOADS, classify
from ivalue.values.objects import Box, fields_of
from ivalue.values.tree.walker import SAME_PLACE, Visit, Walker

TORCH_GENERATOR = "torch._C.Generator"


class _Mismatch(NamedTuple):
    value: Any
    wanted: Type
    path: tuple[object, ...] = ()


class TypeChecker(Walker[_Mismatch | None]):
    """Walks pairs of a value and a type. A `budget` pays for the steps."""

    def __init__(self, budget: KeyGuard | None = None) -> None:
        super().__init__()
        self._spend: Callable[[int], None] = (lambda _: None) if budget is None else budget.spend

    def check(self, value: Any, wanted: Type) -> None:
        """Raise WireError, with the path, unless `value` is a `wanted`."""
        if (found := self.run((value, erase(wanted)))) is not None:
            raise WireError(f"expected {found.wanted}, got {describe(found.value)}").at(*found.path)

    def identity(self, node: tuple[Any, Type]) -> Hashable:
        return id(node[0]), node[1]

    def visit(self, node: tuple[Any, Type]) -> Visit[_Mismatch | None]:
        value, wanted = node
        self._spend(len(wanted.parts))
        if wanted in (model.ANY, model.OPAQUE) or isinstance(wanted, model.TypeVariable):
            return None
        if isinstance(value, Box):
            return None if is_subtype(value._type, wanted) else (yield from self._boxed(node))
        if isinstance(wanted, OptionalType | UnionType):
            closest = _Mismatch(value, wanted)
            for member in alternatives(wanted):
                if (found := (yield SAME_PLACE, (value, member))) is None:
                    return None
                closest = found if found.path else closest
            return closest
        if isinstance(wanted, ListType) and isinstance(value, list):
            return (yield from self._alike(range(len(value)), value, wanted.item))
        if isinstance(wanted, DictType) and isinstance(value, DICTS):
            found = yield from self._alike(value, value, wanted.key)
            return found or (yield from self._alike(value, value.values(), wanted.value))
        if isinstance(wanted, TupleType) and isinstance(value, tuple):
            if len(value) == len(wanted.items) and wanted.fields in (None, fields_of(value)):
                return (yield from self._each(range(len(value)), value, wanted.items))
        elif _is_leaf_of(value, wanted):
            return None
        return _Mismatch(value, wanted)

    def _boxed(self, node: tuple[Box, Type]) -> Visit[_Mismatch | None]:
        """Check a box of another type: its payload decides, but an empty one proves nothing."""
        box, wanted = node
        found = yield SAME_PLACE, (box._payload, wanted)
        is_empty = isinstance(box._payload, (list, *DICTS)) and not box._payload
        is_vague = model.ANY in (*box._type.parts, *wanted.parts)
        return _Mismatch(box, wanted) if is_empty and not is_vague else found

    def _alike(self, keys: Iterable[Any], items: Any, wanted: Type) -> Visit[_Mismatch | None]:
        if wanted is model.ANY:
            return None
        self._spend(len(items) // 8)
        if {ATOM_TYPES.get(cls) for cls in set(map(type, items))} == {wanted} and (
            wanted is not model.INT or (min(items) in INT_PAYLOADS and max(items) in INT_PAYLOADS)
        ):
            return None
        return (yield from self._each(keys, items, repeat(wanted)))

    def _each(
        self, keys: Iterable[Any], items: Any, types: Iterable[Type]
    ) -> Visit[_Mismatch | None]:
        self._spend(len(items))
        for key, item, wanted in zip(keys, items, types, strict=False):
            if (found := (yield key, (item, wanted))) is not None:
                return found._replace(path=(key, *found.path))
        return None


def is_generator_stand_in(value: object) -> bool:
    """Whether this is what files and messages give for a torch.Generator, without torch."""
    if not isinstance(value, Foreign) or value.name != TORCH_GENERATOR:
        return False
    has_device = value.pickle_form == "call" and list(map(type, value.args)) == [Device]
    match value.state:
        case (int(), int() | None, _):  # the seed, the offset and a tensor
            return has_device
    return False


def _is_leaf_of(value: Any, wanted: Type) -> bool:
    if wanted in (model.ANY_LIST, model.ANY_TUPLE):
        return isinstance(value, list if wanted is model.ANY_LIST else tuple)
    if wanted is model.GENERATOR and is_generator_stand_in(value):
        return True
    try:
        if isinstance(wanted, model.InterfaceType | model.EnumType):
            return convert(value, wanted) is value
        typed = classify(value)
    except ConversionError:
        return False
    return typed is not None and is_subtype(typed[0], wanted)
