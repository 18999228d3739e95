"""What the two dialects of pickle share: the walk, the memo, and tensors on storages."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pickle import BINPERSID, EMPTY_TUPLE, MARK, NONE, PROTO, REDUCE, STOP, TUPLE, TUPLE2
from typing import Any, ClassVar, NamedTuple, Self

from ivalue import limits
from ivalue.errors import Error, ForeignError, UnsupportedValueError, brief
from ivalue.files.writing.chunks import cast_dtype
from ivalue.files.writing.opcodes import (
    BOOLS,
    Memo,
    encode_float,
    encode_int,
    encode_ints,
    encode_text,
    tuple_brackets,
)
from ivalue.files.writing.storages import StorageRecord, Use, place
from ivalue.files.writing.zip_writer import ZipWriter
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.bridge import is_torch_tensor, loaded_torch
from ivalue.tensors.info import TensorInfo, tensor_info
from ivalue.tensors.packing import View, contiguous_strides
from ivalue.tensors.records import QuantizedTensor
from ivalue.types.dtypes import DType
from ivalue.values.cells import Cell
from ivalue.values.foreign import Foreign
from ivalue.values.walker import SAME_PLACE, Visit, Walker


class Pickled(NamedTuple):
    """A pickle, and the storages that it refers to."""

    data: bytes
    storages: list[StorageRecord]

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum(record.nbytes for record in self.storages)

    def write(self, archive: ZipWriter, name: str = "data") -> None:
        """Add the records `<name>.pkl` and `<name>/<key>`."""
        archive.add(f"{name}.pkl", self.data)
        for record in self.storages:
            archive.add_chunks(f"{name}/{record.key}", record.nbytes, record.chunks())


class _Gap(NamedTuple):
    """A part of the pickle that can be written only when the storages are laid out."""

    position: int
    shape: tuple[int, ...]
    requires_grad: bool
    between: bytes


class Pickler(Walker[bytes]):
    """Turns one value into a pickle. A visit's result is the instruction that recalls the node.

    Use it in a `with` block that also writes the storages: cells stay borrowed until it ends.
    """

    mixes_dtypes: ClassVar[bool]
    """Whether the dialect lets tensors of different dtypes share a storage."""

    def __init__(self, keep_foreign: bool, floats: DType | None) -> None:
        """With `floats`, float tensors are cast to that dtype as they are written."""
        super().__init__()
        self._keep_foreign, self._floats = keep_foreign, floats
        self._parts = [PROTO + b"\2"]
        self._emit = self._parts.append
        self._memo = Memo()
        self._uses: list[Use] = []
        self._gaps: list[_Gap] = []
        self._borrows = ExitStack()
        self._atoms: dict[type, Callable[[Any], bytes]] = {
            type(None): lambda _: NONE,
            bool: BOOLS.__getitem__,
            int: encode_int,
            float: encode_float,
            complex: self._complex,
            str: self._memo.text,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._borrows.close()

    def dump(self, value: Any) -> Pickled:
        """Pickle `value`. Whatever cannot be written is refused here, with its path."""
        self.run(value)
        self._emit(STOP)
        storages = self._fill_gaps()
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

    def _each(self, entries: Iterable[tuple[object, Any]]) -> Visit[Any]:
        """Write the value of each entry."""
        emit, atoms = self._emit, self._atoms
        for key, child in entries:
            encode = atoms.get(type(child))
            if encode is None:
                yield key, child
                continue
            try:
                emit(encode(child))
            except Error as error:
                raise error.at(key) from None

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

    def _leave_gap(
        self, use: Use, shape: Any = (), requires_grad: bool = False, between: bytes = b""
    ) -> None:
        self._uses.append(use)
        self._gaps.append(_Gap(len(self._parts), tuple(shape), requires_grad, between))
        self._emit(b"")

    def _dense(
        self, tensor: Any, info: TensorInfo, floats: DType | None = None, between: bytes = b""
    ) -> None:
        """Write the function that rebuilds a dense tensor, then `between`, then its arguments."""
        dtype = dtype_of(tensor)
        cast = None if cast_dtype(dtype, floats) is dtype else floats
        use = Use(tensor, dtype, info.device, "tensor", cast)
        self._leave_gap(use, tensor.shape, info.requires_grad, between)

    def _quantized(self, tensor: QuantizedTensor, info: TensorInfo, between: bytes = b"") -> None:
        """Like `_dense`, for a quantized tensor."""
        self._emit(self._memo.name("torch._utils", "_rebuild_qtensor") + between + MARK)
        self._leave_gap(Use(tensor.int_repr, tensor.dtype, info.device, "quantized"), tensor.shape)
        self._emit(MARK + self._memo.name("torch", tensor.qscheme.name))
        if tensor.axis is None:
            self._emit(encode_float(tensor.scale) + encode_int(tensor.zero_point))
        else:
            for table in (tensor.scale, tensor.zero_point):
                self._dense(table, tensor_info(table))
                self._emit(REDUCE)
            self._emit(encode_int(tensor.axis))
        self._emit(TUPLE + BOOLS[False] + self._no_hooks() + TUPLE)

    def _no_hooks(self) -> bytes:
        return self._memo.name("collections", "OrderedDict") + EMPTY_TUPLE + REDUCE

    def _fill_gaps(self) -> list[StorageRecord]:
        # A gap must not recall what the pickle stores only after it.
        self._memo.known.clear()
        placements = place(self._uses, mix_dtypes=self.mixes_dtypes)
        for use, gap, (record, view) in zip(self._uses, self._gaps, placements, strict=True):
            if use.role == "tensor":
                filling = self._rebuild_call(use, gap, record, view)
            else:
                filling = self._storage_reference(record)
                if use.role == "quantized":
                    # Integers of less than a byte are packed flat, and so have no strides.
                    is_packed = tuple(use.data.shape) != gap.shape
                    strides = contiguous_strides(gap.shape) if is_packed else view.strides
                    filling += _geometry(view.offset, gap.shape, strides)
            self._parts[gap.position] = filling
        return list(dict.fromkeys(record for record, _ in placements))

    def _rebuild_call(self, use: Use, gap: _Gap, record: StorageRecord, view: View) -> bytes:
        assert use.dtype is not None
        name, dtype = self._memo.name, use.cast or use.dtype
        is_typed = dtype is record.dtype and self._storage_class(dtype) is not None
        return b"".join(
            (
                name("torch._utils", "_rebuild_tensor_v2" if is_typed else "_rebuild_tensor_v3"),
                gap.between,
                MARK,
                self._storage_reference(record),
                _geometry(view.offset, gap.shape, view.strides),
                BOOLS[gap.requires_grad],
                self._no_hooks(),
                b"" if is_typed else name("torch", dtype.name),
                TUPLE,
            )
        )

    def _storage_class(self, dtype: DType) -> str | None:
        """Name the class of storages of `dtype`; None where they are untyped."""
        raise NotImplementedError

    def _storage_reference(self, record: StorageRecord) -> bytes:
        memo = self._memo
        if (known := memo.known.get(record)) is not None:
            return known
        typed = record.dtype and self._storage_class(record.dtype)
        count = record.nbytes // record.dtype.itemsize if typed and record.dtype else record.nbytes
        reference = b"".join(
            (
                MARK,
                memo.text("storage"),
                memo.name("torch", typed)
                if typed
                else memo.name("torch.storage", "UntypedStorage"),
                encode_text(record.key),
                memo.text(str(record.device)),
                encode_int(count),
                TUPLE + BINPERSID,
            )
        )
        # libtorch shares a storage only through the memo.
        return memo.define(record, reference) if record.users > 1 else reference


def _geometry(offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    return encode_int(offset) + encode_ints(shape) + encode_ints(strides)


def foreign_custom_class(foreign: Foreign) -> tuple[str, Any] | None:
    """Return the name and state of an instance of a C++ class, whichever dialect it came in."""
    name, state = foreign.name, foreign.state
    if name == "torch.ScriptObject" and type(state) is tuple and len(state) == 2:
        state, name = state
    is_custom = isinstance(name, str) and name.startswith("__torch__.torch.classes.")
    return (name, state) if is_custom and foreign.pickle_form == "new" else None


def require_data(tensor: Any) -> None:
    """Refuse a subclass of torch's tensor that only pretends to hold elements, as DTensor does."""
    cls, torch = type(tensor), loaded_torch()
    if torch is None or cls is torch.Tensor or not is_torch_tensor(tensor):
        return
    is_wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedValueError(
            f"a {cls.__name__} holds no elements of its own; save a plain tensor in its place"
        )
