"""What the two dialects of pickle share: the walk, the memo, and tensors on storages."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache
from operator import attrgetter
from pickle import MARK, NONE, PROTO, REDUCE, SETITEMS, STOP, TUPLE, TUPLE2
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ivalue import limits
from ivalue.errors import Attribute, Error, ForeignError, brief
from ivalue.formats.array_bytes import FloatCast
from ivalue.formats.picklers.opcodes import (
    BOOLS,
    Memo,
    encode_float,
    encode_int,
    encode_text,
    tuple_brackets,
)
from ivalue.formats.picklers.storage_plan import StorageRecord, Use, place
from ivalue.formats.picklers.tensor_calls import RESERVED_SLOTS, TensorCalls, no_hooks
from ivalue.formats.zip.writer import Sink, ZipWriter
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.bridge import from_torch_constant, loaded_torch
from ivalue.tensors.devices import CPU
from ivalue.tensors.info import HAVE_INFO, TensorInfo, tensor_info
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.types.dtypes import DType, Layout, find_dtype
from ivalue.values.cells import Cell
from ivalue.values.collector import collector_paused
from ivalue.values.foreign import Foreign
from ivalue.values.texts import LONG
from ivalue.values.tree.walker import SAME_PLACE, Visit, Walker


class Pickled(NamedTuple):
    """A pickle, and the storages that it refers to."""

    data: bytes
    storages: list[StorageRecord]

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum([record.nbytes for record in self.storages])

    def write(self, archive: ZipWriter, name: str = "data") -> None:
        """Add the records `<name>.pkl` and `<name>/<key>`."""
        archive.add(f"{name}.pkl", self.data)
        for record in self.storages:
            archive.add_chunks(f"{name}/{record.key}", record.nbytes, record.chunks())

    def write_archive(self, sink: Sink) -> None:
        """Write a whole checkpoint."""
        # There is no .format_version: it tells torch to compute offsets instead of reading them.
        archive = ZipWriter(sink)
        self.write(archive)
        archive.add("byteorder", sys.byteorder.encode())
        archive.add("version", b"3\n")
        archive.finish()


class Pickler(Walker[bytes]):
    """Turns one value into a pickle. A visit's result is the instruction that recalls the node.

    Cells are borrowed in `borrows`, which must stay open until the storages have been written.
    """

    finds_storages_by_key: ClassVar[bool]
    """Whether the reader does. If not, it shares a storage through the memo, and in one dtype."""

    def __init__(self, borrows: ExitStack, keep_foreign: bool, cast: FloatCast | None) -> None:
        super().__init__()
        self._borrows, self._keep_foreign, self._cast = borrows, keep_foreign, cast
        self._parts = [PROTO + b"\2"]
        self._emit = self._parts.append
        self._memo = Memo(RESERVED_SLOTS)
        self._gaps: dict[int, Use] = {}
        self._tensor_classes = {np.ndarray, getattr(loaded_torch(), "Tensor", None)}
        self._atoms: dict[type, Callable[[Any], bytes]] = {
            type(None): lambda _: NONE,
            bool: BOOLS.__getitem__,
            int: encode_int,
            float: encode_float,
            complex: self._complex,
            str: self._memo.text,
        }

    def dump(self, value: Any) -> Pickled:
        """Pickle `value`. Whatever cannot be written is refused here, with its path."""
        with collector_paused():
            try:
                self.run(value)
            finally:
                self._atoms.clear()  # its methods would keep this pickler, and so the value, alive
            self._emit(STOP)
            storages = self._fill_gaps()
            self._seen.clear()
            self._gaps.clear()
        size = sum(map(len, self._parts))
        limits.current().check("header_bytes", size, "all but the tensors of the value")
        return Pickled(b"".join(self._parts), storages)

    def revisit(self, node: Any, result: bytes) -> bytes:
        self._emit(result)
        return result

    def _store(self) -> bytes:
        """Keep what was just written in the memo, and return what recalls it."""
        put, get = self._memo.reserve()
        self._emit(put)
        return get

    def _complex(self, number: complex) -> bytes:
        parts = encode_float(number.real) + encode_float(number.imag)
        return self._memo.name("builtins", "complex") + parts + TUPLE2 + REDUCE

    def _each(self, entries: Iterable[tuple[Any, Any]], *, with_keys: bool = False) -> Visit[Any]:
        """Write the value of each entry, after its key if asked."""
        emit, atoms, known, define = self._emit, self._atoms, self._memo.known, self._memo.define
        for key, child in entries:
            if with_keys and (type(key) is str or type(key) is Attribute):
                if len(key) < LONG:
                    emit(known.get(key) or define(key, encode_text(key)))
                else:
                    emit(self._memo.text(key))
            elif with_keys:
                yield from self._each([(key, key)])
            encode = atoms.get(type(child))
            if encode is None:
                if not self._bare_tensor(child):
                    yield key, child
                continue
            try:
                emit(encode(child))
            except Error as error:
                raise error.at(key) from None

    def _assign(self, entries: Iterable[tuple[Any, Any]]) -> Visit[Any]:
        """Set entries of the mapping that was just written."""
        self._emit(MARK)
        yield from self._each(entries, with_keys=True)
        self._emit(SETITEMS)

    def _bare_tensor(self, tensor: Any) -> bool:
        """Write a dense tensor that has nothing but its elements, if that is what this is.

        State dicts hold thousands of those, and a visit would cost more than all else does.
        """
        cls, identity = type(tensor), id(tensor)
        if cls not in self._tensor_classes or identity in HAVE_INFO or identity in self._seen:
            return False
        if cls is np.ndarray:
            dtype = find_dtype(tensor.dtype)
        else:
            dtype = None if tensor.__dict__ else _bare_dtype(_traits(tensor))
        if dtype is None or self._cast is not None:
            return False
        self._leave_gap(Use("tensor", tensor, dtype, CPU, tensor.shape))
        put, recall = self._memo.reserve()
        self._seen[identity] = recall, tensor
        self._emit(REDUCE + put)
        return True

    def _tuple(self, entries: Iterable[tuple[object, Any]], length: int) -> Visit[Any]:
        opening, closing = tuple_brackets(length)
        self._emit(opening)
        yield from self._each(entries)
        self._emit(closing)

    def _arguments(self, *values: Any) -> Visit[Any]:
        return self._tuple([(SAME_PLACE, value) for value in values], len(values))

    def _content_of(self, cell: Cell) -> Any:
        return self._borrows.enter_context(cell.borrow_content())

    def _allow_foreign(self, name: str) -> None:
        if not self._keep_foreign:
            raise ForeignError(
                f"writing {brief(name)} would make the next reader import and call it; save "
                "ivalue.to_plain(value), or pass keep_foreign=True for a source that you trust,"
            )

    def _leave_gap(self, use: Use) -> None:
        """Keep a place for what can be written only when the storages are laid out."""
        if not self.finds_storages_by_key:
            use.slot = self._memo.reserve()
        self._gaps[len(self._parts)] = use
        self._emit(b"")

    def _dense(
        self, tensor: Any, info: TensorInfo, cast: FloatCast | None = None, between: bytes = b""
    ) -> None:
        """Write the function that rebuilds a dense tensor, then `between`, then its arguments."""
        dtype = dtype_of(tensor)
        self._leave_gap(
            Use(
                "tensor",
                tensor,
                dtype,
                info.device,
                tensor.shape,
                info.requires_grad,
                cast and cast.of(tensor),
                between,
            )
        )

    def _quantized(self, tensor: QuantizedTensor, info: TensorInfo, between: bytes = b"") -> None:
        """Like `_dense`, for a quantized tensor."""
        self._emit(self._memo.name("torch._utils", "_rebuild_qtensor") + between + MARK)
        self._leave_gap(Use("quantized", tensor.int_repr, tensor.dtype, info.device, tensor.shape))
        self._emit(MARK + self._memo.name("torch", tensor.qscheme.name))
        if tensor.axis is None:
            self._emit(encode_float(tensor.scale) + encode_int(tensor.zero_point))
        else:
            for table in (tensor.scale, tensor.zero_point):
                self._dense(table, tensor_info(table))
                self._emit(REDUCE)
            self._emit(encode_int(tensor.axis))
        self._emit(TUPLE + BOOLS[False] + no_hooks(self._memo) + TUPLE)

    def _storage_class(self, dtype: DType) -> str | None:
        """Name the class of storages of `dtype`; None where they are untyped."""
        raise NotImplementedError

    def _fill_gaps(self) -> list[StorageRecord]:
        calls, uses = TensorCalls(self._storage_class), list(self._gaps.values())
        records, views = place(uses, mix_dtypes=self.finds_storages_by_key)
        for position, use, record, view in zip(self._gaps, uses, records, views, strict=True):
            self._parts[position] = calls.encode(use, record, view)
        return calls.records


_traits = attrgetter("is_cpu", "requires_grad", "is_nested", "layout", "dtype")


@cache
def _bare_dtype(traits: tuple[Any, ...]) -> DType | None:
    """Return the dtype of a torch tensor with these `_traits`, if it has nothing else to save."""
    is_cpu, requires_grad, is_nested, layout, torch_dtype = traits
    dtype: DType = from_torch_constant(torch_dtype)
    is_dense = from_torch_constant(layout) is Layout.strided and dtype.category != "quantized"
    return dtype if is_dense and is_cpu and not (requires_grad or is_nested) else None


def entries_of(mapping: Any) -> Iterable[tuple[Any, Any]]:
    """Return the items of a dict. In a state dict, NumPy scalars become tensors again.

    Arithmetic on an array with no dimensions gives a scalar, which `load_state_dict` refuses.
    """
    items: Iterable[tuple[Any, Any]] = mapping.items()
    arrays = scalars = 0
    for name, value in items:
        if type(value) is np.ndarray:
            arrays += 1
        elif isinstance(value, np.generic) and find_dtype(value.dtype) is not None:
            scalars += 1
        elif not (isinstance(name, str) and name.endswith("_extra_state")):
            return items
    if not (arrays and scalars):
        return items
    return [
        (key, np.asarray(each) if isinstance(each, np.generic) else each) for key, each in items
    ]


def foreign_custom_class(foreign: Foreign) -> tuple[str, Any] | None:
    """Return the name and state of an instance of a C++ class, whichever dialect it came in."""
    name, state = foreign.name, foreign.state
    if name == "torch.ScriptObject" and type(state) is tuple and len(state) == 2:
        state, name = state
    is_custom = isinstance(name, str) and name.startswith("__torch__.torch.classes.")
    return (name, state) if is_custom and foreign.pickle_form == "new" else None
