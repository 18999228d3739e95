"""How types relate: subtyping, unification, unions and type variables. Torch's rules hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

from ivalue import limits
from ivalue.errors import ConversionError
from ivalue.types import model
from ivalue.types.base import MethodLookup
from ivalue.types.model import (
    COMPLEX,
    FLOAT,
    INT,
    NONE,
    NUMBERS,
    SCALAR,
    STANDS_FOR,
    TENSOR,
    AwaitType,
    ChoiceType,
    ClassType,
    DictType,
    EnumType,
    FutureType,
    ListType,
    OptionalType,
    RRefType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    UnionType,
    WrapperType,
)

T = TypeVar("T", bound=Type)

# Torch prints the members of a union in the order of its own list of type kinds.
_UNION_ORDER = {
    sort: rank
    for rank, sort in enumerate(
        (
            *(EnumType, TensorType, model.STORAGE, TupleType, ListType, DictType, SCALAR, FLOAT),
            *(COMPLEX, FutureType, AwaitType, RRefType, INT, NONE, model.STR, model.GENERATOR),
            *(model.BOOL, TypeVariable, model.DEVICE, model.STREAM, ClassType),
        )
    )
}


@lru_cache(maxsize=4096)
def erase(declared: Type) -> Type:
    """Return the type that values have: no list sizes, tensor details or schema-only names."""
    if isinstance(declared, TensorType):
        return TENSOR
    if isinstance(declared, ListType):
        return ListType(erase(declared.item))
    if declared.parts:
        return with_parts(declared, [erase(part) for part in declared.parts])
    return STANDS_FOR.get(declared, declared)


def with_parts(declared: Type, parts: Sequence[Type]) -> Type:
    """Return the same sort of type around other `parts`."""
    match declared:
        case ListType(size=size):
            return ListType(parts[0], size)
        case TupleType(_, name, fields):
            return TupleType(parts, name, fields)
        case OptionalType():
            return optional(parts[0])
        case UnionType():
            return union(*parts)
        case DictType() | WrapperType():
            return type(declared)(*parts)
    return declared


def alternatives(declared: Type) -> tuple[Type, ...]:
    """Return the members of a union or optional, and any other type alone."""
    return declared.members if isinstance(declared, ChoiceType) else (declared,)


def only_alternative(declared: Type, sort: type[T]) -> T | None:
    """Return the one list, tuple or dict type that `declared` admits, if there is just one."""
    found = [member for member in alternatives(declared) if isinstance(member, sort)]
    return found[0] if len(found) == 1 else None


def optional(item: Type) -> Type:
    """Return the type that admits None beside `item`."""
    if item is NONE or isinstance(item, OptionalType):
        return item
    return union(item, NONE) if isinstance(item, UnionType) else OptionalType(item)


def union(*members: Type) -> Type:
    """Return the type that admits all `members`: a union, an optional or a single type."""
    flat = dict.fromkeys(choice for member in members for choice in alternatives(member))
    if not flat:
        raise ConversionError("a union needs at least one member")
    if all(number in flat for number in NUMBERS):
        flat[SCALAR] = None
    # Each member is tried against each other one.
    limits.current().check("repeats", len(flat) ** 2 * 8, "the width of a union, squared,")
    kept: list[Type] = []
    for member in flat:
        if member is not NONE:
            merged = [unify(other, member) for other in kept]
            kept = [other for other, both in zip(kept, merged, strict=True) if both is None]
            kept.append(next((both for both in merged if both is not None), member))
    if len(kept) < 2:
        return NONE if not kept else OptionalType(kept[0]) if NONE in flat else kept[0]
    if NONE in flat:
        kept.append(NONE)
    return UnionType(tuple(sorted(kept, key=_union_rank)))


def _union_rank(member: Type) -> tuple[int, str]:
    rank = _UNION_ORDER.get(member, _UNION_ORDER.get(type(member), len(_UNION_ORDER)))
    return rank, member.schema_str


def is_subtype(sub: Type, base: Type, methods_of: MethodLookup = None) -> bool:
    """Whether a value of `sub` may stand for `base`.

    A class implements an interface if `methods_of` gives it the methods that the interface needs.
    """
    return sub._fits(base, methods_of)


def unify(left: Type, right: Type) -> Type | None:
    """Return the type that torch gives a mix of the two, or None where it has none but a union."""
    if is_subtype(left, right):
        return right
    if is_subtype(right, left):
        return left
    if left is NONE or right is NONE:
        return optional(right if left is NONE else left)
    match left, right:
        case TensorType(), TensorType():
            return left.merged(right)
        case (OptionalType(item), other) | (other, OptionalType(item)):
            inner = unify(item, other)
            return None if inner is None else optional(inner)
        case (TupleType(), TupleType()) | (FutureType(), FutureType()):
            if len(left.parts) != len(right.parts):
                return None
            parts = [part for part in map(unify, left.parts, right.parts) if part is not None]
            if len(parts) != len(left.parts):
                return None
            return TupleType(parts) if isinstance(left, TupleType) else FutureType(parts[0])
    return None


def match_variables(pattern: Type, actual: Type, bound: dict[str, Type]) -> bool:
    """Bind the type variables of `pattern` from `actual`, unifying with what `bound` holds.

    Only variables are matched: check `actual` against `substitute(pattern, bound)` afterwards.
    """
    if isinstance(pattern, TypeVariable):
        merged = unify(bound.get(pattern.name, actual), actual)
        if merged is not None:
            bound[pattern.name] = merged
        return merged is not None
    if not has_variables(pattern):
        return True
    if isinstance(pattern, OptionalType) and not isinstance(actual, OptionalType):
        return actual is NONE or match_variables(pattern.item, actual, bound)
    return (
        type(pattern) is type(actual)
        and len(pattern.parts) == len(actual.parts)
        and all(
            match_variables(*pair, bound) for pair in zip(pattern.parts, actual.parts, strict=True)
        )
    )


def has_variables(pattern: Type) -> bool:
    """Whether a type variable occurs anywhere in `pattern`."""
    return isinstance(pattern, TypeVariable) or any(map(has_variables, pattern.parts))


def substitute(pattern: Type, bound: Mapping[str, Type]) -> Type:
    """Replace the variables of `pattern` that `bound` names."""
    if isinstance(pattern, TypeVariable):
        return bound.get(pattern.name, pattern)
    return with_parts(pattern, [substitute(part, bound) for part in pattern.parts])


@lru_cache(maxsize=4096)
def may_hold_tensors(declared: Type) -> bool:
    """Whether a value may be a tensor, or a container with one somewhere inside."""
    is_tensor = declared is model.ANY or isinstance(declared, TensorType)
    return is_tensor or any(map(may_hold_tensors, declared.parts))
