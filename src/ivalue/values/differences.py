"""The differences between two values, each with its path.

Values are compared, not their carriers: a NumPy array equals a torch tensor, a NumPy scalar a
number and an OrderedDict a dict in any order. NaN equals NaN. 1, 1.0 and True all differ.
"""

from __future__ import annotations

import cmath
import enum
import math
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from ivalue import limits
from ivalue.errors import Attribute, UsageError, brief, describe, format_path, printable
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.blocks import ExpansionBudget
from ivalue.tensors.bridge import as_constant
from ivalue.tensors.decomposing import as_record
from ivalue.tensors.devices import Device, Stream
from ivalue.tensors.peeking import peek
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.records import TensorRecord
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.storage import Storage, as_storage, is_storage
from ivalue.types.dtypes import TorchConstant
from ivalue.values.cells import Cell
from ivalue.values.foreign import Foreign, plain_form
from ivalue.values.identity_dict import DICTS
from ivalue.values.leaves import is_device, is_stream, python_number
from ivalue.values.objects import Box, Capsule, EnumValue, Object, fields_of
from ivalue.values.registry import type_name
from ivalue.values.structure import children, is_object_array
from ivalue.values.tensor_differences import INEXACT, Mismatch, compare_elements
from ivalue.values.texts import TextPool
from ivalue.values.walker import ATOMS, SAME_PLACE, Visit, Walker, at_once

_MOST_REPEATED = 10_000
_USUAL_DEPTH = 24
_OWN_SPELLING = (np.ndarray, list, tuple, dict)
_MANGLING = re.compile(r"___torch_mangle_\d+\.")  # counts what the process had scripted before
_ABSENT: Any = object()
_Pairs = Iterable[tuple[object, Any, Any]]


class Difference(NamedTuple):
    """One place where two values differ. The side that lacks the entry holds None."""

    path: tuple[object, ...]
    kind: Literal["added", "removed", "changed"]
    left: Any
    right: Any
    detail: str
    error: float | None = None
    """The largest absolute error, where numbers or tensors of one shape differ."""

    def __str__(self) -> str:
        return f"{self.kind} {format_path(self.path) or 'the value'}: {self.detail}"

    def __repr__(self) -> str:
        return f"<Difference {self}>"


def diff(
    left: Any,
    right: Any,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    progress: Callable[[int], object] | None = None,
) -> list[Difference]:
    """Return the differences of two value trees, each with its path; empty if there are none.

    Floats agree where `abs(left - right) <= atol + rtol * abs(right)`. With a tolerance, float
    tensors are compared by value whatever their precision. Integers must always be equal.
    `progress` is called with the size in bytes of each tensor of `left` that has been compared.
    """
    if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
        raise UsageError(f"tolerances must be finite and not negative, got {rtol} and {atol}")
    comparison = _Comparison(rtol, atol, progress)
    with np.errstate(all="ignore"):
        comparison.run((left, right))
    return comparison.found


class PathBudget:
    """Bounds the memory and time that many long paths take to spell out."""

    def __init__(self) -> None:
        self._steps = 0

    def charge(self, path: tuple[object, ...]) -> tuple[object, ...]:
        if len(path) > _USUAL_DEPTH:
            self._steps += len(path) // _USUAL_DEPTH
            limits.current().check("repeats", self._steps, "the length of the paths to report")
        return path


def _summary(value: Any) -> str:
    """Name a value in a few words."""
    if is_tensor(value):
        record = as_record(value)
        return f"{dtype_of(value)} {list(value.shape)}" if record is None else repr(record)
    if isinstance(value, Foreign | Object | EnumValue | Device | Storage | TorchConstant):
        return repr(value)
    if type(value) in ATOMS:
        return brief(value)
    if isinstance(value, (*DICTS, list, tuple, set, frozenset, deque)):
        return f"{printable(type(value).__name__)} of {len(value)}"
    is_short = type(value).__module__.partition(".")[0] in ("pathlib", "datetime", "uuid")
    return printable(str(value)[:80]) if is_short else describe(value)


def _canonical(value: Any) -> Any:
    """Return one spelling of what NumPy, torch and this library each spell their own way."""
    if type(value) in ATOMS or isinstance(value, _OWN_SPELLING):
        return value
    if is_tensor(value):
        return as_record(value) or peek(value)
    if (number := python_number(value)) is not None:
        return number
    if isinstance(value, str | bytes):
        return str.__str__(value) if isinstance(value, str) else bytes(value)
    if is_device(value):
        return Device(value)
    if is_stream(value):
        return Stream(value.device, value.stream_id)
    return as_storage(value) if is_storage(value) else as_constant(value) or value


