"""What the runtime needs to know of a model's classes and methods, whichever front end read them.

A front end may use these classes as they are, or subclass them to work out a member on first use.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from ivalue.errors import brief
from ivalue.runtime.lazy import Lazy
from ivalue.types.model import ClassType, MethodSignature, Type

if TYPE_CHECKING:
    from ivalue.ir.graph import Graph
    from ivalue.ir.linking import Linker
    from ivalue.operators.kernel_table import Function
    from ivalue.operators.schemas import Schema
    from ivalue.runtime.boundary import Boundary
    from ivalue.tensors.devices import Device


class Parameter(NamedTuple):
    name: str
    type: Type


class FunctionDefinition:
    """A function, or a method, whose first parameter is its object."""

    def __init__(
        self,
        qualified_name: str,
        parameters: Iterable[Parameter],
        result: Type,
        defaults: Mapping[str, Any] | None = None,
        code: str = "",
    ) -> None:
        self.qualified_name, self.name = qualified_name, qualified_name.rpartition(".")[2]
        self.parameters, self.result = tuple(parameters), result
        self.defaults, self.code = dict(defaults or {}), code

    @property
    def method_signature(self) -> MethodSignature:
        return MethodSignature(self.name, tuple(p.type for p in self.parameters[1:]), self.result)

    def default_text(self, name: str) -> str | None:
        """Return the default of a parameter as a signature shows it, if it has one."""
        return brief(self.defaults[name]) if name in self.defaults else None

    def schema(self, first: int = 0) -> Schema:
        """Return the schema of the parameters from number `first` on."""
        from ivalue.operators.schemas import Schema
        from ivalue.types.schema import Argument, freeze

        arguments = tuple(
            Argument(name, declared, True, freeze(self.defaults[name]))
            if name in self.defaults
            else Argument(name, declared)
            for name, declared in self.parameters[first:]
        )
        return Schema(self.name, "", arguments, (Argument("", self.result),))

    def boundary(self, tensors: str) -> Boundary:
        """Return what turns a call into the inputs of the graph, and its output into the result."""
        from ivalue.runtime.boundary import Boundary

        return Boundary(self.schema(first=1), self.defaults, tensors)


class ClassDefinition:
    """A module, unless `base` names another sort of class or is None for a plain one."""

    base: str | None = "Module"
    pre_hooks: tuple[str, ...] = ()
    hooks: tuple[str, ...] = ()

    def __init__(
        self,
        name: str,
        attributes: Mapping[str, Type],
        parameters: Iterable[str] = (),
        buffers: Iterable[str] = (),
        methods: Mapping[str, FunctionDefinition] | None = None,
    ) -> None:
        self.name, self.class_type, self.attributes = name, ClassType(name), dict(attributes)
        self.parameters, self.buffers = tuple(parameters), tuple(buffers)
        self.methods: Mapping[str, FunctionDefinition] = dict(methods or {})
        """Hooks are among them."""
        self.constants: dict[str, Any] = {}

    @property
    def is_module(self) -> bool:
        return self.base == "Module"

    @Lazy
    def signatures(self) -> list[MethodSignature]:
        return [method.method_signature for method in self.methods.values()]


class Engine(Protocol):
    def function(self, graph: Graph, linker: Linker) -> Function:
        """Return what runs the graph of a method, as `Executor.function` does."""


class Definitions:
    """All the classes and functions of one model, by qualified name."""

    tensors: Literal["numpy", "torch"]
    device: Device
    """Where its weights were loaded, and so where its graphs make tensors."""
    constants: list[Any]
    """What its graphs hold as constants. The runtime replaces those that turn out to be written."""
    stored_bytes = 0
    """The size of its file, which bounds what its state methods may allocate."""
    engine: Engine | None = None
    """What runs its methods in place of the kernels. It is set before the first call."""

    def find_class(self, name: str) -> ClassDefinition | None:
        raise NotImplementedError

    def lower(self, function: FunctionDefinition) -> tuple[Graph, frozenset[str]]:
        """Return a new graph, with each overload resolved, and the unknown names that it calls."""
        raise NotImplementedError

    def class_names(self) -> Iterable[str]:
        """Return the classes among which a call through an interface may choose."""
        return ()

    def find_callee(self, name: str) -> FunctionDefinition | None:
        """Return a function that a graph calls, or a method by its name under its class."""
        owner, _, last = name.rpartition(".")
        definition = self.find_class(owner)
        return None if definition is None else definition.methods.get(last)

    def create(self, name: str) -> Any:
        """Return an instance with no attributes yet, for `prim::CreateObject`."""
        raise NotImplementedError

    def sources(self) -> dict[str, str]:
        """Return the text that defines it, by name. Models with equal texts have the same code."""
        raise NotImplementedError

    def tests_item_types(self) -> bool:
        """Whether some function may test a list or dict with `isinstance`."""
        return False
