"""The graph of a flat program while it is built, with the dtype and shape of each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import count
from typing import Any

from ivalue.ir.guards import Path
from ivalue.ir.locations import located
from ivalue.ir.nodes import Node, Value
from ivalue.ir.overloads import add_call
from ivalue.ir.structures import placeholder
from ivalue.operators.abstract import Abstract, NumberTensor, abstract_of
from ivalue.passes.flat.store import Choice, Container, Store
from ivalue.passes.layouts import Layout
from ivalue.passes.specialize.residual import STEPS, Residual
from ivalue.passes.specialize.terms import UNKNOWN, CannotSpecialize, Content, Entry, Term
from ivalue.tensors.basics import is_tensor
from ivalue.types import model
from ivalue.types.model import ClassType, DictType, ListType, TensorType, TupleType, Type
from ivalue.types.relations import erase, unify, union, with_parts
from ivalue.types.schema import without_optional
from ivalue.types.sizes import SymInt, symbol, symbols_of
from ivalue.values.leaves import ATOM_TYPES
from ivalue.values.objects import Object

BEFORE_THE_CALL = -1
"""The serial number of what a call starts with, whenever that is first read."""
PADDED = TupleType([model.TENSOR] * 2, "ivalue.Padded", ["tensor", "padding"])
"""What stands for a nested tensor; see `nested_tensors`."""
_TENSORS = ListType(model.TENSOR)


class CopyChanged(Exception):
    """A list or dict is changed, after a branch or loop has passed it on item by item."""


class TypedResidual(Residual):
    def __init__(self, may_copy: bool) -> None:
        super().__init__("numpy", (), keeps_strides=False)
        self.steps_left = 10 * STEPS  # there is no plain code to fall back on
        self.store = Store()
        self.may_copy = may_copy
        """A branch or loop may pass on an older list or dict item by item."""
        self.numbers: dict[Value, SymInt | NumberTensor] = {}
        self.symbols: set[str] = set()
        """The symbolic sizes of the arguments, which mean the same everywhere."""
        self.has_choices = False
        self._start = self.graph.add("prim::If").add_block()
        self._fresh = count()
        self._objects: list[Node] = []
        self._lists: list[Container] = []
        self._put_anywhere: Type | None = None
        self._put_through_alias: Type | None = None

    def refusal(self, problem: str, node: Node | None = None) -> CannotSpecialize:
        return CannotSpecialize(located(problem, self.location if node is None else node.location))

    @contextmanager
    def at_start(self) -> Iterator[None]:
        """Add nodes where they come before all others, and make containers that outlast blocks."""
        outer = self.block, self.store.replaced
        self.block, self.store.replaced = self._start, {}
        try:
            yield
        finally:
            self.block, self.store.replaced = outer

    def new_content(self) -> Content:
        content = super().new_content()
        if self.block is self._start:
            content.serial = BEFORE_THE_CALL
        return content

    def fresh_symbol(self, signed: bool = False) -> SymInt:
        while (name := f"u{next(self._fresh)}") in self.symbols:
            pass
        return symbol(name, signed=signed)

    def constant(self, payload: Any, type: Type) -> Value:
        found = abstract_of(payload) if is_tensor(payload) else type
        return super().constant(payload, found if isinstance(found, Type) else type)

    def call(self, name: str, *terms: Term) -> Term:
        """Add a pure operator on numbers or sizes."""
        node = add_call(self.block, name, list(map(self.held, terms)), location=self.location)
        return self.unknown(node.output)

    def unknown(self, value: Value, layout: Layout | None = None, is_some: bool = False) -> Term:
        """Sizes and ints that have no expression get symbols, and tuples are taken apart."""
        match value.type:
            case TensorType(dtype, tuple(shape)):
                sizes = [self.fresh_symbol() if size is None else size for size in shape]
                value.type, is_some = TensorType(dtype, tuple(sizes)), True
            case model.INT if value not in self.numbers:
                self.numbers[value] = self.fresh_symbol(signed=True)
            case TupleType(items) if value.node.kind != "prim::Uninitialized":
                parts = self.add("prim::TupleUnpack", [value], items).outputs
                return Term(value.type, value, items=list(map(self.unknown, parts)))
        return Term(value.type, value, is_some=is_some)

    def new_list(self, type: Type, items: list[Term], value: Value | None = None) -> Container:
        self.spend(len(items) // 4)
        value = value or self.add("prim::ListConstruct", map(self.held, items), [type]).output
        self._lists.append(made := self._container(value, dict(enumerate(items))))
        self.note_items(made, map(self.type_of, items))
        return made

    def new_dict(self, type: Type, entries: Mapping[Any, Term]) -> Container:
        pairs = [(self.constant(key, type.parts[0]), self.held(it)) for key, it in entries.items()]
        made = self.add("prim::DictConstruct", [it for pair in pairs for it in pair], [type])
        return self._container(made.output, entries)

    def _container(self, value: Value, entries: Mapping[Any, Term]) -> Container:
        made = Container(erase(value.type), value, self.new_content(), self.store)
        made.content.held += entries.values()
        made.fill(entries)
        return made

    def open_list(self, value: Value) -> Container:
        """Return a list that an operator has just made, whose length only the run knows."""
        made = self.new_list(value.type, [], value)
        self.note_items(made, value.type.parts)
        self.escaped(made)
        return made

    def new_object(self, type: ClassType, instance: Any = None, path: Path = ()) -> Term:
        """Return an object that exists only as cells. `finish` refuses any real use of it."""
        self._objects.append(node := self.add("prim::Uninitialized", (), [type]))
        entry = Entry(Object(type) if instance is None else instance, path)
        return Term(type, node.output, content=self.new_content(), entry=entry)

    def new_choice(self, options: list[tuple[Term, Term]]) -> Choice:
        self.has_choices, content = True, self.new_content()
        content.held += [term for _, term in options]
        type = union(*(erase(self.type_of(term)) for term in content.held))
        return Choice(self.selected(options, type), content, options)

    def selected(self, options: Sequence[tuple[Term, Term]], type: Type) -> Value:
        """Return the value whose flag is true, or else the last."""
        chosen = self.held(options[-1][1])
        for flag, term in options[:-1]:
            branch = self.add("prim::If", [self.held(flag)], [type])
            for value in self.held(term), chosen:
                branch.add_block().add_output(value)
            chosen = branch.output
        return chosen

    def placeholder(self, type: Type) -> Value:
        if isinstance(type, ListType | DictType):
            kind = "prim::ListConstruct" if isinstance(type, ListType) else "prim::DictConstruct"
            return self.add(kind, (), [type]).output
        if (payload := placeholder(type)) is None:
            return self.add("prim::Uninitialized", (), [type]).output
        return self.constant(payload, type)

    def from_payload(self, payload: Any, type: Type) -> Term:
        if isinstance(payload, dict) and isinstance(type, DictType):
            entries = {key: self.from_payload(it, type.parts[1]) for key, it in payload.items()}
            return self.new_dict(type, entries)
        return super().from_payload(payload, type)

    def type_of(self, term: Term) -> Type:
        """Return the most precise type that is known for a term."""
        if term.value is not None:
            is_tensors = erase(term.value.type) is _TENSORS
            return ListType(self._item_type(term)) if is_tensors else term.value.type
        found = abstract_of(term.constant)
        if isinstance(found, TensorType):
            return found
        return ATOM_TYPES.get(term.constant.__class__, without_optional(term.type))

    def abstract(self, term: Term) -> Abstract:
        """Return what is known of a term, as the rules of operators take it."""
        if term.constant is not UNKNOWN:
            return abstract_of(term.constant)
        if (items := term.items) is not None:
            return (list if term.content else tuple)(map(self.abstract, items))
        number = self.numbers.get(self.held(term))
        return self.type_of(term) if number is None else number

    def _item_type(self, term: Term) -> Type:
        """Each Container is a list of its own. Any other term may be an alias of any list."""
        if not isinstance(term, Container):
            return common_type([self.held(term).type.parts[0], self._put_anywhere]) or model.TENSOR
        aliased = None if term.content.is_known else self._put_through_alias
        return common_type([term.item_type, aliased]) or model.TENSOR

    def note_items(self, listed: Term, types: Iterable[Type]) -> None:
        """Widen the item type of a list of tensors, and of its possible aliases, by `types`."""
        if erase(listed.type) is not _TENSORS:
            return
        added = common_type(with_sizes_of(self.symbols, it) for it in types)
        before = self._put_anywhere, self._put_through_alias
        if not isinstance(listed, Container):
            self._put_through_alias = common_type([self._put_through_alias, added])
        else:
            known, listed.item_type = listed.item_type, common_type([listed.item_type, added])
            if listed.content.is_known:
                return
            if listed.item_type is not known:
                self.revise(listed.content.serial)
        self._put_anywhere = common_type([self._put_anywhere, added])
        if before != (self._put_anywhere, self._put_through_alias):
            self.revise(BEFORE_THE_CALL)

    def revise(self, serial: int) -> None:
        """Note that a fact from `serial` no longer holds, so loops begun since are built again."""
        self.oldest_forgotten = min(self.oldest_forgotten, serial)

    def forget_number_tensors(self) -> None:
        kept = {key: it for key, it in self.numbers.items() if not isinstance(it, NumberTensor)}
        if any(key.node.block is not self.block for key in self.numbers.keys() - kept):
            self.revise(BEFORE_THE_CALL)
        self.numbers = {**kept}

    def abandon(self, attempt: Node, effects: int) -> None:
        super().abandon(attempt, effects)
        dropped = set(attempt.blocks[0].walk())
        for content in self._contents:
            content.writes = [node for node in content.writes if node not in dropped]

    def finish(self) -> None:
        holder = self._start.owner
        assert holder is not None
        for node in self._start.nodes():
            node.insert_before(holder)
        for listed in self._lists:
            self.held(listed).type = self.type_of(listed)
        super().finish()
        kept = set(self.graph.walk())
        for node in self.graph.find_all("prim::TupleConstruct"):
            if node.output.type is PADDED:
                raise self.refusal("a nested tensor is needed at run time", node)
        for node in self._objects:
            if node in kept:
                problem = f"an object of the class {node.output.type} is needed at run time"
                raise self.refusal(problem, node.output.uses[0].user)


def common_type(types: Iterable[Type | None]) -> Type | None:
    """Return what some types have in common. None stands for no value at all."""

    def common(first: Type, second: Type) -> Type:
        if isinstance(first, ListType) and isinstance(second, ListType):
            return ListType(common(first.item, second.item))
        return unify(first, second) or union(erase(first), erase(second))

    present = [type for type in types if type is not None]
    return reduce(common, present) if present else None


def with_sizes_of(symbols: set[str], type: Type) -> Type:
    """Return a type without the sizes that depend on other symbols."""
    if isinstance(type, TensorType):
        shape = type.shape and tuple(it if symbols_of(it) <= symbols else None for it in type.shape)
        return type if shape is None else TensorType(type.dtype, shape)
    return (
        with_parts(type, [with_sizes_of(symbols, it) for it in type.parts]) if type.parts else type
    )
