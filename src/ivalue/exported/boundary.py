"""The edge of an exported program: take a call apart, check it, and nest the result."""

from __future__ import annotations

from operator import call
from typing import Any

from ivalue.errors import BindError, ConversionError, brief
from ivalue.exported.guards import Guards
from ivalue.exported.signature import Signature
from ivalue.operators.schemas import Schema
from ivalue.runtime.boundary import Boundary
from ivalue.types import model
from ivalue.types.schema import Argument

_MOST_REMEMBERED = 1024


class ProgramBoundary(Boundary):
    """Gives the graph the leaves that are no constants. Each new shape is checked once."""

    def __init__(self, signature: Signature, tensors: str) -> None:
        self._signature, self._guards = signature, Guards(signature)
        self._varying = [at for at, it in enumerate(signature.inputs) if it.name is not None]
        inputs = [signature.inputs[at] for at in self._varying]
        arguments = tuple(Argument(f"x{at}", it.type) for at, it in enumerate(inputs))
        super().__init__(Schema("forward", "", arguments, (Argument("", model.INT),)), {}, tensors)
        trees, count = signature.arguments.children, signature.positional_count
        self._flat_count = count if count == len(trees) and not any(it.kind for it in trees) else -1
        self._has_only_tensors = all(it.type is model.TENSOR for it in signature.inputs)
        self._passed: set[tuple[Any, ...]] = set()
        result = signature.result
        is_tuple = result.kind == "builtins.tuple" and not any(it.kind for it in result.children)
        if result.kind and not is_tuple:
            self.result = lambda leaves: result.build(iter(leaves))

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args if len(args) == self._flat_count and not kwargs else self.leaves(args, kwargs)
        if self._has_only_tensors:
            try:
                values = leaves = list(map(call, self._steps, given))
            except ConversionError:
                values = leaves = self._converted(given)  # which says where
            key = tuple([(it.shape, it.dtype) for it in values])
        else:
            leaves = self._converted(given)
            values = [leaves[at] for at in self._varying]
            key = tuple(map(_key, leaves))
        if key not in self._passed:
            self._guards.check(leaves)
            if len(self._passed) < _MOST_REMEMBERED and not self._guards.needs_each_call:
                self._passed.add(key)
        return values

    def _converted(self, given: Any) -> list[Any]:
        leaves = list(given)
        for at, convert in zip(self._varying, self._steps, strict=True):
            try:
                leaves[at] = convert(leaves[at])
            except ConversionError:
                wanted = self._signature.inputs[at]
                raise BindError(f"expected {wanted}, got {brief(leaves[at])}") from None
        return leaves

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Return the leaves of a call as they are, once its nesting has been checked."""
        signature = self._signature
        names, count = signature.names, signature.positional_count
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) > count or len(args) + len(kwargs) != len(names) or given.keys() != set(names):
            wanted = ", ".join([*names[:count], *["*"] * (count < len(names)), *names[count:]])
            raise BindError(
                f"expected the arguments ({wanted[:500]}) that the program was exported with, "
                f"got {len(args)} by position and {brief(list(kwargs))} by name"
            )
        leaves: list[Any] = []
        for name, tree in zip(names, signature.arguments.children, strict=True):
            try:
                tree.flatten(given[name], leaves)
            except BindError as error:
                raise error.at(name) from None
        return leaves


def _key(leaf: Any) -> Any:
    """Return all that the guards can see of a leaf."""
    if leaf is None or type(leaf) in (int, float, bool, str):
        return type(leaf), leaf.hex() if type(leaf) is float else leaf
    return type(leaf), getattr(leaf, "shape", None), getattr(leaf, "dtype", None)
