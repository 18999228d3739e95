"""The methods of a loaded object, and the checks on what goes in and comes out."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ivalue.calls.schemas import Schema
from ivalue.errors import BindError, printable
from ivalue.script.definitions import FunctionDefinition
from ivalue.script.literals import literal
from ivalue.script.syntax import decoded
from ivalue.script.weights import Substitution
from ivalue.tensors.bridge import is_torch_tensor, require_torch, to_numpy, to_torch
from ivalue.tensors.devices import Device
from ivalue.tensors.records import as_record
from ivalue.types import model
from ivalue.types.model import DictType, ListType, Type
from ivalue.types.schema import Argument, freeze
from ivalue.values.leaves import is_device

if TYPE_CHECKING:
    from ivalue.ir.graph import Graph
    from ivalue.script.module import ScriptObject


def schema_of(function: FunctionDefinition, first: int = 0) -> Schema:
    """Return the schema of a function, from its parameter number `first` on."""
    arguments = tuple(
        Argument(name, declared)
        if default is None
        else Argument(name, declared, True, freeze(literal(default, function.table)))
        for name, declared, default in function.parameters[first:]
    )
    return Schema(function.name, "", arguments, (Argument("", function.result),))


def for_numpy(value: Any) -> Any:
    """Return one value, not a container, as a module on NumPy holds it."""
    if not is_torch_tensor(value):
        return Device(value) if is_device(value) else value
    if value.requires_grad and require_torch().is_grad_enabled():
        raise BindError(
            "a module on NumPy records no gradients: detach the tensor, "
            'or load the module with tensors="torch"'
        )
    if (record := as_record(value)) is not None:
        return record.with_parts([to_numpy(part) for part in record.parts])
    return to_numpy(value)


def for_torch(value: Any) -> Any:
    """Return one value, not a container, as a module on torch holds it."""
    if isinstance(value, np.ndarray):
        return to_torch(value)
    return Device(value) if is_device(value) else value


def _for_torch_caller(value: Any) -> Any:
    return require_torch().device(str(value)) if isinstance(value, Device) else value


class _Crossing(Substitution):
    """Copies the lists and dicts that cross the boundary, as torch does, and adapts the rest."""

    def __init__(self, adapt: Callable[[Any], Any]) -> None:
        super().__init__({})
        self._adapt = adapt

    def leaf(self, node: Any) -> Any:
        return self._adapt(node)


def adapted(value: Any, adapt: Callable[[Any], Any]) -> Any:
    """Return a copy of the containers in `value`, with `adapt` applied to what they hold."""
    return _Crossing(adapt).run(value)


@lru_cache(maxsize=1024)
def _is_shared_or_foreign(declared: Type) -> bool:
    """Whether a result of this type may be a container of the module's own, or a device."""
    is_such = isinstance(declared, ListType | DictType) or declared in (model.ANY, model.DEVICE)
    return is_such or any(map(_is_shared_or_foreign, declared.parts))


class Boundary:
    """Checks and converts the arguments and the result of one method."""

    def __init__(self, function: FunctionDefinition, tensors: str) -> None:
        self._binder = schema_of(function, first=1).binder
        self._count = len(function.parameters) - 1
        self._inward = for_torch if tensors == "torch" else for_numpy
        self._outward = _for_torch_caller if tensors == "torch" else lambda value: value
        self._ready = (
            int,
            float,
            bool,
            str,
            require_torch().Tensor if tensors == "torch" else np.ndarray,
        )
        self.copies_result = _is_shared_or_foreign(function.result)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        binder = self._binder
        is_arranged = len(args) == self._count and not kwargs
        values = binder.convert(args if is_arranged else binder.arrange(args, kwargs))
        for at, value in enumerate(values):
            if type(value) not in self._ready and value is not None:
                values[at] = adapted(value, self._inward)
        return values

    def result(self, value: Any) -> Any:
        return adapted(value, self._outward)


class ScriptMethod:
    """A method of a script module or of another object from an archive. Call it to run it."""

    __slots__ = ("_function", "owner")

    def __init__(self, owner: ScriptObject, function: FunctionDefinition) -> None:
        self.owner, self._function = owner, function

    @property
    def name(self) -> str:
        return self._function.name

    @property
    def schema(self) -> Schema:
        """The signature. Its first argument is the object."""
        return schema_of(self._function)

    @property
    def signature(self) -> str:
        """The signature as a caller sees it, in the spelling of annotations."""
        listed = ", ".join(
            f"{name}: {declared}" + ("" if default is None else f" = {decoded(default.text)}")
            for name, declared, default in self._function.parameters[1:]
        )
        return f"{self.name}({listed}) -> {self._function.result}"

    @property
    def code(self) -> str:
        """The source, as the archive holds it."""
        return self._function.code

    @property
    def graph(self) -> Graph:
        """A new copy of the graph. Editing it does not change the method."""
        runtime = self.owner._code.runtime
        runtime.notice_registrations()
        return runtime.graph(self._function).clone()

    @property
    def inlined_graph(self) -> Graph:
        """Like `graph`, with the bodies of the methods and functions that it calls."""
        from ivalue.ir.passes import inline

        inline(graph := self.graph, self.owner._code.runtime)
        return graph

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.owner._call(self._function, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.owner.get_method, (self.name,)

    def __repr__(self) -> str:
        return f"<method {printable(self._function.qualified_name)}>"
