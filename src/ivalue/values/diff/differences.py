"""The differences between two values, each with its path.

Values are compared, not their carriers: a NumPy array equals a torch tensor, a NumPy scalar a
number and an OrderedDict a dict in any order. NaN equals NaN. 1, 1.0 and True all differ.
"""

from __future__ import annotations

import cmath
import math
from bisect import bisect
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from operator import ne
from typing import Any, NamedTuple

import numpy as np

from ivalue import limits
from ivalue.errors import Attribute, brief, describe, format_path, printable
from ivalue.tensors.basics import dtype_of, is_masked_array, is_tensor
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.devices import Device
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.refs import TensorRef, read_tensor
from ivalue.tensors.storage import Storage
from ivalue.tensors.torch_records import as_record
from ivalue.types.dtypes import TorchConstant
from ivalue.values.cells import Cell
from ivalue.values.collector import collector_paused
from ivalue.values.diff.batches import Compared, compare_small
from ivalue.values.diff.elements import INEXACT, NO_MISMATCH, Mismatch, Sums, compare_elements
from ivalue.values.diff.matching import (
    ABSENT,
    Pairs,
    canonical,
    content_of,
    leaves_equal,
    matched,
    set_entries,
    sort_of,
)
from ivalue.values.diff.renames import with_renames
from ivalue.values.diff.report import Difference, Differences, Total, dotted_name, is_counter
from ivalue.values.foreign import Foreign, attributes_of, is_module, label_of
from ivalue.values.identity_dict import CONTAINERS, DICTS
from ivalue.values.objects import Box, EnumValue, Object, payload_of
from ivalue.values.plain_forms import OpenBytes
from ivalue.values.texts import TextPool
from ivalue.values.tree.structure import children, is_object_array
from ivalue.values.tree.tuples import fields_of
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, PathBudget, Visit, Walker, at_once

_MOST_REPEATED = 10_000
_DENSE = (np.ndarray, TensorRef)
_HOLDERS = (*CONTAINERS, Foreign, Object)  # one of these on both sides has tensors to count
_SHOWN_WHOLE, _MOST_SEARCHED = 60, 1 << 16


class Options(NamedTuple):
    """The arguments of `ivalue.diff`, and what opens saved bytes."""

    rtol: float = 0.0
    atol: float = 0.0
    depth: int | None = None
    progress: Callable[[int], object] | None = None
    open_bytes: OpenBytes = lambda data: None


def differences(left: Any, right: Any, options: Options) -> Differences:
    """Compare two values. What holds the same tensors under another name is one difference."""
    budget = ExpansionBudget("the size of the views to compare")

    def agree(old: Any, new: Any) -> bool:
        trial = _Comparison(Options(), budget)
        trial.run((old, new))
        return not trial.found

    comparison = _Comparison(options, budget)
    with np.errstate(all="ignore"), collector_paused():
        measure = options.depth is not None
        comparison.compared = compare_small(left, right, options.rtol, options.atol, measure)
        comparison.run((left, right))
        found = with_renames(comparison.found, agree)
    totals = [
        Total(name, changed, unchanged, sums.relative if any(sums) else None, sums.cosine)
        for name, (changed, unchanged, sums) in comparison.groups.items()
    ]
    return Differences(found, comparison.unchanged, totals)


def _summary(value: Any) -> str:
    """Name a value in a few words."""
    if is_tensor(value):
        record = None if isinstance(value, TensorRef) else as_record(value)
        return f"{dtype_of(value)} {list(value.shape)}" if record is None else repr(record)
    if isinstance(value, Foreign):
        return label_of(value)
    if isinstance(value, Object | EnumValue | Device | Storage | TorchConstant):
        return repr(value)
    if type(value) in ATOMS:
        return brief(value)
    if isinstance(value, (*DICTS, list, tuple, set, frozenset, deque)):
        return f"{printable(type(value).__name__)} of {len(value)}"
    is_short = type(value).__module__.partition(".")[0] in ("pathlib", "datetime", "uuid")
    return printable(str(value)[:80]) if is_short else describe(value)


class _Span(NamedTuple):
    """The differences found inside one pair, and the length of the path that led to it."""

    start: int
    stop: int
    depth: int


