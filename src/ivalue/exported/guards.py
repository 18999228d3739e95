"""Refuse a call that lies outside what a program was exported for, and say what is outside."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ivalue.errors import BindError, Error, FormatError, brief
from ivalue.exported.expressions import (
    Expression,
    Source,
    Symbol,
    evaluate,
    size_text,
    solved,
    variables_of,
)
from ivalue.exported.signature import Input, Signature
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.bridge import is_torch_tensor


class Guards:
    """The conditions on the leaves of a call."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._ranges = signature, signature.input_ranges()
        places = {each.path: at for at, each in enumerate(signature.inputs)}
        self.sources = {
            source: _place(source, places, signature)
            for guard in signature.guards.values()
            for source in variables_of(guard)
        }
        self.needs_each_call = bool(signature.merged) or any(
            isinstance(it, Source) and it.fact not in ("", "size") for it in self.sources
        )
        """Whether shapes, dtypes and numbers are not all that decides."""

    def check(self, leaves: Sequence[Any]) -> None:
        """Raise BindError unless the leaves, which have their right types, pass."""
        try:
            self._check(leaves)
        except Error:
            raise
        except (ArithmeticError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise BindError(f"a size or guard has no value for this call: {error}") from None

    def _check(self, leaves: Sequence[Any]) -> None:
        sizes: list[tuple[Expression, Any, str]] = []
        for declared, leaf in zip(self._signature.inputs, leaves, strict=True):
            sizes += _sizes(declared, leaf)
        values = solved([(size, found) for size, found, _ in sizes])

        def origin(symbol: Any) -> str:
            places = [(size, where) for size, _, where in sizes if symbol in variables_of(size)]
            return min(places, key=lambda it: it[0] != symbol)[1]

        for size, found, where in sizes:
            variables = list(variables_of(size))
            if values.keys() >= set(variables) and (wanted := evaluate(size, values)) != found:
                if where in map(origin, variables):
                    wanted = f"of the form {size_text(size)}"
                elif variables:
                    wanted = f"{wanted} ({size_text(size)}, from {origin(variables[0])})"
                else:
                    wanted = f"{wanted} (fixed at export)"
                raise BindError(f"expected {where} to be {wanted}, got {found}")
        for bounds in self._ranges:
            variables = list(variables_of(bounds.size))
            if values.keys() >= set(variables):
                found = evaluate(bounds.size, values)
                if not bounds.least <= found <= bounds.most:
                    raise BindError(
                        f"{origin(variables[0])} is outside its range: expected {bounds}, "
                        f"got {size_text(bounds.size)} = {found}"
                    )
        facts = {source: _fact(source, leaves[at]) for source, at in self.sources.items()}
        for text, guard in self._signature.guards.items():
            if not evaluate(guard, facts):
                raise BindError(f"the call fails a guard of the program: {text[:500]}")
        for unread, read in self._signature.merged:
            if not _is_same(leaves[unread], leaves[read]):
                first, second = (self._signature.inputs[at].label for at in (unread, read))
                raise BindError(
                    f"expected {first} to equal {second}: they were one tensor at export, so the "
                    f"graph reads only {second}; export again with a tensor for each"
                )


def _is_same(left: Any, right: Any) -> bool:
    if left is right or left.shape != right.shape:
        return left is right
    return bool(((left == right) | ((left != left) & (right != right))).all())


def _sizes(declared: Input, leaf: Any) -> list[tuple[Expression, Any, str]]:
    """Check what is fixed, and return each size with what the call gives for it, and where."""
    label = declared.label
    if declared.name is None:
        wanted = declared.value
        if type(leaf) is not type(wanted) and not (type(wanted), type(leaf)) == (float, int):
            raise BindError(f"expected {label} to be {brief(wanted)}, got {brief(leaf)}")
        # As text, NaN is itself and -0.0 is not 0.0.
        if float(leaf).hex() != wanted.hex() if type(wanted) is float else leaf != wanted:
            raise BindError(
                f"expected {label} to be {brief(wanted)} (fixed at export), got {brief(leaf)}"
            )
        return []
    if declared.dtype is None:
        return [(declared.value, leaf, label)]
    if dtype_of(leaf) is not declared.dtype or len(leaf.shape) != len(declared.shape):
        raise BindError(f"expected {declared}, got {dtype_of(leaf).name}{list(leaf.shape)}")
    pairs = enumerate(zip(declared.shape, leaf.shape, strict=True))
    return [(size, found, f"{label}.shape[{axis}]") for axis, (size, found) in pairs]


def _place(source: Symbol | Source, places: dict[Any, int], signature: Signature) -> int:
    """Return the number of the leaf that a guard reads."""
    if isinstance(source, Source):
        path: tuple[Any, ...] = source.path
        (name, step, *_), below = (*path, None), path[2:]
        # The tracer may have seen the arguments in a row, or gathered as *args or **kwargs.
        paths = [path, (f"{name}_{step}", *below), (step, *below)]
        if name == "flat_args" and step in range(len(places)):
            paths.append(signature.inputs[step].path)
        if name == "args" and step in range(signature.positional_count):
            paths.append((signature.names[step], *below))
        for path in paths:
            if path in places:
                return places[path]
    raise FormatError(f"a guard reads {brief(source[0])}, which is no input of the program")


def _fact(source: Any, leaf: Any) -> Any:
    if source.fact == "size":
        return leaf.shape[source.axis]
    if source.fact == "stride":
        is_torch = is_torch_tensor(leaf)
        return leaf.stride(source.axis) if is_torch else leaf.strides[source.axis] // leaf.itemsize
    if source.fact:
        return leaf.storage_offset() if is_torch_tensor(leaf) else 0
    return leaf
