"""The graphs of a model and the functions that run them, made as calls come to need them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ivalue.calls.registry import revision, schemas_of
from ivalue.errors import Error, MissingOperatorError, ScriptError, brief
from ivalue.ir.constants import constant_value, is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.linking import AUTOGRAD_CALLS, Callee, Linker
from ivalue.ir.nodes import Node
from ivalue.ir.traversal import reached
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.operators.kernel_table import Function
from ivalue.passes.effects import Effects, Slot, check_dispatch
from ivalue.passes.node_effects import CALLS
from ivalue.runtime import weights
from ivalue.runtime.boundary import Boundary
from ivalue.runtime.definitions import Definitions, FunctionDefinition
from ivalue.runtime.executor import Executor
from ivalue.runtime.packed_methods import packed_method
from ivalue.types.model import CUSTOM_CLASSES, ClassType, InterfaceType, Type
from ivalue.values.class_registry import RegisteredClass, find_by_name
from ivalue.values.collector import collector_paused

_CONTEXT_METHODS: dict[str, str] = {"prim::Enter": "__enter__", "prim::Exit": "__exit__"}
_OF_STORAGE = ("__getstate__", "__setstate__")


def _registrations(name: str) -> int:
    """Count what is known under the name of an operator or custom class."""
    return len(schemas_of(name)) if "::" in name else find_by_name(name) is not None


def _custom_class(name: str) -> RegisteredClass:
    entry = find_by_name(name)
    if entry is None or entry.form != "custom_class":
        short = name.removeprefix(CUSTOM_CLASSES)
        raise MissingOperatorError(
            f"the class {name} is not known; supply it with @ivalue.custom_class({brief(short)})"
        )
    return entry


def _custom_method(class_name: str, name: str) -> Function:
    from ivalue.calls.custom_classes import custom_methods

    if (packed := packed_method(class_name, name)) is not None:
        return packed.run
    entry = _custom_class(class_name)
    if all(signature.name != name for signature in entry.signatures):
        raise MissingOperatorError(f"{class_name} has no method {brief(name)}")
    return custom_methods(entry.cls)[name]


class ModelLinker(Linker):
    """Lowers, analyses and compiles the functions of one model."""

    def __init__(self, code: Definitions) -> None:
        self._code = code
        self.lock = BUILD_LOCK
        self.epoch = 0
        """Grows whenever more attributes turn out to be written, or compiled code is dropped."""
        self.written: set[Slot] = set()
        self.absent: dict[str, int] = {}
        self._revision = revision()
        self._implementers: dict[InterfaceType, list[str]] = {}
        self._boundaries: dict[FunctionDefinition, Boundary] = {}
        self._forget()

    def boundary(self, method: FunctionDefinition) -> Boundary:
        if method not in self._boundaries:
            self._boundaries[method] = method.boundary(self._code.tensors)
        return self._boundaries[method]

    def _forget(self) -> None:
        self._graphs: dict[FunctionDefinition, Graph] = {}
        self._entries: dict[FunctionDefinition, Function] = {}
        self.effects = Effects(self.callees)
        self.executor = Executor(self, self._code.tensors)

    def start_over(self) -> None:
        """Drop the graphs, since what they were made from has changed."""
        with self.lock:
            analysed = list(self._entries)
            self.absent = {}
            self.epoch += 1
            self._forget()
            self.analyse(analysed)

    def notice_registrations(self) -> None:
        """Start over if something that was absent has been supplied since."""
        if any(_registrations(name) != count for name, count in list(self.absent.items())):
            self.start_over()
        if self._revision != revision():  # a __setstate__ may have been waiting for a kernel
            self._revision = revision()
            self.epoch += 1

    def graph(self, function: FunctionDefinition) -> Graph:
        """Return the one graph of a function, which must not be edited."""
        with self.lock:
            if function not in self._graphs:
                self._graphs[function], absent = self._code.lower(function)
                self.absent.update((name, _registrations(name)) for name in absent)
            return self._graphs[function]

    def entry(self, function: FunctionDefinition) -> Function:
        """Return the compiled form of a function. Attributes in `written` must be writable."""
        self.notice_registrations()
        if (compiled := self._entries.get(function)) is None:
            with self.lock:
                self.graph(function)
                self.analyse([function])
                graph, engine = self.graph(function), self._code.engine
                if engine is None or function.name in _OF_STORAGE:
                    compiled = self._entries[function] = self.executor.function(graph)
                else:
                    compiled = self._entries[function] = engine.function(graph, self)
        return compiled

    def plain_entry(self, function: FunctionDefinition) -> Function:
        """Return a compiled form that shares nothing with any other, and assumes nothing."""
        return Executor(self, self._code.tensors, optimize=False).function(self.graph(function))

    def analyse(self, functions: Iterable[FunctionDefinition]) -> None:
        """Add what some functions may do to `effects` and `written`."""
        with self.lock, collector_paused():
            functions = list(functions)
            for graph in self.graphs_of(functions):
                self.effects.add(graph)
            slots, constants = self.effects.written()
            if not slots <= self.written:
                self.written = self.written | slots
                self.epoch += 1
            table = self._code.constants
            aliases = weights.with_aliases(constants, weights.contents(table)) if constants else []
            if any(map(weights.is_frozen, aliases)):
                table[:] = weights.substitution(weights.copies_of(aliases))(table)
                self.start_over()
                self.analyse(functions)

    def state_of(self, methods: Iterable[FunctionDefinition]) -> set[Slot]:
        """Return the attributes that some methods, or those analysed before, may change."""
        self.analyse(methods)
        return self.written | self.effects.assigned

    def graphs_of(self, functions: Iterable[FunctionDefinition | None]) -> Iterator[Graph]:
        """Yield the graphs of those that can be lowered. The others raise if they are called."""
        for function in filter(None, functions):
            with suppress(Error):
                yield self.graph(function)

    def callees(self, node: Node) -> Iterable[Graph]:
        """Return the graphs that a node may call."""
        if node.has_attribute("Subgraph"):
            return [node.attribute("Subgraph")]
        if not node.inputs:
            return ()
        subject = node.inputs[0]
        if node.kind == "prim::CallFunction":
            is_named = is_constant(subject)
            return self.graphs_of(
                [self._code.find_callee(constant_value(subject))] if is_named else []
            )
        name, owner = _CONTEXT_METHODS.get(node.kind) or node.attribute("name"), subject.type
        owners = [owner.name] if isinstance(owner, ClassType) else []
        if isinstance(owner, InterfaceType):
            if owner not in self._implementers:
                classes = list(map(ClassType, self._code.class_names()))
                check_dispatch((len(self._implementers) + 1) * len(classes))
                self._implementers[owner] = [c.name for c in classes if self.implements(c, owner)]
            owners = self._implementers[owner]
        return self.graphs_of(self._code.find_callee(f"{each}.{name}") for each in owners)

    def calls_autograd(self, graph: Graph) -> bool:
        if not any(name.startswith(AUTOGRAD_CALLS) for name in self.effects.overloads):
            return False
        return any(map(super().calls_autograd, self.reached_from(graph)))

    def reached_from(self, graph: Graph) -> list[Graph]:
        """Return a graph and all that it may call."""

        def called(caller: Graph) -> Iterator[Graph]:
            calls = (it for it in caller.walk() if it.kind in CALLS or it.has_attribute("Subgraph"))
            return (callee for call in calls for callee in self.callees(call))

        return list(reached([graph], called))

    def method(self, owner: ClassType, name: str) -> Callee:
        if owner.name.startswith(CUSTOM_CLASSES):
            return _custom_method(owner.name, name)
        definition = self._code.find_class(owner.name)
        if definition is None or name not in definition.methods:
            return super().method(owner, name)
        return self.graph(definition.methods[name])

    def function(self, name: str) -> Callee:
        function = self._code.find_callee(name)
        return super().function(name) if function is None else self.graph(function)

    def create(self, owner: ClassType) -> Any:
        if owner.name.startswith(CUSTOM_CLASSES):
            cls: Any = _custom_class(owner.name).cls
            return cls.__new__(cls)
        definition = self._code.find_class(owner.name)
        if definition is None or definition.base is not None:
            raise ScriptError(f"{owner.name} is not a class that can be constructed")
        return self._code.create(owner.name)

    def tests_item_types(self) -> bool:
        return self._code.tests_item_types()

    def implements(self, owner: ClassType, interface: Type) -> bool:
        definition = self._code.find_class(owner.name)
        if definition is None or definition.base not in (None, "Module"):
            return False
        return isinstance(interface, InterfaceType) and interface.is_implemented_by(
            definition.signatures
        )