class _Comparison(Walker[_Span | None]):
    """Walks pairs, and collects their differences in `found`."""

    def __init__(self, options: Options, budget: ExpansionBudget) -> None:
        super().__init__()
        self.found: list[Difference] = []
        self.unchanged = 0
        self.groups: dict[str, tuple[int, int, Sums]] = {}
        """By the start of their names: how many tensors changed, how many not, and their sums."""
        self.compared: Compared = {}
        """The pairs of tensors that need no visit."""
        self._options, self._budget, self._paths = options, budget, PathBudget()
        self._rtol, self._atol = options.rtol, options.atol
        self._sums = Sums()
        """Those of the arrays that were compared last."""
        self._is_in_tensor = False
        self._met: tuple[set[int], set[int]] = set(), set()
        self._texts = TextPool()
        self._ordered: dict[int, Any] = {}
        self._archives: set[tuple[int, int]] = set()
        self._crossings = self._repeated = 0

    def identity(self, node: Any) -> Hashable:
        return id(node[0]), id(node[1])

    def cycle(self, node: Any) -> Visit[_Span | None]:
        return at_once(None)

    def visit(self, node: Any) -> Visit[_Span | None]:
        start = len(self.found)
        left, right = node
        if not self._is_in_tensor and is_tensor(left) and is_tensor(right):
            yield from self._tensors(left, right)
        elif left is right and not isinstance(left, _HOLDERS):
            return None
        elif isinstance(left, Cell) or isinstance(right, Cell):
            cell = left if isinstance(left, Cell) else right
            with cell.borrow_content() as held:
                yield from self._compare([(SAME_PLACE, *(held if s is cell else s for s in node))])
        else:
            # Where two values share their parts differently, each part may meet each other one.
            crosses = id(left) in self._met[0] and id(right) in self._met[1]
            self._met[0].add(id(left))
            self._met[1].add(id(right))
            if pairs := self._inner_pairs(left, right):
                yield from self._compare(pairs, crosses)
        return _Span(start, len(self.found), len(self.path)) if len(self.found) > start else None

    def _tensors(self, left: Any, right: Any) -> Visit[Any]:
        """Compare two tensors, and count them as one pair however many parts they have."""
        start, depth, self._sums = len(self.found), self._options.depth, NO_MISMATCH.sums
        if (left is not right or depth is not None) and (pairs := self._inner_pairs(left, right)):
            self._is_in_tensor = True
            yield from self._compare(pairs)
            self._is_in_tensor = False
            if depth is not None or len(self.found) > start:
                self._measure_records(canonical(left), canonical(right), start)
        self._count(SAME_PLACE, left, len(self.found) > start, self._sums)
        return None

    def _count(self, key: object, left: Any, is_changed: bool, own: Sums) -> None:
        self.unchanged += not is_changed
        depth = self._options.depth
        if depth is not None and not is_counter(path := self._path_to(key), left):
            name = ".".join(dotted_name(path).split(".")[:depth])
            changed, unchanged, sums = self.groups.get(name, (0, 0, Sums()))
            self.groups[name] = changed + is_changed, unchanged + (not is_changed), sums.plus(own)

    def _known(self, key: object, left: Any, right: Any, mismatch: Mismatch, size: int) -> None:
        """Report and count two tensors that were compared in a batch."""
        if mismatch.elements:
            self._report_elements(key, left, right, _mismatch_text(mismatch, size), mismatch)
        self._count(key, left, bool(mismatch.elements), mismatch.sums)
        if self._options.progress is not None:
            self._options.progress(left.nbytes)

    def _report_elements(
        self, key: object, left: Any, right: Any, details: list[str], mismatch: Mismatch
    ) -> None:
        figures = mismatch.error, mismatch.sums.relative, mismatch.sums.cosine
        self._report(key, "changed", left, right, ", ".join(details), *figures)

    def _measure_records(self, left: Any, right: Any, start: int) -> None:
        """The integers of a quantized tensor say nothing of how far it moved; its floats do."""
        if isinstance(left, QuantizedTensor):
            floats = read_tensor(left).to_dense(), read_tensor(right).to_dense()
            self._sums = compare_elements(*floats, 0, 0, self._budget, measure=True).sums
            figures: dict[str, Any] = {"relative": self._sums.relative, "cosine": self._sums.cosine}
            self.found[start:] = [each._replace(**figures) for each in self.found[start:]]

    def _compare(self, pairs: Iterable[Any], crosses: bool = False) -> Visit[Any]:
        for key, left, right in pairs:
            if crosses:
                self._cross()
            if type(left) in ATOMS and type(left) is type(right):
                if not self._texts.differ(left, right):
                    continue
                if type(left) is not bytes or (opened := self._opened(left, right)) is None:
                    self._atoms(key, left, right)
                else:
                    yield from self._compare([(key, *opened)])
            elif left is ABSENT:
                self._report(key, "added", None, right, _summary(right))
            elif right is ABSENT:
                self._report(key, "removed", left, None, _summary(left))
            elif not self._is_in_tensor and (known := self.compared.get((id(left), id(right)))):
                self._known(key, left, right, *known)
            else:
                before = len(self.found)
                span = yield key, (left, right)
                if span is not None and span.stop <= before:
                    self._repeat(key, left, right, span)
        return None

    def _opened(self, left: bytes, right: bytes) -> tuple[Any, Any] | None:
        ours, theirs = map(self._options.open_bytes, (left, right))
        return None if ours is None or theirs is None else (ours, theirs)

    def _report(self, key: object, kind: Any, *fields: Any) -> None:
        self.found.append(Difference(self._path_to(key), kind, *fields))

    def _path_to(self, key: object) -> tuple[object, ...]:
        return self._paths.charge(self.path if key is SAME_PLACE else (*self.path, key))

    def _repeat(self, key: object, left: Any, right: Any, span: _Span) -> None:
        """Report a shared part under another path: in full at first, later by reference."""
        self._repeated += span.stop - span.start
        if self._repeated > _MOST_REPEATED and span.stop - span.start > 1:
            first = format_path(self.found[span.start].path[: span.depth])
            self._report(key, "changed", left, right, f"the same differences as at {first}")
            return
        path = self._path_to(key)
        earlier = self.found[span.start : span.stop]
        self.found += [each._replace(path=path + each.path[span.depth :]) for each in earlier]

    def _atoms(self, key: object, left: Any, right: Any) -> None:
        """Report two unequal atoms of one class, unless they are close enough."""
        error = None
        if isinstance(left, float | complex):
            finite = cmath.isfinite(left) and cmath.isfinite(right)
            gap = left - right
            error = math.hypot(gap.real, gap.imag) if finite else math.inf
            allowed = self._atol + self._rtol * math.hypot(right.real, right.imag)
            if error <= allowed if finite else repr(left) == repr(right):
                return
        elif type(left) is int:
            error = float(abs(left - right)) if abs(left - right) < 2**1000 else math.inf
        self._report(key, "changed", left, right, _change_text(left, right), error)

    def _inner_pairs(self, left: Any, right: Any) -> Pairs:
        """Report what differs in the pair itself, and return the pairs inside it."""
        if isinstance(left, Box) or isinstance(right, Box):
            if isinstance(left, Box) and isinstance(right, Box) and left._type is not right._type:
                return self._changed(left, right, printable(f"{left._type} -> {right._type}"))
            return [(SAME_PLACE, payload_of(left), payload_of(right))]
        ours, theirs = canonical(left), canonical(right)
        if isinstance(ours, _DENSE) and isinstance(theirs, _DENSE):
            return self._arrays(left, right, ours, theirs)
        if sort_of(ours) != sort_of(theirs):
            return self._changed(left, right)
        if type(ours) in ATOMS:
            return [(SAME_PLACE, ours, theirs)]
        if isinstance(ours, set | frozenset):
            return matched(set_entries(ours), set_entries(theirs), self._texts)
        if isinstance(ours, list | tuple | deque):
            return self._sequences(ours, theirs)
        if isinstance(ours, Foreign):
            self._check_order(ours, theirs)
        if (content := content_of(ours)) is not None:
            return chain(
                matched(content, content_of(theirs) or (), self._texts), self._code(ours, theirs)
            )
        return () if leaves_equal(ours, theirs) else self._changed(left, right)

    def _check_order(self, left: Foreign, right: Foreign) -> None:
        """A module runs its layers in order, and an optimizer numbers its parameters."""
        sides = attributes_of(left), attributes_of(right)
        for table in ("_modules", "_parameters") if all(map(is_module, sides)) else ():
            tables = [side[table] for side in sides]
            if id(tables[0]) in self._ordered and id(tables[1]) in self._ordered:
                self._cross(len(tables[0]) + len(tables[1]))
            self._ordered |= {id(each): each for each in tables}
            ours, theirs = (
                [key for key in mine if type(key) is str and key in other]
                for mine, other in (tables, tables[::-1])
            )
            if ours != theirs:
                old, new = next(pair for pair in zip(ours, theirs, strict=True) if ne(*pair))
                detail = f"the order differs: {brief(new)} now comes before {brief(old)}"
                self._report(table, "changed", *tables, detail)

    def _cross(self, pairs: int = 1) -> None:
        self._crossings += pairs
        limits.current().check("repeats", self._crossings, "the pairs of shared parts")

    def _code(self, left: Any, right: Any) -> Pairs:
        """Pair the code of two script modules, once for all the submodules that share it."""
        if not (isinstance(left, Object) and isinstance(right, Object)):
            return ()
        owners = left._code_owner(), right._code_owner()
        if None in owners or (archives := (id(owners[0]), id(owners[1]))) in self._archives:
            return ()
        self._archives.add(archives)
        return [(SAME_PLACE, left._code_entries(), right._code_entries())]

    def _changed(self, left: Any, right: Any, detail: str | None = None) -> Pairs:
        detail = detail or f"{_summary(canonical(left))} -> {_summary(canonical(right))}"
        self._report(SAME_PLACE, "changed", left, right, detail)
        return ()

    def _sequences(self, left: Any, right: Any) -> Pairs:
        fields = [fields_of(side) if isinstance(side, tuple) else None for side in (left, right)]
        if all(fields):
            return matched(children(left) or (), children(right) or (), self._texts)
        longest = max(len(left), len(right))
        padded = ([*side, *[ABSENT] * (longest - len(side))] for side in (left, right))
        return zip(range(longest), *padded, strict=True)

    def _arrays(self, left: Any, right: Any, ours: Any, theirs: Any) -> Pairs:
        if ours.shape != theirs.shape:
            return self._changed(left, right)
        if not (is_tensor(ours) and is_tensor(theirs)):
            if isinstance(ours, TensorRef) or isinstance(theirs, TensorRef):
                return self._changed(left, right)
            if is_masked_array(ours) or is_masked_array(theirs):
                masks = Attribute("mask"), np.ma.getmaskarray(ours), np.ma.getmaskarray(theirs)
                return [(Attribute("data"), np.asarray(ours), np.asarray(theirs)), masks]
            if ours.dtype.newbyteorder("=") != theirs.dtype.newbyteorder("="):
                return self._changed(left, right, printable(f"{ours.dtype} -> {theirs.dtype}"))
            if is_object_array(ours):
                return zip(range(ours.size), ours.flat, theirs.flat, strict=True)
            if ours.dtype.names:
                return [(name, ours[name], theirs[name]) for name in ours.dtype.names]
            same = ours.tobytes() == theirs.tobytes() or np.array_equal(ours, theirs)
            return () if same else self._changed(left, right, "elements differ")
        measure = self._options.depth is not None
        mismatch = compare_elements(ours, theirs, self._rtol, self._atol, self._budget, measure)
        self._sums = mismatch.sums
        if self._options.progress is not None:
            self._options.progress(ours.nbytes)
        if not mismatch.elements and ours.dtype is theirs.dtype:
            return ()
        if details := [*self._dtype_change(ours, theirs), *_mismatch_text(mismatch, ours.size)]:
            self._report_elements(SAME_PLACE, left, right, details, mismatch)
        return ()

    def _dtype_change(self, left: Any, right: Any) -> list[str]:
        ours, theirs = dtype_of(left), dtype_of(right)
        in_precision = ours.category == theirs.category and ours.category in INEXACT
        is_tolerated = in_precision and (self._rtol or self._atol)
        return [] if ours is theirs or is_tolerated else [f"{ours} -> {theirs}"]


def _change_text(left: Any, right: Any) -> str:
    """Format two atoms. Of texts that are too long to show, show where they first differ."""
    is_long = isinstance(left, str | bytes) and max(len(left), len(right)) > _SHOWN_WHOLE
    if not is_long or left[:_MOST_SEARCHED] == right[:_MOST_SEARCHED]:
        return f"{brief(left)} -> {brief(right)}"
    at = bisect(range(1, _MOST_SEARCHED), False, key=lambda end: left[:end] != right[:end])
    shown = slice(start := max(at - _SHOWN_WHOLE // 3, 0), start + _SHOWN_WHOLE)
    return f"from position {start}: {brief(left[shown])} -> {brief(right[shown])}"


def _mismatch_text(mismatch: Mismatch, size: int) -> list[str]:
    count, error, _ = mismatch
    return [f"{count} of {size} elements differ", f"largest error {error:.6g}"] if count else []