def _sort(value: Any) -> object:
    """Return what two values must have in common for their contents to be compared."""
    for family in (DICTS, list, tuple, np.ndarray):
        if isinstance(value, family):
            return family
    if isinstance(value, Foreign):
        return value.name, value.pickle_form == "global"
    if isinstance(value, Object):
        return Object, _MANGLING.sub("", value._class_type.name)
    if isinstance(value, TensorRecord):
        return type(value), value.dtype, value.shape, getattr(value, "layout", None)
    if isinstance(value, EnumValue | enum.Enum):
        name = value.type.name if isinstance(value, EnumValue) else type_name(type(value))
        return name, value.name
    return "path" if type(value).__module__.startswith("pathlib") else type(value)


def random_state(value: Any) -> Any:
    """Return the state of one of Python's or NumPy's random generators; None for other values."""
    module = type(value).__module__
    if module == "random":
        return value.getstate()
    if not module.startswith("numpy.random"):
        return None
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return getattr(value, "bit_generator", value).state


def code_of(module: Any) -> dict[str, Any]:
    """Return what a script module has besides attributes. A frozen one's weights are constants."""
    constants = list(module._code.constants)
    return {"code": module.sources, "constants": constants, "extra_files": module.extra_files}


def _content(value: Any) -> Iterable[tuple[object, Any]] | None:
    """Return what is compared inside `value`; None where `==` decides."""
    named: dict[str, Any]
    if isinstance(value, Foreign):
        return [(SAME_PLACE, plain_form(value))]
    if isinstance(value, QuantizedTensor):
        named = {name: getattr(value, name) for name in ("axis", "scale", "zero_point", "int_repr")}
    elif isinstance(value, SparseTensor):
        named = {"indices": value.parts[:-1], "values": value.values}
    elif isinstance(value, TensorRecord):
        named = {"parts": value.parts}
    elif isinstance(value, Storage):
        named = {"data": value.data}
    elif isinstance(value, Capsule | EnumValue | enum.Enum):
        named = {"value": value.value}
    elif isinstance(value, slice):
        named = {"start": value.start, "stop": value.stop, "step": value.step}
    elif (entries := children(value)) is not None:
        return entries
    elif hasattr(value, "__dataclass_fields__"):
        named = {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    elif (state := random_state(value)) is not None:
        named = {"state": state}
    elif not any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1]):  # a live module, say
        try:
            return [(Attribute("state"), value.__reduce_ex__(2)[1:3])]
        except (TypeError, RuntimeError):
            return None
    else:
        return None
    return [(Attribute(name), item) for name, item in named.items()]


def _is_matched_by_value(key: Any) -> bool:
    """Whether an equal key of another value is found by hashing; a tensor's or a NaN's is not."""
    pending = [key]
    while pending:
        part = pending.pop()
        if isinstance(part, tuple):
            pending += part
        elif (
            isinstance(part, Foreign | Object)
            or is_tensor(part)
            or (isinstance(part, float | np.floating) and part != part)
        ):
            return False
    return True


def _matched(
    left: Iterable[tuple[Any, Any]], right: Iterable[tuple[Any, Any]], texts: TextPool
) -> _Pairs:
    """Pair entries by key. Keys that only identity could match are paired in order."""
    ours, theirs = {}, {}  # type: tuple[dict[Any, Any], dict[Any, Any]]
    for table, entries in ((ours, left), (theirs, right)):
        unhashed = 0
        for key, value in entries:
            if type(key) is str or _is_matched_by_value(key):
                table[texts.shared(key if type(key) is str else _canonical(key))] = key, value
            else:
                table[_ABSENT, unhashed, "key"] = Attribute(f"keys()[{unhashed}]"), key
                table[_ABSENT, unhashed] = key, value
                unhashed += 1
    for slot, (key, value) in ours.items():
        yield key, value, theirs.pop(slot)[1] if slot in theirs else _ABSENT
    for key, value in theirs.values():
        yield key, _ABSENT, value


