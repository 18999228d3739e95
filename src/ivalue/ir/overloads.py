"""Choose an operator's overload from the types of its arguments, by the rules of torch's compiler.

Overloads are tried in order, first as the arguments stand and then with implicit conversions.
Matching looks at types alone and yields a recipe for each input, so that it is done once for each
combination of types and leaves nothing behind in the graph when it fails.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ivalue.calls.registry import all_schemas_of, find_schema, revision, schemas_of
from ivalue.errors import BindError, MissingOperatorError
from ivalue.ir.constants import add_constant
from ivalue.ir.locations import Location
from ivalue.ir.nodes import Block, Node, Value
from ivalue.ir.verifier import STRUCTURAL_KINDS, fault, may_fit
from ivalue.operators.schemas import Schema
from ivalue.types import model
from ivalue.types.model import ListType, OptionalType, TupleType, Type
from ivalue.types.relations import erase, has_variables, is_subtype, match_variables, substitute
from ivalue.types.schema import Argument, FunctionSchema, without_optional

# Source cannot tell a dtype from an int, so torch never picks this one for `x.view(1)`.
_NEVER_FROM_SOURCE = "aten::view.dtype"
_CONVERSIONS: dict[tuple[Type, Type], str] = {
    (model.TENSOR, model.FLOAT): "aten::FloatImplicit",
    (model.TENSOR, model.COMPLEX): "aten::ComplexImplicit",
    (model.TENSOR, model.INT): "aten::IntImplicit",
    (model.TENSOR, model.SCALAR): "aten::ScalarImplicit",
    (model.SCALAR, model.FLOAT): "aten::Float.Scalar",
    (model.SCALAR, model.COMPLEX): "aten::Complex.Scalar",
    (model.SCALAR, model.INT): "aten::Int.Scalar",
    (model.BOOL, model.SCALAR): "aten::Int.bool",
    (model.STR, model.DEVICE): "aten::device",
}


class _Site(NamedTuple):
    """Where a call is being built, and its positional then keyword arguments."""

    block: Block
    values: Sequence[Value]
    location: Location | None

    def add(self, name: str, inputs: Sequence[Value], types: Sequence[Type]) -> Node:
        kind = name.partition(".")[0]
        overload = name if kind.startswith("aten::") else None
        return self.block.add(kind, inputs, types, location=self.location, overload=overload)


_Recipe = Callable[[_Site], Value]
_Conversion = Callable[[_Site, Value], Value]


class _Match(NamedTuple):
    schema: Schema
    recipes: list[_Recipe]
    results: list[Type]


def add_call(
    block: Block,
    name: str,
    args: Sequence[Value] = (),
    kwargs: Mapping[str, Value] | None = None,
    location: Location | None = None,
) -> Node:
    """Append a call of the operator `name`, with its defaults and implicit conversions.

    Raises MissingOperatorError if there is no such operator, and BindError if no overload fits.
    """
    keywords, values = tuple(kwargs or ()), [*args, *(kwargs or {}).values()]
    match = _required_match(name, tuple([erase(value.type) for value in values]), keywords)
    site = _Site(block, values, location)
    inputs = [recipe(site) for recipe in match.recipes]
    overload = match.schema.full_name
    return block.add(name, inputs, match.results, location=location, overload=overload)


def matching_schema(name: str, types: tuple[Type, ...], keywords: tuple[str, ...]) -> Schema:
    """Return the overload that `add_call` would call. The last of `types` go with `keywords`."""
    return _required_match(name, types, keywords).schema


def _required_match(name: str, types: tuple[Type, ...], keywords: tuple[str, ...]) -> _Match:
    match = _best_match(name, types, keywords, revision())
    if not isinstance(match, _Match):
        raise type(match)(*match.args)
    return match


def node_schema(node: Node) -> Schema:
    """Return the overload that a node runs: the one that it names, else the one that fits."""
    types = tuple([value.type for value in node.inputs])
    return _node_schema(node.kind, node.overload, types, len(node.outputs), revision())


@lru_cache(maxsize=4096)
def _node_schema(
    name: str, overload: str | None, types: tuple[Type, ...], results: int, _revision: int
) -> Schema:
    named = find_schema(overload) if overload is not None else None
    if named is not None and named.name == name and _has_arity(named, len(types), results):
        return named
    for listing in schemas_of, all_schemas_of:
        for schema in listing(name):
            bound: dict[str, Type] = {}
            if _has_arity(schema, len(types), results) and all(
                _conversion(erase(type), argument, bound, converts=False) is _unchanged
                for type, argument in zip(types, schema.arguments, strict=False)
            ):
                return schema
    raise _no_match(name, all_schemas_of(name), types, ())


def check_schemas(graph: Block) -> None:
    """Raise GraphError for an operator whose inputs or outputs do not fit the overload it names.

    An operator that is not known yet is passed over, since the program may still supply it.
    """
    for node in graph.walk():
        if node.kind in STRUCTURAL_KINDS or not all_schemas_of(node.kind):
            continue
        schema = find_schema(node.overload) if node.overload else None
        if schema is None or schema.name != node.kind:
            raise fault(node, f"expected the name of one of its overloads, got {node.overload!r}")
        if not _has_arity(schema, len(node.inputs), len(node.outputs)):
            counts = f"{len(node.inputs)} input(s) and {len(node.outputs)} output(s)"
            raise fault(node, f"{counts} do not fit {schema}")
        bound: dict[str, Type] = {}
        for value, argument in zip(node.inputs, schema.arguments, strict=False):
            if value.type is model.BOOL and without_optional(argument.type) is model.SCALAR:
                continue  # torch's compiler would convert it, but `full` takes a bool as it is
            if _conversion(erase(value.type), argument, bound, converts=False) is not _unchanged:
                raise fault(node, f"expected {argument.type} for {argument.name}, got {value.type}")
        for value, result in zip(node.outputs, schema.returns, strict=False):
            declared = substitute(result.type, bound)
            is_open = has_variables(declared)  # None does not tell the `t` of a `t?`
            if not (is_open or may_fit(value.type, declared) or may_fit(declared, value.type)):
                raise fault(node, f"expected a result of type {declared}, got {value.type}")


def _has_arity(schema: FunctionSchema, inputs: int, results: int) -> bool:
    wanted = len(schema.arguments)
    return (inputs >= wanted if schema.is_vararg else inputs == wanted) and (
        schema.is_varret or results == len(schema.returns)
    )


@lru_cache(maxsize=4096)
def _best_match(
    name: str, types: tuple[Type, ...], keywords: tuple[str, ...], _revision: int
) -> _Match | BindError | MissingOperatorError:
    """Return the error and do not raise it, so that a miss is remembered too."""
    for listing in schemas_of, all_schemas_of:
        schemas = [schema for schema in listing(name) if schema.full_name != _NEVER_FROM_SOURCE]
        for converts in False, True:
            for schema in schemas:
                if (match := _match(schema, types, keywords, converts)) is not None:
                    return match
    return _no_match(name, schemas, types, keywords)


def _no_match(
    name: str, schemas: Sequence[FunctionSchema], types: Sequence[Type], keywords: Sequence[str]
) -> BindError | MissingOperatorError:
    if not schemas:
        return MissingOperatorError(
            f"the operator {name} is not known; supply it with @ivalue.operator({str(name)!r})"
        )
    labels = [""] * (len(types) - len(keywords)) + [f"{keyword}=" for keyword in keywords]
    given = ", ".join(f"{label}{type}" for label, type in zip(labels, types[:40], strict=False))
    listed = "".join(f"\n  {schema}" for schema in schemas[:12])
    return BindError(f"no overload of {name} takes ({given}); there are:{listed}")


def _match(
    schema: Schema, types: Sequence[Type], keywords: Sequence[str], converts: bool
) -> _Match | None:
    positional = len(types) - len(keywords)
    named = {keyword: positional + at for at, keyword in enumerate(keywords)}
    bound: dict[str, Type] = {}
    recipes: list[_Recipe] = []
    used = 0
    for at, argument in enumerate(schema.arguments):
        source: int | None = None
        if not argument.is_keyword_only and used < positional:
            if converts and _gathers_the_rest(schema, at, types[used]):
                rest = range(used, positional)
                steps = [_convert(types[n], argument.type.parts[0], True) for n in rest]
                if None in steps:
                    return None
                recipes.append(_gathered(argument.type, list(map(_taken, rest, steps))))
                used = positional
                continue
            source, used = used, used + 1
        elif argument.name == "self" and "input" in named and schema.name.startswith("aten::"):
            source = named.pop("input")
        elif argument.name in named:
            source = named.pop(argument.name)
        if source is None:
            if not argument.has_default:
                return None
            recipes.append(_default(argument))
        elif (step := _conversion(types[source], argument, bound, converts)) is not None:
            recipes.append(_taken(source, step))
        else:
            return None
    if named or (used < positional and not schema.is_vararg):
        return None
    recipes += [_taken(source, _unchanged) for source in range(used, positional)]
    return _Match(schema, recipes, [substitute(result.type, bound) for result in schema.returns])


def _gathers_the_rest(schema: FunctionSchema, at: int, first: Type) -> bool:
    """Whether `zeros(1, 2)` may stand for `zeros([1, 2])`."""
    argument, following = schema.arguments[at], schema.arguments[at + 1 :]
    return (
        isinstance(argument.type, ListType)
        and argument.num_elements < 0
        and not has_variables(argument.type)
        and (not following or following[0].is_keyword_only)
        and not isinstance(first, ListType | TupleType)
    )


def _unchanged(site: _Site, value: Value) -> Value:
    return value


def _taken(source: int, conversion: _Conversion | None) -> _Recipe:
    return lambda site: (conversion or _unchanged)(site, site.values[source])


def _gathered(type: Type, items: Sequence[_Recipe]) -> _Recipe:
    return lambda site: site.add("prim::ListConstruct", [it(site) for it in items], [type]).output


def _default(argument: Argument) -> _Recipe:
    declared = without_optional(argument.type)
    type = declared if isinstance(declared, ListType) and argument.default is not None else None
    return lambda site: add_constant(site.block, argument.default, type)


def _conversion(
    found: Type, argument: Argument, bound: dict[str, Type], converts: bool
) -> _Conversion | None:
    wanted, count = argument.type, argument.num_elements
    if count > 0 and found in (model.INT, model.FLOAT):
        listed = ListType(found)
        if without_optional(wanted) is listed:
            return lambda site, one: site.add("prim::ListConstruct", [one] * count, [listed]).output
    if not match_variables(wanted, found, bound):
        return None
    if has_variables(wanted):
        wanted = substitute(wanted, bound)
    return _convert(found, wanted, converts)


def _convert(found: Type, wanted: Type, converts: bool) -> _Conversion | None:
    if _fits(found, wanted):
        return _unchanged
    if isinstance(wanted, OptionalType) and not isinstance(found, OptionalType):
        wanted = wanted.item
    if isinstance(found, TupleType):
        return _rebuilt(found, wanted, converts)
    if converts and (name := _CONVERSIONS.get((found, wanted))) is not None:
        return lambda site, value: site.add(name, [value], [wanted]).output
    return None


def _fits(found: Type, wanted: Type) -> bool:
    # Only the definition of a class could say whether it implements an interface.
    is_interface = isinstance(without_optional(wanted), model.InterfaceType)
    return is_subtype(found, wanted) or (is_interface and isinstance(found, model.ClassType))


def _rebuilt(found: TupleType, wanted: Type, converts: bool) -> _Conversion | None:
    """Turn a tuple into a list, or into a tuple of converted items."""
    if isinstance(wanted, ListType):
        kind = "prim::ListConstruct"
        steps = [_unchanged if _fits(item, wanted.item) else None for item in found.items]
    elif isinstance(wanted, TupleType) and len(wanted.items) == len(found.items):
        kind = "prim::TupleConstruct"
        pairs = zip(found.items, wanted.items, strict=True)
        steps = [_convert(mine, theirs, converts) for mine, theirs in pairs]  # type: ignore[misc]
    else:
        return None

    def rebuild(site: _Site, value: Value) -> Value:
        items = site.add("prim::TupleUnpack", [value], found.items).outputs
        converted = [step(site, item) for step, item in zip(steps, items, strict=True) if step]
        return site.add(kind, converted, [wanted]).output

    return None if None in steps else rebuild
