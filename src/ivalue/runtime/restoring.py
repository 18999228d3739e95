"""Give objects their attributes from the state that an archive holds, and get that state back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar

from ivalue.errors import (
    Attribute,
    ConversionError,
    Error,
    FormatError,
    MissingOperatorError,
    ScriptError,
    brief,
    describe,
)
from ivalue.runtime import weights
from ivalue.runtime.code import ModelCode
from ivalue.runtime.definitions import FunctionDefinition
from ivalue.runtime.instances import Instance
from ivalue.runtime.lazy import Lazy
from ivalue.types import model
from ivalue.types.model import CUSTOM_CLASSES, ClassType, Type
from ivalue.types.relations import is_subtype
from ivalue.values.class_registry import find_by_name
from ivalue.values.conversion import convert
from ivalue.values.foreign import Foreign
from ivalue.values.tree.structure import contents

if TYPE_CHECKING:
    from ivalue.runtime.executor import Executor

SAVED_STATE = "__state__"
"""The one attribute of an object whose `__setstate__` has not run."""


def _mentions_custom_class(declared: Type) -> bool:
    if isinstance(declared, ClassType):
        return declared.name.startswith(CUSTOM_CLASSES)
    return any(map(_mentions_custom_class, declared.parts))


class Checker:
    """Converts values from a file to their declared types. What is shared stays shared."""

    def __init__(self) -> None:
        self._done: dict[tuple[int, Type], tuple[Any, Any]] = {}

    def checked(self, value: Any, declared: Type) -> Any:
        key = id(value), declared
        if key not in self._done:
            # A class that is not registered yet is a Foreign, which no type describes.
            is_open = declared is model.ANY or _mentions_custom_class(declared)
            self._done[key] = value if is_open else convert(value, declared), value
        return self._done[key][0]

    def fill(self, target: Instance, state: Any) -> None:
        """Give `target` the attributes in the dict `state`, in the order of its class."""
        name, declared = target._class_type.name, target._definition.attributes
        if not isinstance(state, dict):
            raise FormatError(f"expected the attributes of {name}, got {describe(state)}")
        attributes = {}
        for attribute, wanted in declared.items():
            if attribute not in state and not is_subtype(model.NONE, wanted):
                raise FormatError(f"the attribute {brief(attribute)} of {name} is missing")
            try:
                attributes[attribute] = self.checked(state.get(attribute), wanted)
            except ConversionError as error:
                raise (
                    FormatError(error.args[0])
                    .at(Attribute(attribute), *error.path)
                    .within(f"an object of the class {name}")
                ) from None
        vars(target).clear()
        vars(target).update(attributes)


class BoundedRunner:
    """Runs the methods that loading or saving calls, and no user did, within one budget."""

    current: ClassVar[ContextVar[BoundedRunner | None]] = ContextVar("runner", default=None)

    def __init__(self, code: ModelCode) -> None:
        self._code = code

    @Lazy
    def _executor(self) -> Executor:
        from ivalue.runtime.executor import Executor

        return Executor(self._code.linker, self._code.tensors)

    def run(self, method: FunctionDefinition, *arguments: Any) -> Any:
        if len(method.parameters) != len(arguments):
            raise FormatError(f"expected {len(arguments)} parameter(s) for {method.qualified_name}")
        token = self.current.set(self)
        try:
            graph = self._code.linker.graph(method)
            return self._executor.run_bounded(graph, arguments, self._code.stored_bytes)
        finally:
            self.current.reset(token)


def is_unrestored(target: Instance) -> bool:
    return SAVED_STATE in vars(target) and "__setstate__" in target._definition.methods


def restore(target: Instance, run: Callable[..., Any]) -> Error | None:
    """Have `run` call `__setstate__`. If that must wait, change nothing and say why.

    It waits for an operator or class that is missing, or for a caller who needs no bound.
    """
    from ivalue.backends.python.budget import UnboundedCostError

    function, linker = target._definition.methods["__setstate__"], target._code.linker
    saved, checker = vars(target).pop(SAVED_STATE), Checker()
    try:
        linker.notice_registrations()
        state = checker.checked(saved, function.parameters[-1].type)
        if any(isinstance(part, Foreign) for part in contents(state)):
            raise MissingOperatorError(f"the state of {target!r} holds a class that is not known")
        run(function, target, state)
        checker.fill(target, dict(vars(target)))
    except BaseException as error:
        vars(target).clear()
        vars(target)[SAVED_STATE] = saved
        if isinstance(error, MissingOperatorError | UnboundedCostError):
            return error
        raise
    return None


def is_absent_instance(value: Any) -> bool:
    """Whether `value` stands for an instance of a custom class that was not registered."""
    return isinstance(value, Foreign) and value.name.startswith(CUSTOM_CLASSES)


def revived(found: Iterable[Any]) -> dict[int, Any]:
    """Return an instance for each Foreign in `found` whose class is registered by now, by id."""
    instances: dict[int, Any] = {}

    def revive(foreign: Foreign) -> None:
        if id(foreign) in instances or (entry := find_by_name(foreign.name)) is None:
            return
        instances[id(foreign)] = foreign
        for inner in filter(is_absent_instance, weights.contents(foreign.state)):
            revive(inner)
        instances[id(foreign)] = entry.from_state(weights.substitution(instances)(foreign.state))

    try:
        for value in filter(is_absent_instance, found):
            revive(value)
    except RecursionError:
        raise ScriptError("instances of custom classes nest too deeply") from None
    return instances
