"""Give the submodules of an exported model their parts of its one graph.

Each node says which modules were being called. A run of nodes inside one call becomes a method
of that module, which takes the tensors that the run reads and returns those that are read later.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby, takewhile
from typing import Any

from ivalue import limits
from ivalue.api.torch_nn.shared_functions import RESERVED, PartialForward
from ivalue.exported.code import ExportedClass, ExportedCode
from ivalue.exported.origins import ModuleCall, Origin, calls_in
from ivalue.ir.constants import is_constant
from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Node, Value
from ivalue.runtime.code import ModelCode
from ivalue.runtime.definitions import FunctionDefinition, Parameter
from ivalue.stored import stable_name
from ivalue.types import model
from ivalue.types.model import ClassType, TupleType

Path = tuple[str, ...]
Step = tuple[Node, Sequence[ModuleCall]]
_ARITHMETIC = ("aten::add", "aten::sub", "aten::mul", "aten::floordiv", "aten::remainder")
_MOST_REPEATED = 32
_ADDED_BY_EXPORT = "_empty_nn_module_stack"


@stable_name()
class NestedCode(ModelCode):
    """`ties` lists, for each weight that has several, all its dotted names."""

    def __init__(self, flat: ExportedCode, ties: list[list[Path]]) -> None:
        self._flat, self._ties = flat, ties
        self.tensors, self.constants, self.device = flat.tensors, [], flat.device
        self.signature, self.is_training = flat.signature, flat.is_training
        self.classes: dict[Path, ExportedClass] = {}
        self.graphs: dict[FunctionDefinition, Graph] = {}
        self._by_name: dict[str, ExportedClass] = {}
        self._adopt((), flat.root)
        self.aliases = {path: paths for paths in ties for path in paths}
        whole, self._absent = flat.lower(flat.forward)
        self.attributes: dict[Value, Path] = {whole.inputs[0]: ()}
        """What each read of a weight or a submodule gives."""
        self.arithmetic: dict[Node, int] = {}
        """The nodes that each part repeats, with how many nodes that takes."""
        part = _Part(self, ())
        part.values.update((it, part.graph.add_input(it.type, it.name)) for it in whole.inputs[1:])
        part.fill(self._steps(whole))
        part.graph.add_output(part.value(whole.outputs[0]))
        self.classes[()].methods = {"forward": flat.forward}
        self.graphs[flat.forward] = part.graph

    def __reduce__(self) -> tuple[Any, ...]:
        return NestedCode, (self._flat, self._ties)

    def find_class(self, name: str) -> ExportedClass | None:
        return self._by_name.get(name)

    def lower(self, function: FunctionDefinition) -> tuple[Graph, frozenset[str]]:
        return self.graphs[function], self._absent

    def _adopt(self, path: Path, flat: ExportedClass) -> None:
        made = ExportedClass(flat.name, flat.attributes, flat.parameters, flat.buffers)
        made.transients = flat.transients
        self.classes[path] = self._by_name[made.name] = made
        for name, declared in flat.attributes.items():
            if isinstance(declared, ClassType) and (child := self._flat.find_class(declared.name)):
                self._adopt((*path, name), child)

    def _has_module(self, path: Path, class_name: str) -> bool:
        """Add the module if it has no weights, and so is not there yet."""
        if path not in self.classes:
            limits.current().check("type_depth", len(path), "the nesting of modules")
            if path[-1] in RESERVED or not self._has_module(path[:-1], "Module"):
                return False
            parent = self.classes[path[:-1]]
            if path[-1] in parent.attributes:
                return False
            *package, last = re.findall(r"\w+", class_name[:200]) or ["Module"]
            name = ".".join(["__torch__", *package, f"___torch_mangle_{len(self.classes)}", last])
            made = self.classes[path] = self._by_name[name] = ExportedClass(name, {})
            parent.attributes[path[-1]] = made.class_type
        return True

    def _steps(self, whole: Graph) -> list[Step]:
        """Return the nodes that compute, each with the calls that it lies in."""
        for node in whole.walk():
            if node.kind == "prim::GetAttr" and node.input(0) in self.attributes:
                path = *self.attributes[node.input(0)], node.attribute("name")
                self.attributes[node.output] = path
        steps: list[Step] = []
        calls_of, before = cache(self._calls), list[ModuleCall]()
        waiting: list[Node] = []
        for node in whole.nodes():
            if node.kind == "prim::Constant" or any(it in self.attributes for it in node.outputs):
                continue
            if self._is_arithmetic(node):
                continue
            stack = node.location.module_stack if isinstance(node.location, Origin) else ""
            if (calls := calls_of(stack)) is None:
                waiting.append(node)
                continue
            # A node that a pass added lies in the calls that both its neighbours lie in.
            common = [
                it
                for it, _ in takewhile(lambda it: it[0] == it[1], zip(before, calls, strict=False))
            ]
            steps += [*((it, common) for it in waiting), (node, calls)]
            waiting, before = [], calls
        return steps + [(it, ()) for it in waiting]

    def _is_arithmetic(self, node: Node) -> bool:
        """Note a step in working out a size. Export lets later modules reuse it; we repeat it."""
        if node.kind not in _ARITHMETIC or any(it.type is not model.INT for it in node.inputs):
            return False
        weight = 1 + sum(self.arithmetic.get(it.node, 0) for it in node.inputs)
        if weight <= _MOST_REPEATED:
            self.arithmetic[node] = weight
        return node in self.arithmetic

    def users(self, value: Value) -> Iterator[Node]:
        """Yield the nodes that read a value, or a size that is worked out from it."""
        for user, _ in value.uses:
            yield from self.users(user.output) if user in self.arithmetic else [user]

    def _calls(self, stack: str) -> list[ModuleCall] | None:
        if not stack or stack.startswith(_ADDED_BY_EXPORT):
            return None
        return [
            it for it in calls_in(stack) if it.path and self._has_module(it.path, it.class_name)
        ]


class _Part:
    """The graph of one call of a module, while it is being filled."""

    def __init__(self, code: NestedCode, path: Path) -> None:
        self._code, self._path, self.graph = code, path, Graph()
        self._members = {path: self.graph.add_input(code.classes[path].class_type, "self")}
        self.values: dict[Value, Value] = {}
        """What stands here for the values of the whole graph."""
        self.outer: list[Value | Path] = []
        """What the caller must pass, in the order of the inputs."""

    def _take(self, outer: Value | Path, type: model.Type) -> Value:
        self.outer.append(outer)
        return self.graph.add_input(type)

    def value(self, original: Value | Path) -> Value:
        if not isinstance(original, Value):
            return self._member(original)
        if original in self._code.attributes:
            return self._member(self._code.attributes[original])
        if original not in self.values:
            if is_constant(original) or original.node in self._code.arithmetic:
                self.values.update((it, self.value(it)) for it in original.node.inputs)
                self.graph.append(original.node.clone(self.values))
            else:
                self.values[original] = self._take(original, original.type)
        return self.values[original]

    def _member(self, path: Path) -> Value:
        depth = len(self._path)
        names = (path, *self._code.aliases.get(path, ()))
        path = next((it for it in names if it[:depth] == self._path), path)
        if path not in self._members:
            declared = self._code.classes[path[:-1]].attributes[path[-1]]
            if path[:depth] != self._path:
                self._members[path] = self._take(path, declared)
            else:
                owner = self._member(path[:-1])
                node = self.graph.add("prim::GetAttr", [owner], [declared], {"name": path[-1]})
                self._members[path] = node.output
        return self._members[path]

    def fill(self, steps: list[Step]) -> None:
        limits.current().check("type_depth", max((len(it[1]) for it in steps), default=0), "calls")
        for call, run in groupby(steps, lambda step: step[1][0] if step[1] else None):
            if call is not None:
                self._call(call.path, [(node, calls[1:]) for node, calls in run])
                continue
            for node, _ in run:
                made = {it for inner in _within(node) for it in _defined_by(inner)}
                for inner in _within(node):
                    for read in _read_by(inner):
                        if read not in made:
                            self.values[read] = self.value(read)
                self.graph.append(node.clone(self.values))

    def _call(self, path: Path, steps: list[Step]) -> None:
        part = _Part(self._code, path)
        part.fill(steps)
        inside = {inner for node, _ in steps for inner in _within(node)}
        inside |= {block.return_node for node in inside for block in node.blocks}
        made = [value for node, _ in steps for value in node.outputs]
        results = [it for it in made if not inside.issuperset(self._code.users(it))]
        method, outer = part.finish(results)
        operands = [self._member(path), *map(self.value, outer)]
        node = self.graph.add("prim::CallMethod", operands, [method.result], {"name": method.name})
        if len(results) > 1:
            node = self.graph.add("prim::TupleUnpack", node.outputs, [it.type for it in results])
        self.values.update(zip(results, node.outputs, strict=False))

    def finish(self, results: list[Value]) -> tuple[PartialForward, list[Value | Path]]:
        """Make the graph a method. Return that, and what to pass: tensors first, then extras."""
        graph, values = Graph(), {}
        groups = defaultdict(list)
        for outer, inner in zip(self.outer, self.graph.inputs[1:], strict=True):
            groups[isinstance(outer, Value) and outer.type is model.TENSOR].append((outer, inner))
        passed = groups[True] + groups[False]
        for inner in self.graph.inputs[0], *(inner for _, inner in passed):
            values[inner] = graph.add_input(inner.type)
        for node in self.graph.nodes():
            graph.append(node.clone(values))
        outputs = [values[self.values[it]] for it in results]
        if len(outputs) != 1:
            result = TupleType([it.type for it in outputs])
            outputs = [graph.add("prim::TupleConstruct", outputs, [result]).output]
        graph.add_output(outputs[0])
        owner = self._code.classes[self._path]
        name = f"forward{len(owner.methods) or ''}"
        parameters = [Parameter("self", owner.class_type)]
        parameters += [
            Parameter(f"input{at or ''}", model.TENSOR) for at in range(len(groups[True]))
        ]
        method = PartialForward(f"{owner.name}.{name}", parameters, outputs[0].type)
        method.extra_count = len(groups[False])
        owner.methods[name] = method  # type: ignore[index]
        self._code.graphs[method] = graph
        return method, [outer for outer, _ in passed]


def _within(node: Node) -> list[Node]:
    return [node, *(inner for block in node.blocks for inner in block.walk())]


def _defined_by(node: Node) -> list[Value]:
    return [*node.outputs, *(it for block in node.blocks for it in block.inputs)]


def _read_by(node: Node) -> list[Value]:
    return [*node.inputs, *(it for block in node.blocks for it in block.outputs)]
