"""All that is known of one overload, from its schema, torch's tags and its record."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from ivalue.operators import costs
from ivalue.operators.build_lock import BUILD_LOCK
from ivalue.operators.facts import Aliasing, Facts, Reads
from ivalue.operators.functional_forms import functional_name
from ivalue.operators.kernel_table import is_builtin
from ivalue.operators.records import BUILTIN, BUILTIN_RECORDS, POINTWISE, RECORDS
from ivalue.operators.schema_table import table_schemas, tags_of
from ivalue.operators.schemas import Schema
from ivalue.types import model
from ivalue.types.model import DictType, ListType, TensorType, Type
from ivalue.types.relations import has_variables

if TYPE_CHECKING:
    from ivalue.operators.abstract import Abstract
    from ivalue.operators.rules.lookup import Fresh
    from ivalue.operators.rules.table import Rule

# While their flag is set, operators draw random numbers or update running statistics.
_TRAINING_FLAGS = ("train", "training", "use_input_stats", "dropout_p")
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True, kw_only=True)
class OpInfo(Facts):
    """One overload. Arguments are named by their positions."""

    schema: Schema
    has_record: bool
    """Without one, it may alias, write and fail, and may run any Python code."""
    writes: tuple[int, ...]
    aliases: tuple[int, ...]
    """The arguments that its results may be, hold or view."""
    is_pure: bool = False
    """Its results depend on its arguments alone, and it changes nothing."""
    is_pure_unless: int | None = None
    """An argument that must be false or zero for it to be pure."""
    statistics: tuple[int, ...] = ()
    """The arguments that it writes while `is_pure_unless` is set."""

    @property
    def gives_new_tensors(self) -> bool:
        """Whether its results never share memory with its arguments."""
        return self.aliasing is Aliasing.NONE and not self.writes

    @property
    def is_view(self) -> bool:
        return self.aliasing is Aliasing.VIEW and not self.writes

    @property
    def is_query(self) -> bool:
        """Whether it reads a layout and no data."""
        return self.reads is not Reads.DATA

    @property
    def keeps_layouts(self) -> bool:
        """Whether it leaves the shapes and strides of the tensors that it writes as they are."""
        return self.writes == (0,) and not self.resizes and self.aliasing is not Aliasing.VIEW

    @property
    def rule(self) -> Rule | None:
        """What gives the types of its results, if anything does. The rules load on first use."""
        return _rules().find_rule(self.schema, self.keeps_layouts) if self.has_record else None

    def infer(self, arguments: Sequence[Abstract], fresh: Fresh | None = None) -> list[Abstract]:
        """Return what is known of each result if the call returns; at least its declared type.

        abstract.py says how arguments and results are given. A size that is no expression in those
        of the arguments is None, or a symbol from `fresh`.
        """
        results: list[Abstract] = _rules().infer(self.schema, self.rule, arguments, fresh)
        return results


@cache
def _rules() -> Any:
    with BUILD_LOCK:
        from ivalue.operators.rules import lookup

    return lookup


@lru_cache(maxsize=4096)
def is_mutable(declared: Type) -> bool:
    """Whether a value can be changed in place, other than through the attributes of an object."""
    is_container = isinstance(declared, TensorType | ListType | DictType) or declared is model.ANY
    return is_container or any(map(is_mutable, declared.parts))


def _may_change(declared: Type) -> bool:
    return is_mutable(declared) or has_variables(declared)


@lru_cache(maxsize=4096)
def op_info(schema: Schema) -> OpInfo:
    """Return what is known of an overload."""
    facts = _facts_of(schema) if schema in table_schemas(schema.name) else None
    if facts is None:
        return _unrecorded(schema, None)
    arguments, names = list(enumerate(schema.arguments)), [it.name for it in schema.arguments]
    writes = tuple(at for at, it in arguments if it.is_mutable or at in facts.hidden_writes)
    is_quiet = not (writes or facts.has_effects) and bool(schema.returns)
    is_quiet &= not any(result.type is model.NONE for result in schema.returns)
    is_random = "nondeterministic_seeded" in tags_of(schema.full_name) or "generator" in names
    updated = () if schema.name.endswith("_functional") else _STATISTICS
    statistics = tuple(at for at, name in enumerate(names) if name in updated)
    flags = [at for at, name in enumerate(names) if name in _TRAINING_FLAGS]
    flag = flags[0] if flags and (is_random or statistics) else None
    if is_random and writes:  # running it on examples would advance the generator
        facts = replace(facts, is_static=False)
    return OpInfo(
        **vars(facts),
        schema=schema,
        has_record=True,
        writes=writes,
        aliases=_aliases(schema, facts.aliasing, writes),
        is_pure=is_quiet and not is_random and flag is None,
        is_pure_unless=flag if is_quiet else None,
        statistics=() if flag is None else statistics,
    )


def user_op_info(schema: Schema) -> OpInfo:
    """Return what is known of an overload that the program supplied, which may run at loading."""
    return _unrecorded(schema, costs.linear)


def _unrecorded(schema: Schema, cost: costs.Cost | None) -> OpInfo:
    mutable = tuple(at for at, it in enumerate(schema.arguments) if _may_change(it.type))
    return OpInfo(
        schema=schema, has_record=False, writes=mutable, aliases=mutable, resizes=True, cost=cost
    )


def _aliases(schema: Schema, aliasing: Aliasing, writes: tuple[int, ...]) -> tuple[int, ...]:
    if not any(_may_change(result.type) for result in schema.returns):
        return ()
    if aliasing is not Aliasing.ANY:
        return (0,) if aliasing is Aliasing.VIEW and not writes else writes
    return tuple(at for at, it in enumerate(schema.arguments) if _may_change(it.type))


def _facts_of(schema: Schema) -> Facts | None:
    name, functional = schema.name, functional_name(schema)
    if is_builtin(schema.full_name):
        return BUILTIN_RECORDS.get(functional, BUILTIN)
    for key in schema.full_name, name, f"{functional}.{schema.overload_name}", functional:
        if key in RECORDS:
            return RECORDS[key]
    # Torch does not tag every overload of such an operator.
    overloads = (schema, *table_schemas(functional))
    if any("pointwise" in tags_of(overload.full_name) for overload in overloads):
        return POINTWISE
    viewing = RECORDS.get(name.removesuffix("_copy"))
    if viewing is not None and viewing.aliasing is Aliasing.VIEW:
        return Facts(aliasing=Aliasing.NONE, reads_storage=viewing.reads_storage)
    return None


def makes_quantized(name: str) -> bool:
    """Whether an operator, such as `quantized::add`, may return a quantized tensor."""
    return RECORDS[name].makes_quantized if name in RECORDS else name.startswith("quantized::")
