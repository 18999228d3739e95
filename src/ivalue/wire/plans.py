"""Send a value whose structure an earlier scan has found, without scanning it again.

A plan is a generated function. Its guards confirm that a value has the classes, lengths, keys and
sharing of the one that was scanned. Numbers, strings and tensors may differ. It gives exactly what
a scan would, and reports no error: a value that does not match is scanned as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from gc import get_referents
from typing import Any, TypeAlias

from ormsgpack import packb

from ivalue import limits
from ivalue.wire.array_writing import ArrayTable, Elements, plain_classes
from ivalue.wire.forms import take_apart
from ivalue.wire.scanning import LONGEST_REPEATED, NUMBERS, Scan, is_short

_Contents: TypeAlias = tuple[ArrayTable, list[bytes]]
_Plan: TypeAlias = Callable[[Any], _Contents | None]

_MOST_PARTS, _DEEPEST = 500, 32
"""These bound the source of a plan, which Python compiles recursively."""
_MOST_KEPT = 4
_MOST_MISSES, _MISSES_PER_MATCH = 64, 4
"""Trying the plans costs time, so they are dropped after many misses. A match cancels a few."""
_FIRST_WAIT, _LONGEST_WAIT = 8, 1021
"""How many scans pass before the next plan is made. The wait doubles, as a plan costs dozens.

The value scanned when a wait ends gets the plan, so common structures are the likeliest to get one.
The longest wait is a prime, so that it does not always end on the same one of several structures.
"""


class Plans:
    """The latest plans. They keep no tensor alive, and threads may share them."""

    def __init__(self) -> None:
        self._plans: tuple[_Plan, ...] = ()
        self._scans, self._misses, self._due = 0, 0, _FIRST_WAIT

    def match(self, value: Any) -> _Contents | None:
        """Return the array table and the packed records of `value`, if it has a plan."""
        for plan in self._plans:
            try:
                found = plan(value)
            except Exception:  # a miss; if the value is at fault, the scan reports it
                continue
            if found is not None:
                if self._misses > 0:
                    self._misses -= _MISSES_PER_MATCH
                return found
        return None

    def learn(self, scan: Scan, value: Any) -> None:
        """Count a value that `scan` has written, and make its plan if one is due."""
        if scan.is_wide:
            return
        self._misses += 1
        if self._misses >= _MOST_MISSES:
            self._plans = ()
        if scan.stand_ins or scan.borrows is not None:
            return
        self._scans += 1
        if self._scans >= self._due:
            self._due = self._scans + min(self._scans, _LONGEST_WAIT)
            with suppress(_NoPlanError):
                self._plans = _Planner(scan).build(value), *self._plans[: _MOST_KEPT - 1]
                self._misses = 0


PLANS = Plans()


class _NoPlanError(Exception):
    """The value is too large for a plan, or holds something that guards cannot check."""


class _Planner:
    """Generates the plan for values like the one that a scan went through."""

    def __init__(self, scan: Scan) -> None:
        from ivalue.calls.generated import FunctionBuilder

        self._scan = scan
        self._function = FunctionBuilder(
            current_limits=limits.current,
            get_referents=get_referents,
            packb=packb,
            take_apart=take_apart,
            ArrayTable=ArrayTable,
            NUMBERS=NUMBERS,
        )
        self._tensor_ids = dict.fromkeys(map(id, scan.table.owners))
        self._parts = 0
        self._variables: dict[int, str] = {}
        """The variable of each container, tensor and object, by id, to guard its sharing."""
        self._by_class: dict[type, list[str]] = {}
        """The same variables by class. A guard checks that they are different objects."""
        self._records: dict[bytes, str] = {}
        """The expression of each record, by its packed reference, which sorts as its number."""

    def build(self, root: Any) -> _Plan:
        scan, function = self._scan, self._function
        expression = self._visit(root, "value", 0)
        if id(root) not in scan.records:
            self._records[packb(scan.references[0])] = f"['value', {expression}]"
        if len(self._records) != len(scan.records):  # an integer over 64 bits has one too
            raise _NoPlanError
        self._require(f"current_limits().depth >= {limits.current().depth:d}")
        for variables in self._by_class.values():
            if len(variables) > 1:
                ids = ", ".join(f"id({variable})" for variable in variables)
                self._require(f"len({{{ids}}}) == {len(variables)}")
        function.add("table = ArrayTable()")
        if tensors := ", ".join(self._variables[key] for key in self._tensor_ids):
            self._require(f"not table.add_plain([{tensors}])")
        records = ", ".join(f"packb({text})" for _, text in sorted(self._records.items()))
        function.add(f"return table, [{records}]")
        return function.build("plan", ["value"])

    def _require(self, condition: str) -> None:
        self._function.add(f"if not ({condition}): return None")

    def _visit(self, item: Any, variable: str, depth: int) -> str:
        """Add the guards that `variable` is like `item`. Return what stands for it in a record."""
        cls, constant = type(item), self._function.constant
        if depth > _DEEPEST or cls is Elements:
            raise _NoPlanError
        # `packb` raises for an integer over 64 bits or a lone surrogate, so they need no guard.
        if cls in NUMBERS:
            self._require(f"type({variable}) in NUMBERS")
            return variable
        if is_short(item):
            fits = f"len({variable}) <= {LONGEST_REPEATED}"
            self._require(f"type({variable}) is {cls.__name__} and {fits}")
            return variable
        reference = self._scan.references[id(item)]
        if id(item) in self._variables:
            self._require(f"{variable} is {self._variables[id(item)]}")
            return constant(reference)
        self._variables[id(item)] = variable
        self._by_class.setdefault(cls, []).append(variable)
        self._require(f"type({variable}) is {constant(cls)}")
        if reference is None:
            return self._in_place(item, variable, depth)
        if cls is tuple:
            fields = ["'tuple'", *self._unpack(item, variable, depth)]
        elif id(item) in self._scan.records:
            record = self._scan.records[id(item)]
            fields = self._unpack(record, f"take_apart({variable}).record()", depth)
        elif id(item) in self._tensor_ids and type(item) in plain_classes():
            return constant(reference)
        else:
            raise _NoPlanError
        self._records[packb(reference)] = f"[{', '.join(fields)}]"
        return constant(reference)

    def _in_place(self, item: Any, variable: str, depth: int) -> str:
        """Like `_visit`, for a dict, a list or a long string."""
        constant = self._function.constant
        if type(item) is dict:
            # `get_referents` lists only the values if each key is exactly a str.
            self._require(f"len({variable}) == {len(item)} == len(get_referents({variable}))")
            self._require(f"[*{variable}] == {constant([*item])}")
            values = self._unpack(item.values(), f"{variable}.values()", depth)
            pairs = [f"{constant(key)}: {text}" for key, text in zip(item, values, strict=True)]
            return f"{{{', '.join(pairs)}}}"
        if type(item) is str:
            return variable
        if item and NUMBERS.issuperset(map(type, item)):  # any length will do
            self._require(f"NUMBERS.issuperset(map(type, {variable}))")
            return variable
        return f"[{', '.join(self._unpack(item, variable, depth))}]"

    def _unpack(self, items: Collection[Any], source: str, depth: int) -> list[str]:
        """Visit each of `items` as a part of `source`. Another number of them raises ValueError."""
        first, self._parts = self._parts, self._parts + len(items)
        if self._parts > _MOST_PARTS:
            raise _NoPlanError
        variables = [f"part_{number}" for number in range(first, self._parts)]
        self._function.add(f"[{', '.join(variables)}] = {source}")
        return [self._visit(*pair, depth + 1) for pair in zip(items, variables, strict=True)]
