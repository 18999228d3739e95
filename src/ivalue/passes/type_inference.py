"""Infer the dtype, rank and sizes of every tensor in a graph from what is known of its inputs.

Nothing is run. Sizes that depend on data or on the path taken get new symbols; in a loop, such
a symbol has one value in each turn. Details in the types that values already have are not trusted.
Calls are not followed, so inline them first. An object among the inputs gives its attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property

from ivalue.ir.constants import constant_value
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.operations import find_operation
from ivalue.operators.abstract import Abstract, NumberTensor, abstract_of
from ivalue.operators.facts import Aliasing
from ivalue.operators.op_info import OpInfo, op_info
from ivalue.operators.schema_table import table_schemas
from ivalue.passes.abstract_join import (
    NEVER,
    after_edit,
    are_same,
    join,
    keeping_sizes,
    map_leaves,
    parts_of,
    symbols_in,
)
from ivalue.passes.alias_sets import may_hold, sharing
from ivalue.passes.constant_folding import run_if_cheap
from ivalue.passes.node_effects import CALLS, info_of
from ivalue.types import model
from ivalue.types.model import ListType, OptionalType, TensorType, TupleType, Type
from ivalue.types.relations import erase, is_subtype
from ivalue.types.sizes import Size, SymInt, is_nonnegative, symbol, symbols_of
from ivalue.values.objects import Object

_MOST_PARTS = 2048
# Each loop is visited a few times, so deep nests of them multiply.
_VISITS_PER_NODE = 100
_Changes = dict[Value, Abstract]
_Weakening = Callable[[Abstract, Type], Abstract]
_CASTS = ("prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::_unwrap_optional")


def infer_types(graph: Block, inputs: Sequence[Abstract] | None = None) -> dict[Value, Abstract]:
    """Return what holds of each value for as long as it lives, as operators/abstract.py has it.

    `inputs` are by default the types of the graph's own. The graph is not changed.
    """
    inputs = [it.type for it in graph.inputs] if inputs is None else inputs
    nodes = list(graph.walk())
    values = [*graph.inputs, *(it for node in nodes for it in node.outputs)]
    values += [it for node in nodes for block in node.blocks for it in block.inputs]
    inference = _Inference(graph, inputs, len(nodes))
    try:
        inference.block(graph, inputs)
    except (_TooLongError, RecursionError):
        inference.lifelong.clear()
    found = (inference.lifelong.get(value, NEVER) for value in values)
    return {
        it: erase(it.type) if known is NEVER else known
        for it, known in zip(values, found, strict=True)
    }


class _TooLongError(Exception):
    pass


def _is_small(value: Abstract) -> bool:
    pending = [value]
    for item in pending:
        pending += item if type(item) in (list, tuple) else ()
        if len(pending) > _MOST_PARTS:
            return False
    return True


def _abstract_if_small(value: object) -> Abstract:
    return abstract_of(value) if _is_small(value) else model.ANY


class _Inference:
    def __init__(self, graph: Block, inputs: Sequence[Abstract], size: int) -> None:
        self.lifelong: dict[Value, Abstract] = {}
        self._defined: dict[Value, Abstract] = {}
        self._changes: _Changes = {}
        """What writes have made of values, on the path that is being followed."""
        self._graph, self._size, self._visits = graph, size, _VISITS_PER_NODE * (size + 100)
        self._sharing: dict[Type, dict[Value, list[Value]]] = {}
        self._object_writes: dict[tuple[Type, _Weakening], None] = {}
        """How the writes so far may have changed what objects hold."""
        self._made: list[str] = []
        self._taken = symbols_in(list(inputs))
        self._skipped = 0

    @cached_property
    def _mutable_types(self) -> set[Type]:
        made = (it.type for node in self._graph.walk() for it in node.outputs)
        types = {erase(it) for it in (*made, *(it.type for it in self._graph.inputs))}
        return {model.TENSOR, *(it for it in types if isinstance(it, ListType))}

    @cached_property
    def _assigned(self) -> set[str] | None:
        """The attributes that the graph assigns; None if it runs code that may assign any."""
        nodes = list(self._graph.walk())
        if any(node.kind in CALLS for node in nodes):
            return None
        return {node.attribute("name") for node in nodes if node.kind == "prim::SetAttr"}

    def _fresh(self, signed: bool = False) -> SymInt:
        while (name := f"u{len(self._made) + self._skipped}") in self._taken:
            self._skipped += 1
        self._made.append(name)
        return symbol(name, signed=signed)

    def _named(self, value: Abstract) -> Abstract:
        """Give a symbol to each size and int that is not known."""
        if isinstance(value, TensorType) and value.shape is not None and None in value.shape:
            shape = tuple(self._fresh() if it is None else it for it in value.shape)
            return TensorType(value.dtype, shape)
        if isinstance(value, TupleType):
            value = value.items
        if type(value) in (list, tuple):
            return type(value)(map(self._named, value))
        return self._fresh(True) if value is model.INT else None if value is model.NONE else value

    def _define(self, value: Value, known: Abstract) -> None:
        declared = erase(value.type)
        if isinstance(known, Type) and not is_subtype(erase(known), declared):
            known = declared
        if declared.weight > _MOST_PARTS or not _is_small(known):
            known = declared
        elif known is not NEVER:
            known = self._named(known)
        self._defined[value] = self.lifelong[value] = known
        self._changes.pop(value, None)

    def _current(self, value: Value) -> Abstract:
        return self._changes[value] if value in self._changes else self._defined[value]

    def _read(self, value: Value) -> Abstract:
        known = self._current(value)
        return erase(value.type) if known is NEVER else known

    def block(self, block: Block, inputs: Sequence[Abstract]) -> list[Abstract] | None:
        """Return the outputs of a block, or None if it always raises."""
        for value, known in zip(block.inputs, inputs, strict=True):
            self._define(value, known)
        for node in block.nodes():
            self._visits -= 1 + len(self._changes) * len(node.blocks) // 64
            if self._visits < 0:
                raise _TooLongError
            results = self._node(node)
            if results is None:
                return None
            if len(results) != len(node.outputs):
                results = [erase(it.type) for it in node.outputs]
            for value, known in zip(node.outputs, results, strict=True):
                self._define(value, known)
        return list(map(self._current, block.outputs))

    def _node(self, node: Node) -> Sequence[Abstract] | None:
        """Return the results, or too few if nothing is known, or None if it never returns."""
        arguments = list(map(self._read, node.inputs))
        match node.kind, arguments:
            case "prim::RaiseException", _:
                return None
            case "prim::If", [condition]:
                return self._branch(node, condition)
            case "prim::Loop", [count, condition, *_]:
                return self._loop(node, count, condition)
            case "prim::Uninitialized", _:
                return [NEVER]
            case "prim::Constant", _:
                return [_abstract_if_small(constant_value(node.output))]
            case "prim::GetAttr", [Object() as owner]:
                return [self._attribute(owner, node.attribute("name"), node.output)]
            case "prim::ListConstruct", _:
                return [arguments]
            case "prim::TupleConstruct", _:
                return [tuple(arguments)]
            case "prim::ListUnpack", [ListType(item)]:
                return [item] * len(node.outputs)
            case "prim::ListUnpack" | "prim::TupleUnpack", [list() | tuple() as items]:
                return items
            case "prim::TupleIndex", [tuple(items), int(at)] if -len(items) <= at < len(items):
                return [items[at]]
            case "prim::TupleSlice", [tuple(items)]:
                return [items[node.attribute("beg") : node.attribute("end")]]
            case "prim::ConstantChunk", [whole]:
                options = node.attribute("chunks"), node.attribute("dim")
                (pieces,) = op_info(table_schemas("aten::chunk")[0]).infer([whole, *options])
                return pieces if isinstance(pieces, list) else [pieces.item] * len(node.outputs)
            case kind, [cast] if kind in _CASTS and isinstance(node.input(0).type, OptionalType):
                return (
                    [] if cast is None else [cast.item if isinstance(cast, OptionalType) else cast]
                )
            case "prim::unchecked_cast" | "prim::profile", [same] if same is not None:
                return [same] if erase(node.input(0).type) is erase(node.output.type) else []
        if (info := info_of(node)) is not None and not info.schema.is_vararg:
            results = _on_constants(node, arguments) or _on_lists(node, *arguments)
            results = results or info.infer(arguments, self._fresh)
            self._apply_writes(node, info, arguments, results)
            return results
        if node.kind in CALLS or node.blocks:
            for value in node.inputs:
                self._forget(value)
        return []

    def _attribute(self, owner: Object, name: str, value: Value) -> Abstract:
        """An object shows its attributes as they were at the start, so none may have changed."""
        if self._assigned is None or name in self._assigned:
            return model.ANY
        known = _abstract_if_small(vars(owner).get(name, model.ANY))
        for held, weaken in self._object_writes:
            known = weaken(known, erase(value.type)) if may_hold(value.type, held) else known
        return known

    def _branch(self, node: Node, condition: Abstract) -> Sequence[Abstract] | None:
        blocks = [node.blocks[not condition]] if isinstance(condition, bool) else node.blocks
        before, paths = self._changes, []
        for block in blocks:
            self._changes = dict(before)
            if (outputs := self.block(block, ())) is not None:
                paths.append((outputs, self._changes))
        if not paths:
            return None
        self._changes = self._joined([changes for _, changes in paths])
        columns = zip(*(outputs for outputs, _ in paths), strict=True)
        return [
            join(it, erase(value.type)) for it, value in zip(columns, node.outputs, strict=True)
        ]

    def _joined(self, paths: Sequence[_Changes]) -> _Changes:
        return {
            value: join([it.get(value, self._defined[value]) for it in paths], erase(value.type))
            for value in {value: None for changes in paths for value in changes}
        }

    def _loop(self, node: Node, count: Abstract, condition: Abstract) -> Sequence[Abstract] | None:
        """Widen what enters the body until a further turn changes nothing."""
        body, start = node.blocks[0], len(self._made)
        types = [erase(it.type) for it in node.outputs]
        inner = {it for each in body.walk() for it in each.outputs} | set(body.inputs)
        carried, before = list(map(self._current, node.inputs[2:])), self._changes
        self._visits -= len(inner) // 16

        def outer(value: Abstract) -> Abstract:
            made = set(self._made[start:])
            return keeping_sizes(value, lambda size: made.isdisjoint(symbols_of(size)))

        while True:
            del self._made[start:]
            self._changes, writes = dict(before), len(self._object_writes)
            if (outputs := self.block(body, [self._fresh(), *carried])) is None:
                self._changes = before
                return carried
            last = list(map(outer, outputs[1:]))
            changed = {it: outer(known) for it, known in self._changes.items() if it not in inner}
            widened = [join(pair, type) for *pair, type in zip(carried, last, types, strict=True)]
            after = self._joined([before, changed])
            is_stable = all(
                are_same(it, before.get(v, self._defined[v])) for v, it in after.items()
            )
            if is_stable and are_same(widened, carried) and writes == len(self._object_writes):
                break
            carried, before = widened, after
        for value in changed:
            self.lifelong[value] = outer(self.lifelong[value])
        is_entered = condition is True and isinstance(count, Size) and is_nonnegative(count - 1)
        self._changes = changed if is_entered else before
        return last if is_entered else carried

    def _change(self, value: Value, known: Abstract) -> None:
        self._changes[value] = known if _is_small(known) else erase(value.type)
        self.lifelong[value] = join([self.lifelong[value], known], erase(value.type))

    def _weaken(self, value: Value, held: Type, weaken: _Weakening) -> None:
        """Weaken what is known of all that may share with `value` an object of the type `held`."""
        if held not in self._sharing:
            self._sharing[held] = sharing(self._graph, held)
            self._visits -= self._size
        group = self._sharing[held].get(value, [value])
        self._visits -= len(group) // 16
        if any(isinstance(self._defined.get(it), Object) for it in group):
            self._object_writes[held, weaken] = None
        for other in group:
            if other in self._defined and (known := self._current(other)) is not NEVER:
                weaker = weaken(known, erase(other.type))
                if not are_same(weaker, known):
                    self._change(other, weaker)

    def _forget(self, value: Value) -> None:
        """Code that is not known may change any tensor or container that it can reach."""
        for held in self._mutable_types:
            if may_hold(value.type, held):
                self._weaken(value, held, _without_details)

    def _apply_writes(
        self, node: Node, info: OpInfo, arguments: list[Abstract], results: list[Abstract]
    ) -> None:
        for at in info.writes:
            value, written = node.input(at), info.schema.arguments[at]
            declared = erase(value.type)
            if not info.has_record and not written.is_mutable:
                self._weaken(value, model.TENSOR, _without_numbers)
            elif not info.has_record:
                self._forget(value)
            elif isinstance(declared, ListType | model.DictType) and written.alias is not None:
                self._weaken(value, declared, _without_details)
                self._change(value, after_edit(info.schema.name, declared, *arguments))
                if info.schema.name == "aten::add_":
                    results[0] = self._current(value)
            elif _keeps_shape(info, at, arguments, results):
                self._weaken(value, model.TENSOR, _without_numbers)
            else:
                self._weaken(value, model.TENSOR, _without_shapes)
                if len(results) == len(info.writes) == 1 and isinstance(results[0], TensorType):
                    self._change(value, results[0])


def _keeps_shape(info: OpInfo, at: int, arguments: list[Abstract], results: list[Abstract]) -> bool:
    """An `out` tensor is resized unless it has the shape of the result."""
    if not info.schema.arguments[at].is_keyword_only:
        return not info.resizes and info.aliasing is not Aliasing.VIEW
    shape = getattr(out := arguments[at], "shape", None)
    return shape is not None and None not in shape and results == [out]


def _without_details(known: Abstract, declared: Type) -> Abstract:
    return known if isinstance(known, Object) else declared


def _without_numbers(known: Abstract, declared: Type) -> Abstract:
    return map_leaves(known, lambda it: it.type if isinstance(it, NumberTensor) else it)


def _without_shapes(known: Abstract, declared: Type) -> Abstract:
    def change(leaf: Abstract) -> Abstract:
        return TensorType(leaf.dtype) if isinstance(leaf, TensorType) else leaf

    return map_leaves(_without_numbers(known, declared), change)


def _on_constants(node: Node, arguments: list[Abstract]) -> list[Abstract]:
    """Compute arithmetic on known numbers, as sizes often pass through floats."""
    if all(type(it) in (bool, int, float) for it in arguments):
        with suppress(Exception):
            if (operation := find_operation(node, "numpy")).kernel.is_builtin:
                results = run_if_cheap(operation, arguments)
                return list(results) if all(isinstance(it, int | float) for it in results) else []
    return []


def _on_lists(node: Node, *arguments: Abstract) -> list[Abstract]:
    """Return the results for which items must be joined, which rules cannot do."""
    match node.kind, arguments:
        case "aten::add", (list() | ListType() as first, second):
            return [after_edit("aten::extend", erase(node.output.type), first, second)]
        case "aten::pop" | "aten::__getitem__", (list(items), int(at)) if abs(at) < len(items):
            return [items[at]]
        case "aten::pop" | "aten::__getitem__", (list() | ListType() as items, _):
            item = join(parts_of(items), erase(node.output.type))
            return [] if item is NEVER else [item]
    return []
