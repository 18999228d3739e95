"""Send a value whose structure an earlier scan has found, without scanning it again.

A plan confirms that a value has the classes, lengths, keys, sharing and dtypes of the one that was
scanned, and that its tensors belong in the same buffers. Numbers, strings, shapes and elements may
differ. A plan reports no error: a value that does not match is scanned as usual.
"""

from __future__ import annotations

import ctypes
from collections.abc import Collection
from functools import partial
from gc import get_referents
from typing import Any

from numpy import ndarray
from ormsgpack import packb

from ivalue import limits
from ivalue.calls.generated import FunctionBuilder
from ivalue.tensors.dlpack import has_memory
from ivalue.tensors.exported_buffers import LARGE_BYTES
from ivalue.tensors.info import HAVE_INFO
from ivalue.tensors.packing import address_ranges, entangled, meeting
from ivalue.wire.buffers import lay_out, padding_for
from ivalue.wire.forms import Elements, take_apart
from ivalue.wire.header import Frame
from ivalue.wire.scanning import LONGEST_REPEATED, NUMBERS, Scan, bare_array, is_bare, is_short

# These bound the source of a plan, which Python compiles recursively and not in linear time.
_MOST_PARTS, _DEEPEST = 10_000, 32


class _NoPlanError(Exception):
    """The value holds something that needs a scan each time."""


def plan_of(scan: Scan, root: Any) -> Plan | None:
    """Return the plan for values like `root`, which `scan` has written, if they can have one."""
    if scan.stand_ins or scan.batches or scan.borrows is not None:
        return None
    try:
        return Plan(scan, root)
    except _NoPlanError:
        return None


class Plan:
    """Writes the messages of one structure. It never changes, and keeps no tensor alive."""

    def __init__(self, scan: Scan, root: Any) -> None:
        self._match = _Matcher(scan).build(root)
        self._entries = [entry[:2] for entry in scan.entries]
        self._has_torch = any(type(source) is not ndarray for source in scan.sources)
        self._others = [at for at, entry in enumerate(scan.entries) if len(entry) > 2]
        self._pooled = [
            (at, source.dtype, array.shape, size := array.nbytes, padding_for(size), _reader(size))
            for at, (source, array) in enumerate(zip(scan.sources, scan.arrays, strict=True))
            if len(scan.entries[at]) == 2
        ]
        self._unpooled = [(at, scan.sources[at].dtype) for at in self._others]

    def frames(self, value: Any, loose: bool) -> list[Frame] | None:
        """Return the frames of `value`, or None if it does not match."""
        try:
            if (found := self._match(value)) is None:
                return None
            return self._frames(found[0], found[1], loose)
        except Exception:  # the scan meets it again, and says what and where it is
            return None

    def _frames(self, tensors: list[Any], records: list[bytes], loose: bool) -> list[Frame] | None:
        pieces: list[Any] = []
        spans = []
        arrays = {}
        entries = self._entries.copy()
        for at, dtype, shape, size, padding, read in self._pooled:
            tensor = tensors[at]
            if tensor.dtype != dtype:
                return None
            if tensor.shape != shape:
                if (size := tensor.nbytes) >= LARGE_BYTES:
                    return None
                entries[at] = entries[at][0], tuple(tensor.shape)
                # A reader for each size would be a new class for each.
                padding, read = padding_for(size), partial(ctypes.string_at, size=size)
            if type(tensor) is ndarray:
                if not tensor.flags.c_contiguous:
                    return None
                arrays[at] = tensor
                pieces += tensor, padding
            elif (
                is_bare(tensor)
                and tensor.is_contiguous()
                and not (tensor.is_conj() or tensor.is_neg())
                and (has_memory(tensor, size) or not size)
            ):  # all there is to it is the bytes at its address
                start = tensor.data_ptr()
                spans.append((start, start + size, at))
                pieces += read(start), padding
            else:
                return None
        for at, dtype in self._unpooled:
            tensor = tensors[at]
            arrays[at] = array = tensor if type(tensor) is ndarray else bare_array(tensor)
            if array is None or tensor.dtype != dtype:
                return None
            entries[at] = entries[at][0], array.shape
        shared: Collection[int]
        if self._has_torch:
            shared = meeting(spans + address_ranges(arrays.items(), tensors) if arrays else spans)
        else:
            shared = entangled(tensors)
        if shared and not set(self._others).issuperset(shared):
            return None
        for at in self._others:
            array = arrays[at]
            if array.nbytes < LARGE_BYTES and array.flags.c_contiguous and at not in shared:
                return None  # it now belongs in the pool
        return lay_out(pieces, self._others, shared, arrays, entries, tensors, records, loose)


