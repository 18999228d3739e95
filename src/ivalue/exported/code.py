"""The classes of an exported model: a tree of modules that hold its weights, with one method."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from ivalue import limits
from ivalue.errors import FormatError, brief
from ivalue.exported.origins import modules_in
from ivalue.formats.pt2.fields import Json, graphs_in, well_formed
from ivalue.formats.pt2.versions import upgraded
from ivalue.runtime.code import ModelCode
from ivalue.runtime.definitions import ClassDefinition, FunctionDefinition, Parameter
from ivalue.runtime.lazy import Lazy
from ivalue.stored import stable_name
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.model import ClassType, Type

if TYPE_CHECKING:
    from ivalue.exported.signature import Signature
    from ivalue.ir.graph import Graph
    from ivalue.runtime.boundary import Boundary

Role = Literal["parameter", "buffer", "transient", "constant", "subclass", "object"]
"""A transient is a buffer that the state dict leaves out. The last two are no plain
tensors, and a subclass is in the state dict."""

_ANY_MODULE = ("torch", "nn", "modules", "module", "Module")


class ExportedClass(ClassDefinition):
    transients: tuple[str, ...] = ()


class Forward(FunctionDefinition):
    """Its parameters are those of the caller. The graph takes their leaves."""

    def __init__(self, code: ExportedCode, owner: str) -> None:
        self._code, self._owner = code, ClassType(owner)
        self.qualified_name, self.name, self.defaults = f"{owner}.forward", "forward", {}

    @Lazy
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        signature = self._code.signature
        leaves = (each.type for each in signature.inputs)
        types = (tree.type(leaves) for tree in signature.arguments.children)
        return Parameter("self", self._owner), *map(Parameter, signature.names, types)

    @Lazy
    def result(self) -> Type:  # type: ignore[override]
        signature = self._code.signature
        return signature.result.type(iter(signature.result_types))

    @Lazy
    def code(self) -> str:  # type: ignore[override]
        from ivalue.exported.listing import listing

        with well_formed("the program"):
            return listing(self._code.document, self._code.signature)

    def boundary(self, tensors: str) -> Boundary:
        from ivalue.exported.boundary import ProgramBoundary

        with well_formed("the program"):
            return ProgramBoundary(self._code.signature, tensors)


@stable_name()
class ExportedCode(ModelCode):
    """One program. `fault` says why its JSON cannot be read, if that is known already."""

    def __init__(
        self,
        text: bytes,
        fault: str,
        roles: Mapping[str, Role],
        tensors: Literal["numpy", "torch"],
        device: Device,
        document: Json | None = None,
    ) -> None:
        self.text, self.fault, self.roles = text, fault, roles
        self.tensors, self.device, self.constants = tensors, device, []
        self.example_inputs: Any = None
        self._document = document
        self._classes: dict[str, ExportedClass] = {}
        self.root = self._define(_tree_of(roles), "", self._class_names())
        self.forward = Forward(self, self.root.name)
        self.root.methods = {"forward": self.forward}

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.text, self.fault, self.roles, self.tensors, self.device
        return (
            ExportedCode,
            arguments,
            {"example_inputs": self.example_inputs, "engine": self.engine},
        )

    @property
    def document(self) -> Json:
        """The JSON in the newest schema, which must not be edited."""
        if self.fault:
            raise FormatError(f"the graph of this model cannot be read: {self.fault}")
        if self._document is None:
            self._document = upgraded(json.loads(self.text))[0]
        return self._document

    @Lazy
    def signature(self) -> Signature:
        from ivalue.exported.signature import Signature

        with well_formed("the program"):
            return Signature(self.document, self.example_inputs)

    @property
    def is_training(self) -> bool:
        """Whether some layer was exported in training mode."""
        with well_formed("the program"):
            return any(
                each["name"] in ("train", "training") and each["arg"].get("as_bool")
                for graph in graphs_in(self.document["graph_module"]["graph"])
                for node in graph["nodes"]
                for each in node["inputs"]
            )

    def _class_names(self) -> dict[str, str]:
        """Return the Python class of each module that some node names, by its dotted name."""
        with suppress(FormatError), well_formed("the program"):
            graphs = graphs_in(self.document["graph_module"]["graph"])
            nodes = [node for graph in graphs for node in graph["nodes"]]
            stacks = dict.fromkeys(node["metadata"].get("nn_module_stack", "") for node in nodes)
            return dict(entry for stack in stacks for entry in modules_in(stack))
        return {}

    def _define(self, tree: dict[str, Any], path: str, classes: dict[str, str]) -> ExportedClass:
        attributes: dict[str, Type] = {}
        for name, held in tree.items():
            if isinstance(held, dict):
                attributes[name] = self._define(held, f"{path}{name}.", classes).class_type
            else:
                attributes[name] = model.ANY if held in ("subclass", "object") else model.TENSOR

        def named(*roles: str) -> tuple[str, ...]:
            return tuple(name for name, held in tree.items() if held in roles)

        # Each module gets a class of its own, named as in a trace.
        *package, last = re.findall(r"\w+", classes.get(path[:-1], "")[:200]) or _ANY_MODULE
        number = [f"___torch_mangle_{len(self._classes)}"] if path else []
        name = ".".join(["__torch__", *package, *number, last])
        parameters, buffers = named("parameter", "subclass"), named("buffer", "transient")
        made = ExportedClass(name, attributes, parameters, buffers)
        made.transients = named("transient")
        self._classes[name] = made
        return made

    def find_class(self, name: str) -> ExportedClass | None:
        return self._classes.get(name)

    def attribute_type(self, owner: Type, name: str) -> Type:
        definition = self.find_class(owner.name) if isinstance(owner, ClassType) else None
        if definition is None or name not in definition.attributes:
            raise FormatError(f"the program reads {brief(name)}, which the archive does not hold")
        return definition.attributes[name]

    def lower(self, function: FunctionDefinition) -> tuple[Graph, frozenset[str]]:
        from ivalue.exported.lowering import lower

        root = self.root.class_type
        return lower(self.document, self.signature, root, self.attribute_type, self.device)

    def sources(self) -> dict[str, str]:
        try:
            return {"forward": self.forward.code}
        except FormatError:
            return {"forward": self.text.decode(errors="replace")}


def _tree_of(roles: Mapping[str, Role]) -> dict[str, Any]:
    """Return nested dicts, one for each module, with the role of each weight in them."""
    root: dict[str, Any] = {}
    for dotted, role in roles.items():
        *modules, last = dotted.split(".")
        limits.current().check("type_depth", len(modules), "the nesting of modules")
        tree = root
        for name in modules:
            if not isinstance(tree := tree.setdefault(name, {}), dict):
                break
        if not isinstance(tree, dict) or last in tree:
            raise FormatError(f"the name {brief(dotted)} is in the way of another weight's")
        tree[last] = role
    return root