def _members(members: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Return a set's members as entries. Objects have no order there, so they go by name."""
    by_name = sorted(members, key=lambda item: item.name if isinstance(item, Foreign) else "")
    return ((item, item if _is_matched_by_value(item) else None) for item in by_name)


class _Span(NamedTuple):
    """The differences found inside one pair, and the length of the path that led to it."""

    start: int
    stop: int
    depth: int


class _Comparison(Walker[_Span | None]):
    """Walks pairs, and collects their differences in `found`."""

    def __init__(self, rtol: float, atol: float, progress: Callable[[int], object] | None) -> None:
        super().__init__()
        self._progress, self._paths = progress, PathBudget()
        self.found: list[Difference] = []
        self._rtol, self._atol = rtol, atol
        self._budget = ExpansionBudget("the size of the views to compare")
        self._met: tuple[set[int], set[int]] = set(), set()
        self._texts = TextPool()
        self._archives: set[tuple[int, int]] = set()
        self._crossings = self._repeated = 0

    def identity(self, node: Any) -> Hashable:
        return id(node[0]), id(node[1])

    def cycle(self, node: Any) -> Visit[_Span | None]:
        return at_once(None)

    def visit(self, node: Any) -> Visit[_Span | None]:
        start = len(self.found)
        left, right = node
        if left is right:
            return None
        if isinstance(left, Cell) or isinstance(right, Cell):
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

    def _compare(self, pairs: Iterable[Any], crosses: bool = False) -> Visit[Any]:
        for key, left, right in pairs:
            if crosses:
                self._crossings += 1
                limits.current().check("repeats", self._crossings, "the pairs of shared parts")
            if type(left) in ATOMS and type(left) is type(right):
                if self._texts.differ(left, right):
                    self._atoms(key, left, right)
            elif left is _ABSENT:
                self._report(key, "added", None, right, _summary(right))
            elif right is _ABSENT:
                self._report(key, "removed", left, None, _summary(left))
            else:
                before = len(self.found)
                span = yield key, (left, right)
                if span is not None and span.stop <= before:
                    self._repeat(key, left, right, span)
        return None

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
        self._report(key, "changed", left, right, f"{brief(left)} -> {brief(right)}", error)

    def _inner_pairs(self, left: Any, right: Any) -> _Pairs:
        """Report what differs in the pair itself, and return the pairs inside it."""
        if isinstance(left, Box) or isinstance(right, Box):
            if isinstance(left, Box) and isinstance(right, Box) and left._type is not right._type:
                return self._changed(left, right, printable(f"{left._type} -> {right._type}"))
            ours, theirs = (s._payload if isinstance(s, Box) else s for s in (left, right))
            return [(SAME_PLACE, ours, theirs)]
        ours, theirs = _canonical(left), _canonical(right)
        if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
            return self._arrays(left, right, ours, theirs)
        if _sort(ours) != _sort(theirs):
            return self._changed(left, right)
        if type(ours) in ATOMS:
            return [(SAME_PLACE, ours, theirs)]
        if isinstance(ours, set | frozenset):
            return _matched(_members(ours), _members(theirs), self._texts)
        if isinstance(ours, list | tuple | deque):
            return self._sequences(ours, theirs)
        if (content := _content(ours)) is not None:
            return chain(
                _matched(content, _content(theirs) or (), self._texts), self._code(ours, theirs)
            )
        return () if _leaves_equal(ours, theirs) else self._changed(left, right)

    def _code(self, left: Any, right: Any) -> _Pairs:
        """Pair the code of two script modules, once for all the submodules that share it."""
        if not all(isinstance(s, Object) and hasattr(type(s), "sources") for s in (left, right)):
            return ()
        if (archives := (id(left._code), id(right._code))) in self._archives:
            return ()
        self._archives.add(archives)
        return [(SAME_PLACE, code_of(left), code_of(right))]

    def _changed(
        self, left: Any, right: Any, detail: str | None = None, error: float | None = None
    ) -> _Pairs:
        detail = detail or f"{_summary(_canonical(left))} -> {_summary(_canonical(right))}"
        self._report(SAME_PLACE, "changed", left, right, detail, error)
        return ()

    def _sequences(self, left: Any, right: Any) -> _Pairs:
        fields = [fields_of(side) if isinstance(side, tuple) else None for side in (left, right)]
        if all(fields):
            return _matched(children(left) or (), children(right) or (), self._texts)
        longest = max(len(left), len(right))
        padded = ([*side, *[_ABSENT] * (longest - len(side))] for side in (left, right))
        return zip(range(longest), *padded, strict=True)

    def _arrays(self, left: Any, right: Any, ours: Any, theirs: Any) -> _Pairs:
        if ours.shape != theirs.shape:
            return self._changed(left, right)
        if not (is_tensor(ours) and is_tensor(theirs)):
            if hasattr(ours, "mask") or hasattr(theirs, "mask"):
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
        mismatch = compare_elements(ours, theirs, self._rtol, self._atol, self._budget)
        if self._progress is not None:
            self._progress(ours.nbytes)
        if not mismatch.elements and ours.dtype == theirs.dtype:
            return ()
        details = [*self._dtype_change(ours, theirs), *_mismatch_text(mismatch, ours.size)]
        return self._changed(left, right, ", ".join(details), mismatch.error) if details else ()

    def _dtype_change(self, left: Any, right: Any) -> list[str]:
        ours, theirs = dtype_of(left), dtype_of(right)
        in_precision = ours.category == theirs.category and ours.category in INEXACT
        is_tolerated = in_precision and (self._rtol or self._atol)
        return [] if ours is theirs or is_tolerated else [f"{ours} -> {theirs}"]


def _mismatch_text(mismatch: Mismatch, size: int) -> list[str]:
    count, error = mismatch
    return [f"{count} of {size} elements differ", f"largest error {error:.6g}"] if count else []


def _leaves_equal(left: Any, right: Any) -> bool:
    if type(left).__module__ == "decimal" and (left.is_nan() or right.is_nan()):
        return str(left) == str(right)
    if isinstance(left, np.generic) and left.tobytes() == right.tobytes():  # NaT
        return bool(left.dtype == right.dtype)
    return bool(left == right)
