"""What compiled code calls for the structural nodes that are more than one Python expression."""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ivalue.errors import OperatorError, ScriptError, brief, describe, printable
from ivalue.ir.linking import Linker
from ivalue.ir.literals import Elided
from ivalue.kernels.builtins.strings import display_text
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.bridge import is_torch_tensor, to_numpy, to_torch
from ivalue.types import model
from ivalue.types.kinds import Kind
from ivalue.types.model import Type
from ivalue.values.class_registry import find_by_type_name
from ivalue.values.equality import kind_of
from ivalue.values.objects import Object, named_tuple_class
from ivalue.values.tree.tuples import tuple_like
from ivalue.values.type_checks import is_of_type

if TYPE_CHECKING:
    from concurrent.futures import Future

Entered = list[tuple[Callable[..., Any], Any]]
"""The `__exit__` method and the object of each `with` statement that is under way."""

_LIST_CATEGORIES: dict[Type, str] = {model.INT: "int", model.FLOAT: "float", model.BOOL: "bool"}


def attributes_of(instance: Any) -> dict[str, Any]:
    """Like `vars`, but refuses all except an Object, whatever type a graph claims for it."""
    if not isinstance(instance, Object):
        raise TypeError(f"expected an object, got {describe(instance)}")
    return instance.__dict__


def adapted_tensors(value: Any, type: Type, tensors: str) -> Any:
    """Return `value` with its dense tensors as the back end needs them: itself, if they are."""
    if isinstance(value, np.ndarray):
        return value if tensors == "numpy" else to_torch(value)
    if is_torch_tensor(value):
        return to_numpy(value) if tensors == "numpy" else value
    if not type.parts or not isinstance(value, list | tuple | dict):
        return value
    if type.kind is None:
        return adapted_tensors(value, max(type.parts, key=lambda part: part.depth), tensors)
    items = list(value.values() if isinstance(value, dict) else value)
    parts = type.parts if isinstance(value, tuple) else itertools.repeat(type.parts[-1])
    adapted = [
        adapted_tensors(item, part, tensors) for item, part in zip(items, parts, strict=False)
    ]
    if all(map(operator.is_, items, adapted)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, adapted, strict=True))
    return tuple_like(value, adapted) if isinstance(value, tuple) else adapted


def raise_exception(message: str, class_name: str | None = None) -> NoReturn:
    name = (class_name or "").removeprefix("builtins.")
    raise ScriptError(message if not name or message.startswith(name) else f"{name}: {message}")


def refuse_elided(constant: Elided) -> NoReturn:
    raise ScriptError(f"the text of the graph left out this constant: {constant.text[:80]}")


def _harmless(text: str) -> str:
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))


def print_values(*values: Any) -> None:
    print(_harmless(" ".join(map(display_text, values))))


def warn(message: str, stack_level: int = 2) -> None:
    warnings.warn(_harmless(message), UserWarning, stacklevel=1)


def fresh_copy(constant: Any) -> Any:
    """Copy the lists and dicts of a constant, so that a run cannot change it."""
    if isinstance(constant, list):
        return list(map(fresh_copy, constant))
    if isinstance(constant, dict):
        return {key: fresh_copy(value) for key, value in constant.items()}
    if isinstance(constant, tuple):
        return tuple.__new__(type(constant), map(fresh_copy, constant))
    return constant


def tuple_class(type: Type) -> type[tuple[Any, ...]]:
    """Return the class of tuples of a type: the program's own, if it registered one."""
    if not isinstance(type, model.TupleType) or type.name is None or type.fields is None:
        return tuple
    entry = find_by_type_name(type.name)
    if entry is not None and getattr(entry.cls, "_fields", None) == type.fields:
        return entry.cls
    return named_tuple_class(type.name, type.fields)


def container_item(container: Any, key: int | str) -> Any:
    """Return a submodule of a module list or dict."""
    attributes = attributes_of(container)
    if isinstance(key, int) and key < 0:
        key += sum(name.isdigit() for name in attributes)
    if str(key) not in attributes:
        raise OperatorError(f"the container has no module {brief(key)}")
    return attributes[str(key)]


def to_list(tensor: Any, wanted: Type) -> Any:
    """Return the elements of a tensor, which must have the depth and sort that `wanted` has."""
    item, depth = wanted, 0
    while isinstance(item, model.ListType):
        item, depth = item.item, depth + 1
    dtype = dtype_of(tensor)
    if depth != len(tensor.shape) or dtype.category != _LIST_CATEGORIES.get(item, "complex"):
        raise OperatorError(
            f"tolist is annotated as {wanted}, "
            f"but the tensor has {len(tensor.shape)} dimensions and the dtype {dtype}"
        )
    return tensor.tolist()


def is_instance(value: Any, types: Sequence[Type], linker: Linker) -> bool:
    """Whether `value` is of one of `types`. An empty container is of every item type."""

    def implements(instance: Any, interface: model.InterfaceType) -> bool:
        is_object = kind_of(instance) is Kind.OBJECT
        return is_object and linker.implements(linker.class_of(instance), interface)

    return any(is_of_type(value, wanted, implements) for wanted in types)


def completed(value: Any) -> Future[Any]:
    """Return a future that has its result. Forked work runs at once, in the calling thread."""
    from concurrent.futures import Future

    future: Future[Any] = Future()
    future.set_result(value)
    return future


class Awaitable:
    """A call that is made when its result is first asked for."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call: tuple[Callable[..., Any], tuple[Any, ...]] | None = function, arguments

    def result(self) -> Any:
        if self._call is not None:
            self._result, self._call = self._call[0](*self._call[1]), None
        return self._result


def identity(value: Any) -> Any:
    return value


def leave(entered: Entered) -> Any:
    """End the innermost `with` statement."""
    method, manager = entered.pop()
    return method(manager, None, None, None)


def unwind(entered: Entered) -> None:
    """End every `with` statement that an exception is passing through."""
    while entered:
        leave(entered)
