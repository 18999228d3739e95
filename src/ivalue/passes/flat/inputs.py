"""What a call of a flat program starts with: its arguments, and the model's weights and state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ivalue.errors import Attribute, UsageError, describe
from ivalue.ir.guards import Check, Path
from ivalue.ir.nodes import Node, Value
from ivalue.ir.operations import named_operation
from ivalue.ir.program import dotted_name
from ivalue.ir.structures import is_same_constant, keys_of
from ivalue.passes.flat import merging
from ivalue.passes.flat.merging import FormSet
from ivalue.passes.flat.residual import TypedResidual
from ivalue.passes.flat.store import Cell
from ivalue.passes.layouts import is_frozen
from ivalue.passes.specialize.slots import Attributes
from ivalue.passes.specialize.terms import Term
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.devices import Device
from ivalue.types import model
from ivalue.types.model import DictType, ListType, TensorType, TupleType, Type
from ivalue.types.relations import only_alternative
from ivalue.types.sizes import Size, symbol
from ivalue.values.inference import infer
from ivalue.values.leaves import ATOM_TYPES
from ivalue.values.objects import EnumValue, Object

Sizes = Mapping[str, Mapping[int, str]]
"""Names for dimensions, by the dotted name of an argument and then by position."""
_GRAD_MODE = "aten::is_grad_enabled"


class Loaded(NamedTuple):
    """An attribute that the call reads or assigns."""

    cell: Cell
    first: Term
    form_set: FormSet
    payload: Any
    leaves: list[Value]
    """The inputs that it comes in, if it is state."""


class CallStart(Attributes):
    """`state` has the forms of each attribute that is known to change. The rest are constants."""

    def __init__(
        self,
        residual: TypedResidual,
        parameters: tuple[str, ...],
        sizes: Sizes,
        state: Mapping[Path, FormSet],
    ) -> None:
        self._typed, self._parameters, self._sizes, self._state = residual, parameters, sizes, state
        self.loaded: dict[Path, Loaded] = {}
        self.holders: list[tuple[Any, Path]] = []
        """Each array and each container's value that came from an attribute, with its path."""
        self.kinds_met: set[str] = set()
        self.unused_sizes = set(sizes)
        self._objects: dict[int, Term] = {}
        self._modes = Term(model.ANY)
        residual.symbols |= {name for names in sizes.values() for name in names.values()}

    def get(self, node: Node, owner: Term) -> Term:
        name = node.attribute("name")
        if (term := self._held(owner, name, node.output.type)) is None:
            raise self._typed.refusal(f"the attribute {name!r} is not known before the run")
        return term

    def assign(self, node: Node, owner: Term, assigned: Term) -> None:
        if owner.entry is None:
            raise self._typed.refusal("the object that is assigned to is not known before the run")
        self._held(owner, name := node.attribute("name"), node.input(1).type)
        self._typed.store.set((owner, name), assigned)

    def forget_everything(self) -> None:
        """No code that is left to the run gets an object."""

    def grad_mode(self, setting: Sequence[Term]) -> list[Term] | None:
        """Return the mode of gradients, or note a new one, which the run must set too."""
        residual, cell = self._typed, (self._modes, _GRAD_MODE)
        if cell not in residual.store.terms:
            is_on = named_operation(_GRAD_MODE).kernel.run()
            residual.guard(Check.MODE, (), (_GRAD_MODE, is_on))
            residual.store.terms[cell] = residual.from_payload(is_on, model.BOOL)
        if not setting:
            return [residual.store.terms[cell]]
        residual.store.set(cell, setting[0])
        return None

    def _held(self, owner: Term, name: str, declared: Type) -> Term | None:
        residual, cell, entry = self._typed, (owner, name), owner.entry
        if cell not in residual.store.terms and entry and name in vars(entry.instance):
            path, payload = (*entry.path, Attribute(name)), vars(entry.instance)[name]
            leaves: list[Value] = []

            def leaf(type: Type) -> Value:
                leaves.append(residual.graph.add_input(type))
                return leaves[-1]

            with residual.at_start():
                if path in self._state:
                    term = merging.term_of(residual, self._state[path], leaf)
                else:
                    term = self._term([payload], declared, path, attribute=path)
            form_set = merging.opened(merging.forms_of(residual, term))
            self.loaded[path] = Loaded(cell, term, form_set, payload, leaves)
            residual.store.terms[cell] = term
        return residual.store.terms.get(cell)

    def argument(self, position: int, examples: Sequence[Any], declared: Type) -> Term:
        """Return the term of an argument, from its value in each example."""
        with self._typed.at_start():
            return self._term(examples, declared, (position,), attribute=None)

    def _term(
        self, examples: Sequence[Any], type: Type, path: Path, attribute: Path | None
    ) -> Term:
        residual, payload = self._typed, examples[0]
        residual.spend(1)
        if any(_kind_of(other) != _kind_of(payload) for other in examples[1:]):
            odd = next(it for it in examples if _kind_of(it) != _kind_of(payload))
            name = dotted_name(self._parameters, path)
            raise UsageError(f"the examples differ in {name}: {describe(payload)}, {describe(odd)}")
        if isinstance(payload, Object):
            residual.guard_object(payload, type, path)
            if id(payload) not in self._objects:
                self._objects[id(payload)] = residual.new_object(payload._class_type, payload, path)
            return self._objects[id(payload)]
        if isinstance(payload, list | tuple | dict):
            return self._container(examples, type, path, attribute)
        if isinstance(payload, np.ndarray):
            return (
                self._weight(payload, path, attribute)
                if attribute
                else self._tensor(examples, path)
            )
        if is_tensor(payload):
            self.kinds_met.add(payload.__class__.__name__.lower())  # such as "sparsetensor"
        if not all(is_same_constant(it, payload) for it in examples) or (
            is_tensor(payload) and not attribute
        ):
            residual.guard(Check.CLASS, path, payload.__class__)
            return self._input(path, ATOM_TYPES.get(payload.__class__, type))
        is_equal = payload.__class__ in (int, float, complex, str, Device, EnumValue)
        residual.guard(Check.EQUALS if is_equal else Check.IS, path, payload)
        return residual.from_payload(payload, type)

    def _input(self, path: Path, type: Type) -> Term:
        value = self._typed.load(path, type)
        value.name = dotted_name(self._parameters, path)
        return self._typed.unknown(value, is_some=True)

    def _tensor(self, examples: Sequence[Any], path: Path) -> Term:
        residual, name = self._typed, dotted_name(self._parameters, path)
        rank, shape = examples[0].ndim, list[Size]()
        self.unused_sizes.discard(name)
        if any(not -rank <= dim < rank for dim in self._sizes.get(name, ())):
            raise UsageError(f"{name} has only {rank} dimension(s) to name")
        named = {dim % rank: it for dim, it in self._sizes.get(name, {}).items()}
        for dim, sizes in enumerate(zip(*(it.shape for it in examples), strict=True)):
            if dim not in named and len(set(sizes)) > 1:
                free = (f"s{n}" for n in range(len(residual.symbols) + 1))
                named[dim] = next(it for it in free if it not in residual.symbols)
                residual.symbols.add(named[dim])
            shape.append(symbol(named[dim]) if dim in named else sizes[0])
        type = TensorType(dtype_of(examples[0]), tuple(shape))
        residual.guard(Check.TYPE, path, type)
        return self._input(path, type)

    def _weight(self, array: Any, path: Path, attribute: Path) -> Term:
        check = Check.WEIGHT
        if not is_frozen(array):  # some method may write it, though perhaps not this one
            check, array = Check.CONTENTS, np.array(array)
            array.flags.writeable = False
        self._typed.guard(check, path, array)
        self.holders.append((array, attribute))
        return self._typed.from_payload(array, model.TENSOR)

    def _container(
        self, examples: Sequence[Any], declared: Type, path: Path, attribute: Path | None
    ) -> Term:
        residual, payload, keys = self._typed, examples[0], keys_of(examples[0])
        sort = {list: ListType, dict: DictType}.get(payload.__class__, TupleType)
        type = only_alternative(declared, sort) or infer(payload)[0]
        if sort is DictType:
            residual.guard(Check.KEYS, path, keys)
        else:
            residual.guard(Check.LENGTH, path, (payload.__class__, len(payload)))
        parts = type.parts if sort is TupleType else type.parts[-1:] * len(keys)
        items = [
            self._term([example[key] for example in examples], part, (*path, key), attribute)
            for key, part in zip(keys, parts, strict=True)
        ]
        term = merging.group(residual, type, dict(zip(keys, items, strict=True)))
        if attribute and sort is not TupleType:
            self.holders.append((term.value, attribute))
        return term


def _kind_of(example: Any) -> Any:
    """Return what must be the same in all the examples of one argument."""
    if isinstance(example, np.ndarray):
        return example.dtype, example.ndim
    if isinstance(example, list | tuple | dict):
        return example.__class__, keys_of(example)
    return id(example) if isinstance(example, Object) else example.__class__
