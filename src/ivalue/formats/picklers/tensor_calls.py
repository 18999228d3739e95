"""The parts of a pickle that say where each tensor lies in its storage."""

from __future__ import annotations

from collections.abc import Callable
from pickle import BINPERSID, EMPTY_TUPLE, MARK, REDUCE, TUPLE

from ivalue.formats.picklers.opcodes import BOOLS, Memo, encode_int, encode_ints, encode_text
from ivalue.formats.picklers.storage_plan import StorageRecord, Use
from ivalue.tensors.packing import View, contiguous_strides
from ivalue.types.dtypes import DType

RESERVED_SLOTS = 32
"""The first slots of the memo are for these parts: readers refuse a slot far ahead of the last."""

_Around = tuple[bytes, bytes]


def no_hooks(memo: Memo) -> bytes:
    """Encode the empty table of backward hooks that follows the arguments of every tensor."""
    return memo.name("collections", "OrderedDict") + EMPTY_TUPLE + REDUCE


class TensorCalls:
    """Encodes the uses of storages, in the order in which the pickle has them."""

    def __init__(self, storage_class: Callable[[DType], str | None]) -> None:
        self._memo, self._storage_class = Memo(0, RESERVED_SLOTS), storage_class
        self._templates: dict[tuple[object, ...], _Around] = {}
        self._recalls: dict[StorageRecord, bytes] = {}
        self.records: list[StorageRecord] = []
        """The storages in order of first use, which gives them their keys."""

    def encode(self, use: Use, record: StorageRecord, view: View) -> bytes:
        if not record.key:
            record.key = str(len(self.records))
            self.records.append(record)
        if record.is_shared and use.slot is not None:
            if record in self._recalls:
                return self._recalls[record].join(self._around_storage(use, record, view))
            put, self._recalls[record] = use.slot
            return encode_text(record.key).join(self._around_key(use, record, view, put))
        # Many tensors of a model differ in nothing but their key.
        form = (
            use.role, use.dtype, use.cast, use.shape, use.requires_grad, use.between, view.offset,
            view.strides, record.dtype, record.nbytes, record.device.type, record.device.index,
        )  # fmt: skip
        around = self._templates.get(form)
        if around is None:
            names = len(self._memo.known)
            around = self._around_key(use, record, view)
            if len(self._memo.known) == names:  # what defines a name cannot be repeated
                self._templates[form] = around
        return encode_text(record.key).join(around)

    def _around_key(self, use: Use, record: StorageRecord, view: View, put: bytes = b"") -> _Around:
        memo, dtype = self._memo, record.dtype
        if dtype is not None and (typed := self._storage_class(dtype)) is not None:
            storage_class, count = memo.name("torch", typed), record.nbytes // dtype.itemsize
        else:
            storage_class, count = memo.name("torch.storage", "UntypedStorage"), record.nbytes
        before, after = self._around_storage(use, record, view)
        location = memo.text(str(record.device))
        return (
            before + MARK + memo.text("storage") + storage_class,
            location + encode_int(count) + TUPLE + BINPERSID + put + after,
        )

    def _around_storage(self, use: Use, record: StorageRecord, view: View) -> _Around:
        """Return what goes before and after the reference to the storage."""
        dtype, name = use.cast or use.dtype, self._memo.name
        if use.role == "storage" or dtype is None:
            return b"", b""
        # Quantized integers of less than a byte are packed flat, and so have no strides.
        is_packed = use.role == "quantized" and use.data.shape != use.shape
        strides = contiguous_strides(use.shape) if is_packed else view.strides
        after = encode_int(view.offset) + encode_ints(use.shape) + encode_ints(strides)
        if use.role == "quantized":
            return b"", after
        is_typed = dtype is record.dtype and self._storage_class(dtype) is not None
        rebuild = name("torch._utils", "_rebuild_tensor_v2" if is_typed else "_rebuild_tensor_v3")
        after += BOOLS[use.requires_grad] + no_hooks(self._memo)
        after += TUPLE if is_typed else name("torch", dtype.name) + TUPLE
        return rebuild + use.between + MARK, after