def _reader(size: int) -> Any:
    """Return what views the `size` bytes at an address, which is far cheaper than an array."""
    return (ctypes.c_char * size).from_address if size else lambda address: b""


class _Matcher:
    """Generates the function that gives the tensors and packed records of a value, or None."""

    def __init__(self, scan: Scan) -> None:
        self._scan = scan
        self._function = FunctionBuilder(
            current_limits=limits.current,
            get_referents=get_referents,
            packb=packb,
            take_apart=take_apart,
            HAVE_INFO=HAVE_INFO,
            NUMBERS=NUMBERS,
        )
        self._tensor_ids = set(map(id, scan.sources))
        self._parts = 0
        self._variables: dict[int, str] = {}
        """By id, for each object that must arrive as one if it occurs twice."""
        self._records: dict[bytes, str] = {}
        """The expression of each record, by its packed reference, which sorts as its number."""

    def build(self, root: Any) -> Any:
        scan, function = self._scan, self._function
        self._require(f"current_limits().depth >= {limits.current().depth:d}")
        expression = self._visit(root, "value", 0)
        if id(root) not in scan.records:
            self._records[packb(scan.references[0])] = f"['value', {expression}]"
        if len(self._records) != len(scan.records):  # as when a wide integer has one
            raise _NoPlanError
        tensors = ", ".join(self._variables[id(source)] for source in scan.sources)
        if self._variables:
            function.add(f"ids = {{{', '.join(f'id({v})' for v in self._variables.values())}}}")
            self._require(f"len(ids) == {len(self._variables)} and HAVE_INFO.isdisjoint(ids)")
        records = ", ".join(f"packb({text})" for _, text in sorted(self._records.items()))
        function.add(f"return [{tensors}], [{records}]")
        return function.build("match", ["value"])

    def _require(self, condition: str) -> None:
        self._function.add(f"if not ({condition}): return None")

    def _visit(self, item: Any, variable: str, depth: int) -> str:
        """Add the guards that `variable` is like `item`. Return what stands for it in a record."""
        cls, constant = type(item), self._function.constant
        if depth > _DEEPEST or cls is Elements:
            raise _NoPlanError
        # MessagePack refuses a wide integer and a lone surrogate, which is a mismatch too.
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
        self._require(f"type({variable}) is {constant(cls)}")
        if reference is None:
            return self._in_place(item, variable, depth)
        if cls is tuple:
            fields = ["'tuple'", *self._unpack(item, variable, depth)]
        elif id(item) in self._scan.records:
            record = self._scan.records[id(item)]
            fields = self._unpack(record, f"take_apart({variable}).record()", depth)
        elif id(item) in self._tensor_ids:
            return constant(reference)
        else:
            raise _NoPlanError
        self._records[packb(reference)] = f"[{', '.join(fields)}]"
        return constant(reference)

    def _in_place(self, item: Any, variable: str, depth: int) -> str:
        """Like `_visit`, for a dict, a list or a long string."""
        constant = self._function.constant
        if type(item) is dict:
            # As in the scan, the collector tells whether each key is exactly a str.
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
