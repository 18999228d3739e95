"""How a graph finds the methods, functions and classes that it names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ivalue.errors import ScriptError, describe
from ivalue.ir.graph import Graph
from ivalue.types.model import ClassType, Type
from ivalue.values.class_registry import type_name
from ivalue.values.objects import Object

ABSENT = "absent"
"""The attribute that names the unknown operator which a node stands in for."""
AUTOGRAD_CALLS = ("aten::grad", "aten::backward")
AUTOGRAD_MARKS = ("aten::requires_grad_", "aten::detach_", "aten::retain_grad")
"""These change what autograd records, and no element. The first two return their argument."""
Callee = Graph | Callable[..., Any]
"""A graph, or a Python function of the same arguments that the program itself supplied."""


class Linker:
    """Knows no code. Subclass it to compile or inline graphs that call others.

    It is asked only for what a run may reach, and must give the same graph for the same name.
    What it raises surfaces when the call is reached, and it is asked again at the next one.
    """

    def method(self, owner: ClassType, name: str) -> Callee:
        """Return a method, which takes its object as the first argument."""
        raise ScriptError(f"the method {name!r} of {owner.name} is not defined")

    def function(self, name: str) -> Callee:
        """Return the function that a constant of type Function names."""
        raise ScriptError(f"the function {name!r} is not defined")

    def create(self, owner: ClassType) -> Any:
        """Return an instance with no attributes, for `prim::CreateObject`."""
        return Object(owner)

    def class_of(self, instance: Any) -> ClassType:
        """Return the class of an instance, for a call through an interface."""
        if isinstance(instance, Object):
            return instance._class_type
        if isinstance(instance, int | float | str | list | tuple | dict | None):
            raise ScriptError(f"expected an object, got {describe(instance)}")
        return ClassType(type_name(type(instance)))

    def tests_item_types(self) -> bool:
        """Whether some graph that it knows may test a list or dict with `isinstance`."""
        return False

    def calls_autograd(self, graph: Graph) -> bool:
        """Whether a run of a graph may ask for gradients."""
        return any(node.kind in AUTOGRAD_CALLS for node in graph.walk())

    def implements(self, owner: ClassType, interface: Type) -> bool:
        """Whether a class has the methods of an interface."""
        return True
