"""The Python functions that a tree of converted modules shares.

They come from the Python back end, one for each method. Only the nodes that touch a module are
written differently: they read, assign and call it as eager code does.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from ivalue.api.torch_nn.symbolic import remember_number, symbolic_kernel
from ivalue.api.torch_nn.ties import Tied, read_own_weights
from ivalue.backends.python.codegen import generate
from ivalue.backends.python.templates import Template, call_of, placeholders
from ivalue.calls.registry import Backend
from ivalue.errors import ScriptError, UsageError, brief, describe
from ivalue.ir.constants import constant_node, constant_value, is_shared, shared_constant_node
from ivalue.ir.graph import Graph
from ivalue.ir.linking import Callee, Linker
from ivalue.ir.nodes import Node
from ivalue.ir.operations import Operation
from ivalue.operators.kernel_table import Function
from ivalue.runtime import weights
from ivalue.runtime.code import ModelCode
from ivalue.runtime.definitions import ClassDefinition, FunctionDefinition
from ivalue.runtime.trace_refusal import outside_of_tracing
from ivalue.stored import stable_name
from ivalue.tensors.devices import Device
from ivalue.types import model

VARIANT = "ivalue.variant"
"""The keyword by which a parent tells `forward` which of its variants to run."""
FORWARDS = re.compile(r"forward(?:__)?[0-9]*")
"""A trace has a `forward1` for a second call, and a script a `forward__0` for an overload."""
RESERVED = frozenset(dir(torch.nn.Module())) - {"training", "forward"} | {
    "_code",
    "_definition",
    "_methods",
    "_weight_names",
}
"""The names that a module has of itself."""
PRIVATE = frozenset(name for name in RESERVED if name[0] == "_")
"""Those that no plain attribute may hide. The others it may, as `self.type = "a"` does."""


class Variant(NamedTuple):
    name: str
    extras: tuple[Any, ...]
    """Sizes and weights from outside the module, which are no part of the call that hooks see."""


class PartialForward(FunctionDefinition):
    """A `forward` that was cut out of a larger graph. Its graph ends with some more inputs."""

    extra_count = 0


@stable_name()
class TorchCode:
    """A model's code with its own copy of the constants, for one device."""

    def __init__(self, source: ModelCode, tied: Tied, constants: list[Any], device: Device) -> None:
        self.source, self.tied, self.constants, self.device = source, tied, constants, device
        self.eager, self.symbolic = _Functions(self, False), _Functions(self, True)
        self._applied: tuple[object, TorchCode] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchCode, (self.source, self.tied, self.constants, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> TorchCode:
        return TorchCode(self.source, self.tied, copy.deepcopy(self.constants, memo), self.device)

    def applied(self, move: Callable[[Any], Any]) -> TorchCode:
        """Return the code for a module after `Module._apply(move)`, the same for all submodules."""
        if self._applied is None or self._applied[0] is not move:
            constants = [move(it) if _is_weight(it) else it for it in self.constants]
            device = Device(move(torch.empty(0, device=str(self.device))).device)
            if device == self.device and all(map(lambda a, b: a is b, constants, self.constants)):
                return self
            self._applied = move, TorchCode(self.source, self.tied, constants, device)
        return self._applied[1]


def _is_weight(constant: Any) -> bool:
    if not isinstance(constant, torch.Tensor):
        return False
    return bool(constant.ndim) or constant.dtype not in (torch.float64, torch.int64)


class _Functions:
    """The callees of the back end, either for running or for being traced with symbolic sizes."""

    tensors: Backend = "torch"

    def __init__(self, code: TorchCode, is_symbolic: bool) -> None:
        self._code, self._is_symbolic = code, is_symbolic
        self._attributes: dict[object, str] = {}
        self.linker: Linker = code.source.linker
        self.notes_item_types = code.source.tests_item_types()

    def operator(self, operation: Operation) -> Function:
        return symbolic_kernel(operation) if self._is_symbolic else operation.kernel.run

    def helper(self, function: Function) -> Function:
        return function

    def callable(self, callee: Callee) -> Function:
        return self.function(callee) if isinstance(callee, Graph) else callee

    def function(self, subject: FunctionDefinition | Graph | str) -> Function:
        """Return the function of a method, a graph or a function's name."""
        function: Function = getattr(self, self._attribute_for(subject))
        return function

    def _attribute_for(self, subject: FunctionDefinition | Graph | str) -> str:
        if subject not in self._attributes:
            with outside_of_tracing():
                setattr(self, name := f"_function{len(vars(self))}", self._generate(subject))
                self._attributes[subject] = name
        return self._attributes[subject]

    # `torch.compile` must run this, not trace it, and can then only take a name for its result.
    # The decorator that sets this would import the compiler.
    vars(_attribute_for)["_dynamo_marked_constant"] = True

    def _generate(self, subject: FunctionDefinition | Graph | str) -> Function:
        if isinstance(subject, FunctionDefinition):
            graph: Callee = self._code.source.linker.graph(subject)
        else:
            graph = self.linker.function(subject) if isinstance(subject, str) else subject
        assert isinstance(graph, Graph)
        graph.verify()
        graph = graph.clone()
        self._place_constants(graph)
        if self._code.tied:
            read_own_weights(graph, subject, self._code.source, self._code.tied)
        templates = {node: it for node in graph.walk() if (it := self._template(node))}
        return generate(graph, self, templates)

    def _place_constants(self, graph: Graph) -> None:
        code = self._code
        originals = map(id, weights.contents(code.source.constants)[1:])
        own = weights.substitution(dict(zip(originals, code.constants, strict=True)))
        for node in graph.find_all("prim::Constant"):
            payload = constant_value(node.output)
            if isinstance(payload, Device):
                if payload == code.source.device != code.device:
                    moved = shared_constant_node(code.device, node.output.type).insert_before(node)
                    for user, offset in node.output.uses:
                        if any(it.type is model.TENSOR for it in user.outputs):
                            user.replace_input(offset, moved.output)
            elif type(payload) not in (int, float, bool, str, type(None)):
                self._replace(node, own(payload))

    def _replace(self, node: Node, payload: Any) -> None:
        if not any(isinstance(it, torch.Tensor) for it in weights.contents(payload)):
            return
        if isinstance(payload, torch.Tensor) and payload.is_cpu and not payload.ndim:
            remember_number(payload, payload.item())
        make = shared_constant_node if is_shared(node) else constant_node
        node.replace_all_uses_with(make(payload, node.output.type).insert_before(node))
        node.destroy()

    def _module_class(self, node: Node) -> ClassDefinition | None:
        owner = node.input(0).type
        if not isinstance(owner, model.ClassType):
            return None
        definition = self._code.source.find_class(owner.name)
        return definition if definition is not None and definition.is_module else None

    def _template(self, node: Node) -> Template | None:
        count = len(node.inputs)
        if node.kind == "prim::CallFunction":
            call = f"{{h[0]}}({{h[1]}})({placeholders(count, 1)})"
            return Template(call, (self.function, constant_value(node.input(0))))
        if node.kind == "prim::ModuleContainerIndex":
            return call_of(child_at, 2)
        if node.kind not in ("prim::GetAttr", "prim::SetAttr", "prim::CallMethod"):
            return None
        definition, name = self._module_class(node), node.attribute("name")
        is_interface = isinstance(node.input(0).type, model.InterfaceType)
        if definition is None and not (is_interface and node.kind == "prim::CallMethod"):
            return None
        if name in PRIVATE:
            raise ScriptError(f"a torch module needs the name {brief(name)} for itself")
        if node.kind == "prim::GetAttr":
            return Template("{h[0]}({0}, {h[1]})", (_read, name))
        if node.kind == "prim::SetAttr":
            return Template("{h[0]}({0}, {h[1]}, {1})", (_assign, name), is_statement=True)
        method = definition.methods.get(name) if definition else None
        extras = method.extra_count if isinstance(method, PartialForward) else 0
        is_tuple = isinstance(node.output.type, model.TupleType)
        return call_of(partial(self._call, name, count - 1 - extras, is_tuple), count)

    def _call(self, name: str, count: int, gives_tuple: bool, callee: Any, *values: Any) -> Any:
        if not isinstance(callee, torch.nn.Module):
            method = self.linker.method(self.linker.class_of(callee), name)
            return self.callable(method)(callee, *values)
        definition = getattr(type(callee), "_definition", None)
        is_forward = name == "forward" or FORWARDS.fullmatch(name) is not None
        if isinstance(definition, ClassDefinition) and name in definition.methods:
            if not is_forward:
                return method_of(callee, name)(*values)
            # The graph of the parent calls the archive's own hooks.
            has_hooks = definition.pre_hooks or definition.hooks
            if name == "forward" and count == len(values) and not has_hooks:
                return callee(*values)
            variant = {VARIANT: Variant(name, values[count:])}
            return torch.nn.Module.__call__(callee, *values[:count], **variant)
        result = (callee if is_forward else method_of(callee, name))(*values[:count])
        if gives_tuple and not isinstance(result, tuple):
            raise UsageError(f"expected {type(callee).__name__} to give a tuple, as the model did")
        return result


def method_of(module: Any, name: str) -> Any:
    """Return a method that the model calls. That is never one of `torch.nn.Module` itself."""
    if name in RESERVED or name[-2:] == "__":
        return partial(getattr(module, "_methods", {})[name], module)
    return getattr(module, name)


def _checked(module: Any) -> Any:
    if not isinstance(module, torch.nn.Module):
        raise ScriptError(f"expected a module, got {describe(module)}")
    return module


def _read(module: Any, name: str) -> Any:
    return getattr(module if isinstance(module, torch.nn.Module) else _checked(module), name)


def _assign(module: Any, name: str, value: Any) -> None:
    if name in _checked(module)._parameters and not isinstance(value, torch.nn.Parameter | None):
        module._parameters[name] = value  # TorchScript allows it
    elif isinstance(value, torch.nn.Parameter) and name in vars(module):
        vars(module)[name] = value  # it would become a parameter of its own
    elif isinstance(value, torch.nn.Parameter) and name in module._buffers:
        module._buffers[name] = value
    else:
        setattr(module, name, value)


def child_at(container: Any, key: int | str) -> Any:
    """Return a submodule of a list or dict of modules."""
    children = _checked(container)._modules
    return children[key] if isinstance(key, str) else list(children.values())[key]
