"""Run the hooks that were compiled into an archive around a module's `forward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ivalue.runtime.definitions import ClassDefinition
from ivalue.types.model import TupleType


def call_with_hooks(
    definition: ClassDefinition,
    inputs: tuple[Any, ...],
    forward: Callable[..., Any],
    get_method: Callable[[str], Callable[..., Any]],
) -> Any:
    """Return what calling a module gives for all the arguments of its `forward`."""
    types = [parameter.type for parameter in definition.methods["forward"].parameters[1:]]
    takes_one_tuple = len(types) == 1 and isinstance(types[0], TupleType)
    for name in definition.pre_hooks:
        if (changed := get_method(name)(inputs)) is not None:
            is_whole = isinstance(changed, tuple) and not (
                takes_one_tuple and definition.methods[name].result is types[0]
            )
            inputs = changed if is_whole else (changed,)
    result = forward(*inputs)
    for name in definition.hooks:
        changed = get_method(name)(inputs, result)
        result = result if changed is None else changed
    return result
