"""Merge the terms that meet after a branch, in a loop, or in the state between two calls.

A graph can pass on only single tensors and numbers, the *leaves*. The *form* of a value says how it
comes apart into leaves: None, a tensor of some dtype and rank, a list of two such tensors, and so
on. A value that may have several forms also passes on flags that tell which one it has.

`forms_of` gives the forms of a term, and `joined` those that cover two terms. `leaves_of` takes a
term apart by such a set of forms, and `term_of` puts it together again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ivalue.ir import structures
from ivalue.ir.nodes import Value
from ivalue.passes.flat.residual import PADDED, TypedResidual, common_type, with_sizes_of
from ivalue.passes.flat.store import Choice, Container
from ivalue.passes.layouts import key_of
from ivalue.passes.specialize.terms import UNKNOWN, Term
from ivalue.types import model
from ivalue.types.model import DictType, TensorType, TupleType, Type
from ivalue.types.relations import erase

TRUE, FALSE = (Term(model.BOOL, constant=it, is_some=True) for it in (True, False))
_NUMBERS = (model.INT, model.FLOAT, model.BOOL, model.COMPLEX)
_MOST_FORMS_OF_A_TYPE = 3


class Form(NamedTuple):
    type: Type
    term: Term | None = None
    """The value itself, where that is always the same one and so need not be passed on."""
    keys: tuple[Any, ...] = ()
    parts: tuple[dict[Any, Any], ...] | None = None
    """The forms of its items."""
    flag: Term = TRUE
    """Whether the term that `forms_of` was asked about has this form."""


FormSet = dict[Any, Form]
"""Forms by a key that tells them apart, such as dtype and rank. A value never read has none."""


def forms_of(residual: TypedResidual, term: Term | None) -> FormSet:
    """Return the forms of a term with all that it holds now."""
    if term is None or _is_uninitialized(term):
        return {}
    residual.spend(1)
    term = residual.store.resolved(term)
    options = term.options if isinstance(term, Choice) else [(TRUE, term)]
    form_set: FormSet = {}
    for flag, option in options:
        kind, form = _form_of(residual, option)
        # Options can come to look alike, as two lists do once both have escaped.
        form_set[(kind, len(form_set)) if kind in form_set else kind] = form._replace(flag=flag)
    return form_set


def _is_uninitialized(term: Term) -> bool:
    return bool(term.value and term.value.node.kind == "prim::Uninitialized" and not term.entry)


def _form_of(residual: TypedResidual, term: Term) -> tuple[Any, Form]:
    type = residual.type_of(term)
    entries = term.entries if isinstance(term, Container) else None
    if isinstance(type, TupleType) and term.items is not None:
        entries = dict(enumerate(term.items))
    if entries is not None:
        parts = tuple(forms_of(residual, item) for item in entries.values())
        sort = type.name if isinstance(type, TupleType) else erase(type)
        return (sort, tuple(entries)), Form(type, term, tuple(entries), parts)
    kind: Any = erase(type)
    if isinstance(type, TensorType) and type.dtype is not None and type.shape is not None:
        kind = type.dtype, len(type.shape)
    elif term.entry is not None:
        kind = term
    elif term.value is None and type not in _NUMBERS:
        kind = key_of(term.constant)
    return kind, Form(type, term)


def joined(residual: TypedResidual, first: FormSet, second: FormSet) -> FormSet:
    form_set: FormSet = {}
    for kind in first | second:
        one, other = first.get(kind), second.get(kind)
        if one is None or other is None:
            form_set[kind] = _alternative(residual, one or second[kind])
        elif one.term and other.term and one.term.is_same_as(other.term):
            form_set[kind] = one._replace(flag=TRUE)
        else:
            pairs = zip(one.parts or (), other.parts or (), strict=True)
            parts = None if one.parts is None else tuple(joined(residual, *it) for it in pairs)
            form_set[kind] = Form(
                common_type([one.type, other.type]) or one.type, None, one.keys, parts
            )
    return _bounded(form_set) if len(form_set) > 1 else form_set


def opened(form_set: FormSet, keeps_sizes: bool = False) -> FormSet:
    """Return forms that refer to no value of the graph, and have every tensor as a leaf."""
    return {kind: _opened(form, keeps_sizes) for kind, form in form_set.items()}


def _opened(form: Form, keeps_sizes: bool) -> Form:
    term, type = form.term, form.type if keeps_sizes else with_sizes_of(set(), form.type)
    is_fixed = term and (term.entry or not (term.value or isinstance(type, TensorType)))
    parts = form.parts and tuple(opened(part, keeps_sizes) for part in form.parts)
    return Form(type, term if is_fixed else None, form.keys, parts)


def _alternative(residual: TypedResidual, form: Form) -> Form:
    """Models use a tensor with no elements as they use None, and it needs no leaf either."""
    type = form.type
    sizes = type.shape or () if isinstance(type, TensorType) and type.dtype else ()
    if 0 not in sizes or not all(isinstance(size, int) for size in sizes):
        return _opened(form, keeps_sizes=False)
    if form.term is not None and form.term.value is None:
        return form._replace(flag=TRUE)
    return Form(type, residual.from_payload(structures.placeholder(type), type))


def _bounded(form_set: FormSet) -> FormSet:
    """Collapse the forms of a type into one, if there are too many or one is the bare type."""
    by_type: dict[Type, list[Any]] = defaultdict(list)
    for kind, form in form_set.items():
        if not (form.term and form.term.entry):
            by_type[erase(form.type)].append(kind)
    for type, kinds in by_type.items():
        if len(kinds) > (1 if type in kinds else _MOST_FORMS_OF_A_TYPE):
            forms = [form_set.pop(kind) for kind in kinds]
            filled = common_type(form.type for form in forms if form.parts != ())
            form_set[type] = Form(with_sizes_of(set(), filled or type))
    return form_set


def leaves_of(residual: TypedResidual, form_set: FormSet, found: FormSet) -> list[Value]:
    """Return the values that pass on a term, whose own forms are `found`, in `form_set`."""
    flags, values = [], []
    for kind, form in form_set.items():
        matches = [found[kind]] if kind in found else []
        if isinstance(kind, Type):
            matches += [it for key, it in found.items() if key not in form_set and _fits(it, kind)]
        flags.append(any_of(residual, [it.flag for it in matches]))
        if form.term is not None:
            continue
        if form.parts is not None:
            items = matches[0].parts or () if matches else [{}] * len(form.parts)
            for part, item in zip(form.parts, items, strict=True):
                values += leaves_of(residual, part, item)
        elif options := [(it.flag, it.term) for it in matches if it.term]:
            for _, term in options:
                residual.escaped(term)
            values.append(residual.selected(options, form.type))
        else:
            values.append(residual.placeholder(form.type))
    return [*map(residual.held, flags[:-1]), *values]


def _fits(form: Form, type: Type) -> bool:
    return erase(form.type) is type


def any_of(residual: TypedResidual, flags: list[Term]) -> Term:
    result, *others = flags or [FALSE]
    for other in others:
        result = residual.call("aten::__or__", result, other)
    return result


def term_of(
    residual: TypedResidual,
    form_set: FormSet,
    leaf: Callable[[Type], Value],
    is_copied: bool = False,
) -> Term:
    """Return the term that some values pass on. `leaf` gives each in turn, from its type."""
    if not form_set:
        return residual.unknown(residual.add("prim::Uninitialized", (), [model.ANY]).output)
    flags = [residual.unknown(leaf(model.BOOL)) for _ in range(len(form_set) - 1)]
    terms = []
    for type, term, keys, parts, _ in form_set.values():
        if term is None and parts is None:
            term = residual.unknown(leaf(type))
        elif term is None:
            items = [term_of(residual, part, leaf, is_copied) for part in parts or ()]
            term = group(residual, erase(type), dict(zip(keys, items, strict=True)), is_copied)
        terms.append(term)
    if not flags:
        return terms[0]
    flags.append(residual.call("aten::__not__", any_of(residual, flags)))
    return residual.new_choice(list(zip(flags, terms, strict=True)))


def group(
    residual: TypedResidual, type: Type, entries: dict[Any, Term], is_copied: bool = False
) -> Term:
    if isinstance(type, TupleType):
        return residual.new_tuple(type, list(entries.values()))
    if isinstance(type, DictType):
        made = residual.new_dict(type, entries)
    else:
        made = residual.new_list(type, list(entries.values()))
    # Otherwise the original has just escaped, so the loop that copies it will be built again.
    made.is_copied = is_copied and residual.may_copy
    return made


def mark_copies(residual: TypedResidual, form_set: FormSet, found: FormSet, serial: int) -> bool:
    """Mark the containers from before `serial` that `form_set` copies. Say if there are any."""
    is_any = False
    for kind, form in found.items():
        passed, term = form_set.get(kind), form.term
        if passed is None or passed.term is not None or passed.parts is None:
            continue
        if isinstance(term, Container) and term.content.serial < serial:
            term.is_copied, is_any = residual.may_copy, True
            if not residual.may_copy:
                residual.escaped(term)
        for pair in zip(passed.parts, form.parts or (), strict=True):
            is_any |= mark_copies(residual, *pair, serial)
    return is_any


def structure_of(residual: TypedResidual, form_set: FormSet) -> structures.Structure:
    """Return `opened` forms as the `Structure` of a program's result or state."""
    forms: list[structures.Structure] = []
    for type, term, keys, parts, _ in form_set.values():
        if erase(type) is PADDED:
            raise residual.refusal("a nested tensor is a result or state")
        if term is not None and term.constant is UNKNOWN:
            raise residual.refusal(f"an object of the class {type} is a result or state")
        if term is not None:
            forms.append(structures.Fixed(term.constant))
        elif parts is None:
            forms.append(structures.Leaf(type))
        else:
            items = tuple(structure_of(residual, part) for part in parts)
            forms.append(structures.Group(erase(type), keys, items))
    if not forms:
        return structures.Fixed(None)
    return forms[0] if len(forms) == 1 else structures.OneOf(tuple(forms))
