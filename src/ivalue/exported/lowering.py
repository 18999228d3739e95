"""Lower the JSON of a program to a graph that reads its weights from a tree of modules.

The graph takes the root module, and then each leaf of the arguments that is no constant. It
writes changed buffers and arguments in place, and returns the leaves of the result.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any

from ivalue import limits
from ivalue.calls.registry import all_schemas_of, find_schema
from ivalue.errors import BindError, FormatError, brief
from ivalue.exported.arguments import LISTS, UNIONS, names_in, names_read
from ivalue.exported.composites import COMPOSITES, RESHAPE, call_composite
from ivalue.exported.emitter import Emitter, Operand, type_of
from ivalue.exported.higher_order import LOWERINGS, Body, in_autocast
from ivalue.exported.origins import Origin
from ivalue.exported.recomposing import recomposed
from ivalue.exported.signature import (
    PLAIN,
    WEIGHT_KINDS,
    Signature,
    is_returned,
    name_of,
    plain_value,
    type_of as declared_type,
)
from ivalue.exported.targets import HIGHER_ORDER, NUMBER_FUNCTIONS, overload_of
from ivalue.exported.vmap import with_vmap_bodies
from ivalue.formats.pt2 import fields
from ivalue.formats.pt2.fields import Json, choice, expect, member_of
from ivalue.ir.graph import Graph
from ivalue.ir.linking import ABSENT
from ivalue.ir.nodes import Value
from ivalue.ir.verifier import verify
from ivalue.operators.op_info import op_info
from ivalue.operators.schema_table import operator_name
from ivalue.operators.schemas import Schema
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import ClassType, ListType, TupleType, Type
from ivalue.values.collector import collector_paused

Scope = MutableMapping[str, Operand]
_ENUMS: dict[str, Any] = {
    "as_scalar_type": fields.DTYPES,
    "as_layout": fields.LAYOUTS,
    "as_memory_format": fields.MEMORY_FORMATS,
}
_ON_BOOLS = ("aten::__and__", "aten::__or__", "aten::__not__")
# Eager autocast reaches the products inside these, which a graph has as one node.
_WITH_PRODUCTS = ("aten::einsum", "aten::tensordot", "aten::lstm", "aten::linalg_matmul")


class _MissingError(Exception):
    """A node calls something that is not known. It raises only if it is reached.

    Without a `problem`, `name` is an operator, whose own node says how to supply it.
    """

    def __init__(self, name: str, problem: str) -> None:
        self.name, self.problem = name, problem


@collector_paused()
def lower(
    document: Json,
    signature: Signature,
    root: ClassType,
    attribute_type: Callable[[Type, str], Type],
    device: Device,
) -> tuple[Graph, frozenset[str]]:
    """Return the graph, for weights on `device`, and the names in it that are not known."""
    with fields.well_formed("the program"):
        lowering = _Lowering(document["graph_module"], device)
        lowering.whole(signature, root, attribute_type)
    verify(lowering.graph)
    return lowering.graph, frozenset(lowering.absent)


class _Lowering(Emitter):
    def __init__(self, module: Json, device: Device) -> None:
        super().__init__()
        self.absent: set[str] = set()
        self._module, self._device = module, device
        graph = module["graph"]
        inputs = (graph["tensor_values"].get(name_of(it)) for it in graph["inputs"])
        kinds = {it["device"]["type"] for it in inputs if it} - {"cpu"}
        self._home = min(kinds, default="cpu")
        """The kind of device that the program was exported on."""
        nodes = [node for each in fields.graphs_in(graph) for node in each["nodes"]]
        self._most_nodes = 8 * len(nodes) + limits.current().repeats // 10
        schemas = map(find_schema, filter(None, map(overload_of, {it["target"] for it in nodes})))
        self._is_functional = not any(it is None or it.is_mutable for it in schemas)
        self._has_autocast = self._is_in_autocast = False

    def whole(
        self, signature: Signature, root: ClassType, attribute_type: Callable[[Type, str], Type]
    ) -> None:
        graph, specs = self._module["graph"], self._module["signature"]
        attributes: dict[tuple[str, ...], Value] = {(): self.graph.add_input(root, "self")}
        scope: Scope = {
            each.name: self.graph.add_input(each.type, each.name)
            for each in signature.inputs
            if each.name is not None
        }

        def attribute(path: tuple[str, ...]) -> Value:
            if path not in attributes:
                owner = attribute(path[:-1])
                held = attribute_type(owner.type, path[-1])
                attributes[path] = self.add("prim::GetAttr", [owner], [held], name=path[-1]).output
            return attributes[path]

        for spec in specs["input_specs"]:
            kind, held = choice(spec)
            if kind in WEIGHT_KINDS:
                name = held[f"{kind}_name"]
                scope[held["arg"]["name"]] = weight = attribute(tuple(name.split(".")))
                if kind != "custom_obj" and weight.type is not model.TENSOR:
                    raise FormatError(
                        f"the weight {brief(name)} is a tensor subclass, whose operators are "
                        "Python code that the archive does not hold"
                    )
            elif kind == "token":
                scope[held["arg"]["name"]] = None
        given, returned = dict(scope), []
        outputs = self._run(graph, scope, 0)
        self.location = None
        for spec, output in zip(specs["output_specs"], outputs, strict=True):
            kind, held = choice(spec)
            if is_returned(spec):
                returned.append(self.value(output))
            elif kind == "user_input_mutation":
                self.call("aten::copy_", given[held["user_input_name"]], output)
            elif kind.endswith("_mutation"):
                name = held[kind.replace("mutation", "name")]
                self.call("aten::copy_", attribute(tuple(name.split("."))), output)
            elif kind != "token":
                raise FormatError(f"the program has an output of the kind {brief(kind)}")
        if signature.result.kind:
            types = TupleType([value.type for value in returned])
            returned = [self.add("prim::TupleConstruct", returned, [types]).output]
        self.graph.add_output(*returned)
        if self._has_autocast:
            from ivalue.passes.autocast import EAGER_CPU, Mode, insert_casts

            rules = EAGER_CPU._replace(reduced=EAGER_CPU.reduced.union(_WITH_PRODUCTS))
            insert_casts(self.graph, rules, Mode(), may_use_cuda=self._device.type == "cuda")

    def _run(self, graph: Json, scope: Scope, depth: int) -> list[Operand]:
        """Lower the nodes of a graph whose inputs are in `scope`, and return its outputs."""
        limits.current().check("type_depth", depth, "the nesting of graphs")
        # The test of a loop is lowered twice, so loops inside tests would double at each level.
        self._most_nodes -= len(graph["nodes"])
        if self._most_nodes < 0:
            raise limits.current().exceeded("repeats", "the size of the graph")
        if self._is_functional and not self._is_in_autocast:
            graph = recomposed(graph)
        used = names_read(graph["nodes"]) | names_in(graph["outputs"])
        for node in with_vmap_bodies(graph):
            texts = map(node.get("metadata", {}).get, ("stack_trace", "nn_module_stack"))
            trace, modules = (expect(text or "", str) for text in texts)
            self.location = Origin(str(node.get("name") or node["target"]), trace, modules)
            operands = [
                (it["name"], self._operand(it["arg"], scope, depth)) for it in node["inputs"]
            ]
            try:
                self._bind(node["outputs"], self._node(node, operands, used), scope, graph)
            except _MissingError as missing:
                self._raise_instead(missing, node["outputs"], scope)
            except BindError as error:
                problem = f"{error}\n  in a call of {node['target'][:200]}"
                self._raise_instead(_MissingError(node["target"], problem), node["outputs"], scope)
        return [self._operand(output, scope, depth) for output in graph["outputs"]]

    def _operand(self, argument: Json, scope: Scope, depth: int) -> Operand:
        kind, held = choice(argument)
        if kind in ("as_tensor", "as_custom_obj"):
            return scope[held["name"]]
        if kind in PLAIN:
            return plain_value(kind, held)
        if kind in LISTS:
            return [self._operand({LISTS[kind]: it}, scope, depth) for it in expect(held, list)]
        if kind in UNIONS:
            return (
                scope[held["as_name"]] if "as_name" in held else self._operand(held, scope, depth)
            )
        if kind in _ENUMS:
            return member_of(_ENUMS[kind], held, kind[3:].replace("_", " ")).code
        match kind:
            case "as_device":  # a program from an accelerator may mean the CPU when it says so
                device = fields.device_of(held)
                return self._device if device.type == self._home else self._other_device(device)
            case "as_complex":
                return complex(float(held["real"]), float(held["imag"]))
            case "as_graph":
                results = list(map(declared_type, held["graph"]["outputs"]))
                return Body(partial(self._run_nested, held["graph"], scope, depth + 1), results)
            case "as_operator":
                return partial(self._call_operand, expect(held, str))
            case "as_string_to_argument":
                return {name: self._operand(it, scope, depth) for name, it in held.items()}
        raise FormatError(f"a node has an argument of the kind {brief(kind)}")

    def _other_device(self, device: Device) -> Device:
        return device if device.type in ("cpu", "meta") else self._device

    def _run_nested(
        self, graph: Json, outer: Scope, depth: int, operands: Sequence[Operand]
    ) -> list[Operand]:
        pairs = zip(map(name_of, graph["inputs"]), operands, strict=True)
        location, given = self.location, {name: it for name, it in pairs if name is not None}
        outputs = self._run(graph, ChainMap(given, outer), depth)
        self.location = location
        return outputs

    def _node(
        self, node: Json, operands: list[tuple[str, Operand]], used: set[str]
    ) -> Sequence[Operand]:
        target = expect(node["target"], str)
        if (overload := overload_of(target)) is not None:
            wanted = [at for at, it in enumerate(node["outputs"]) if names_in([it]) & used]
            return self._operator(overload, operands, wanted)
        if target in NUMBER_FUNCTIONS:
            return [self._on_numbers(NUMBER_FUNCTIONS[target], [it for _, it in operands])]
        positional = [operand for name, operand in operands if not name]
        if target == HIGHER_ORDER + "wrap_with_autocast":
            return self._autocast(*positional)
        lowering = LOWERINGS.get(target.removeprefix(HIGHER_ORDER))
        if lowering is None or not target.startswith(HIGHER_ORDER):
            raise _MissingError(target, f"the program calls {brief(target)}, which is not known")
        return lowering(self, *positional, **{name: it for name, it in operands if name})

    def _schema(self, overload: str) -> Schema:
        if (schema := find_schema(overload)) is not None:
            return schema
        name = operator_name(overload)
        if len(others := all_schemas_of(name)) == 1 and not name.startswith("aten::"):
            return others[0]  # the program supplied it, and named no overload
        raise _MissingError(name, f"the overload {overload} is not known" * bool(others))

    def _call_operand(self, target: str, /, *given: Operand, **named: Operand) -> Sequence[Value]:
        if (overload := overload_of(target)) is None:
            raise _MissingError(target, f"the program calls {brief(target)}, which is not known")
        return self.operator(self._schema(overload), given, named)

    def _operator(
        self, overload: str, operands: list[tuple[str, Operand]], wanted: list[int]
    ) -> Sequence[Operand]:
        if overload == "aten::_assert_tensor_metadata":  # it follows from the guards on the inputs
            return []
        schema, named = self._schema(overload), dict(operands)
        composite = COMPOSITES.get(overload)
        if overload == "aten::view" and self._is_functional:
            composite = RESHAPE  # the same where nothing is written, and it needs no strides
        if composite is not None and set(wanted) <= set(composite.results):
            return call_composite(self, composite, schema, named)
        if named.keys() - {argument.name for argument in schema.arguments}:
            return self.operator(schema, [it for _, it in operands], {})  # they have other names
        return self.operator(schema, (), named)

    def _on_numbers(self, name: str, operands: list[Operand]) -> Operand:
        if not name:
            return operands[0]
        if name == "prim::If":
            test, *choices = operands
            bodies = (Body(lambda _, it=it: [it], [type_of(it)]) for it in choices)  # type: ignore[misc]
            return LOWERINGS["cond"](self, test, *bodies, [])[0]
        if name not in _ON_BOOLS:
            operands = [
                self.value(it, model.INT) if type_of(it) is model.BOOL else it for it in operands
            ]
        types = list(map(type_of, operands))
        if (name, types) in (("aten::Int", [model.INT]), ("aten::Float", [model.FLOAT])):
            return operands[0]
        if name == "aten::pow" and types == [model.INT, model.INT]:
            return self.operator(self._schema("aten::pow.int_to_int"), operands, {})[0]
        return self.call(name, *operands)

    def _autocast(
        self, device: str, dtype: int | None, is_enabled: bool, _caches: bool, *rest: Operand
    ) -> Sequence[Operand]:
        body, *operands = rest
        if device != self._home:  # it had no effect when the program was exported
            return list(body.run(operands))
        default = DType.bfloat16 if device == "cpu" else DType.float16
        outer, self._is_in_autocast, self._has_autocast = self._is_in_autocast, is_enabled, True
        try:
            code = default.code if dtype is None else expect(dtype, int)
            device = "cuda" if self._device.type == "cuda" else "cpu"
            return in_autocast(self, device, code, expect(is_enabled, bool), body, operands)
        finally:
            self._is_in_autocast = outer

    def _bind(
        self, outputs: list[Json], results: Sequence[Operand], scope: Scope, graph: Json
    ) -> None:
        """Give the results of a node their names, and the types that the JSON declares."""
        # Some releases give the results of a loop as one list.
        if len(outputs) == 1 and "as_tensors" in outputs[0] and type_of(results[0]) is model.TENSOR:
            results = [list(results)]
        for at, output in enumerate(outputs):
            kind, held = choice(output)
            if kind in ("as_tensors", "as_sym_ints", "as_optional_tensors"):
                items = results[at]
                if isinstance(items, Value) and isinstance(items.type, ListType):
                    items = self.add("prim::ListUnpack", [items], [items.type.item] * len(held))
                    items = items.outputs
                self._bind([{LISTS[kind]: each} for each in held], items, scope, graph)
            elif kind == "as_optional_tensor":
                self._bind([held], [results[at]], scope, graph)
            elif (name := name_of(output)) is not None:
                scope[name] = self._named(name, results[at], declared_type(output), graph)

    def _named(self, name: str, result: Operand, declared: Type, graph: Json) -> Operand:
        if not isinstance(result, Value):
            return result
        node, value = result.node, self.value(result, declared)
        if self._is_in_autocast and declared is model.TENSOR and node.overload is not None:
            # The lists of the autocast pass are the CPU's, and miss what composites call.
            info = op_info(self._schema(node.overload))
            if info.gives_new_tensors and not info.is_pointwise and node.kind not in _WITH_PRODUCTS:
                dtype = member_of(fields.DTYPES, graph["tensor_values"][name]["dtype"], "dtype")
                value = self.call("aten::to", value, dtype.code)
        value.name = value.name or name
        return value

    def _raise_instead(self, missing: _MissingError, outputs: list[Json], scope: Scope) -> None:
        self.absent.add(missing.name)
        if missing.problem:
            self.add("prim::RaiseException", [missing.problem], [], **{ABSENT: missing.name})
        else:
            self.add(missing.name, [], [], **{ABSENT: missing.name})
        for output in outputs:
            kind, held = choice(output)
            for each in [{LISTS[kind]: it} for it in held] if kind in LISTS else [output]:
                if (name := name_of(each)) is not None:
                    scope[name] = self.add("prim::Uninitialized", [], [declared_type(each)]).output
