"""The storages that a pickle refers to, and the dense tensors that are cut from them."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from ivalue.errors import FormatError, brief, describe
from ivalue.formats.bulk import BARE_BUFFERS
from ivalue.formats.reading import Access, Reading
from ivalue.formats.unread import ViewRef, apply_bits, swap_bytes
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.bridge import Array, to_torch, to_torch_constant
from ivalue.tensors.saved_info import with_info
from ivalue.tensors.storage import Storage, typed_storage
from ivalue.tensors.views import check_view, row_major_count, strided_view
from ivalue.types.dtypes import DType, numpy_dtype
from ivalue.values.foreign import Foreign

# C++ names a storage class after every dtype, also where Python has none.
STORAGE_CLASSES: dict[str, DType | None] = {
    f"torch.{package}{dtype.scalar_name}Storage": dtype
    for dtype in DType
    for package in ("", "cuda.")
} | dict.fromkeys(
    f"torch.{package}{name}"
    for package in ("", "storage.")
    for name in ("UntypedStorage", "_UntypedStorage")
)

_SEQUENCES = (tuple, list)
_SKIPPED, _BYTES = Access.SKIPPED, DType.uint8  # a member of an enum is slow to look up
_UNMARKED = object()
_LONGEST_ID = 1024


def storage_dtype(storage_class: Any) -> DType | None:
    """Return the dtype of the storage class that a pickle names; None if it is untyped."""
    name = storage_class.name if type(storage_class) is Foreign else None
    if name not in STORAGE_CLASSES:
        got = describe(name or storage_class)
        raise FormatError(f"expected one of torch's storage classes, got {got}")
    return STORAGE_CLASSES[name]


def byte_count(dtype: DType | None, count: Any) -> int:
    """Return the size of `count` elements, where `count` comes from a file."""
    if type(count) is not int or not 0 <= count < 2**63:
        raise FormatError(f"expected a number of elements, got {describe(count)}")
    return count if dtype is None else count * dtype.itemsize


def id_text(value: Any) -> str:
    """Return a short name, such as the key or the location of a storage, as text."""
    if type(value) is str and len(value) <= _LONGEST_ID:
        return value
    if type(value) is bytes and len(value) <= _LONGEST_ID:
        return str(value, "latin-1")
    if type(value) is int and value.bit_length() <= 64:
        return str(value)
    raise FormatError(f"expected a short name, got {describe(value)}")


def _not_whole(offset: Any, shape: Any, strides: Any) -> FormatError:
    return FormatError(
        "expected whole numbers for the offset, shape and strides of a tensor, "
        f"got {brief(offset)}, {brief(shape)} and {brief(strides)}"
    )


class StoredData:
    """One storage while its pickle is read.

    It is given an array of bytes, `UnreadBytes`, or a bare buffer that nothing else holds.
    """

    __slots__ = (
        *("_bit_copies", "_is_swapped", "_owner", "_placed", "_root", "_whole", "_window"),
        *("dtype", "location"),
    )
    _owner: Any  # what was given, or the array that fills it
    _root: Any
    _placed: Any
    _whole: Any  # a torch tensor over all the bytes
    _bit_copies: dict[tuple[DType, bool, bool], Array] | None
    _window: tuple[int, int] | None  # its start and size in its root, if that is unread

    def __init__(
        self,
        root: Any,
        dtype: DType | None,
        location: str,
        reading: Reading,
        byteorder: str = "little",
    ) -> None:
        self._owner, self.dtype, self.location = root, dtype, location
        self._root = None if type(root) in BARE_BUFFERS else root
        self._placed = self._whole = self._bit_copies = self._window = None
        self._is_swapped = byteorder != sys.byteorder
        if reading.access is _SKIPPED:
            self._window = 0, len(root)
        elif self._is_swapped and dtype is not None:
            self._swap(dtype)

    @property
    def root(self) -> Any:
        """Its bytes, or `UnreadBytes`. Most small storages have one tensor, and never need this."""
        if self._root is None:
            size = len(owner) if type(owner := self._owner) in BARE_BUFFERS else owner.nbytes
            self._root = self._owner = np.ndarray(size, np.uint8, owner)
        return self._root

    def _swap(self, dtype: DType) -> None:
        self._is_swapped = False
        swap_bytes(self.root, dtype)

    def part(self, offset: int, count: int, reading: Reading) -> StoredData:
        """Return the view of `count` elements that early versions of torch could make."""
        start, size = byte_count(self.dtype, offset), byte_count(self.dtype, count)
        if self._window is not None:
            check_view(self._window[1], np.dtype(np.uint8), start, (size,), (1,))
            part = copy.copy(self)
            part._window = self._window[0] + start, size
            return part
        root = strided_view(self.root, self.root.dtype, start, (size,), (1,))
        part = StoredData(root, self.dtype, self.location, reading, sys.byteorder)
        if reading.torch is not None:
            part._placed = self._torch_storage(reading, byte_count(self.dtype, 1))[
                start : start + size
            ]
        return part

    def tensor(self, reading: Reading, dtype: DType, offset: Any, shape: Any, strides: Any) -> Any:
        """Like `tensors_of`, for one view, which is given no `TensorInfo`."""
        return tensors_of([(self, offset, shape, strides, _UNMARKED, None)], reading, dtype)[0]

    def _as_torch(
        self, array: Array, reading: Reading, dtype: DType, offset: int, strides: tuple[int, ...]
    ) -> Any:
        is_whole = array.nbytes == len(self.root) > 0 and array.flags.carray
        if is_whole and self._whole is self._placed is None:  # it brings the storage with it
            self._whole = tensor = to_torch(array)
            if reading.place is None or self._torch_storage(reading, 1) is tensor.untyped_storage():
                return tensor
        storage = self._torch_storage(reading, dtype.itemsize)
        empty = reading.torch.empty(0, dtype=to_torch_constant(dtype), device=storage.device)
        # torch would try to grow the storage to reach the start of an empty tensor.
        start = offset if array.size or offset * dtype.itemsize <= len(self.root) else 0
        return empty.set_(storage, start, array.shape, strides)

    def _torch_storage(self, reading: Reading, alignment: int) -> Any:
        if self._placed is not None:
            return self._placed
        if self._whole is None:
            # Some formats leave mapped data unaligned, on which torch's kernels may fault.
            is_aligned = not self.root.ctypes.data % alignment
            self._whole = to_torch(self.root if is_aligned else self.root.copy())
        storage = self._whole.untyped_storage()
        self._placed = storage if reading.place is None else reading.place(storage, self.location)
        return self._placed

    def with_bits_applied(self, view: Any, offset: int, conjugate: bool, negate: bool) -> Any:
        """Return an array or ref from `tensor` with the values that these bits give it."""
        if isinstance(view, ViewRef):
            view.bits = conjugate, negate
            return view
        self._bit_copies = self._bit_copies or {}
        key = dtype_of(view), conjugate, negate
        if key not in self._bit_copies:
            self._bit_copies[key] = self.root.copy()
            apply_bits(self._bit_copies[key], *key)
        strides = [step // view.itemsize for step in view.strides]
        return strided_view(self._bit_copies[key], view.dtype, offset, view.shape, strides)

    def as_value(self, reading: Reading) -> Any:
        """Return what stands for this storage where the file holds it outside any tensor."""
        if self._window is not None:  # a bare storage has no unread form
            start, size = self._window
            data = self.root.whole(self.dtype if self._is_swapped else None)[start:][:size]
        else:
            data = self.root
        if reading.torch is None:
            return Storage(data, self.dtype, reading.info_for(self.location).device)
        if self._whole is None and self._window is not None:
            self._whole = to_torch(data)
        return typed_storage(self._torch_storage(reading, byte_count(self.dtype, 1)), self.dtype)


def tensors_of(
    calls: Iterable[tuple[Any, ...]], reading: Reading, dtype: DType | None = None
) -> list[Any]:
    """Return checked tensors, of the kind and on the device that `reading` asks for.

    Each call has a storage, an offset, a shape, strides, `requires_grad` and hooks, which may be
    anything that a pickle can hold. The dtype is by default each storage's.
    """
    tensors: list[Any] = []
    last, is_numpy = None, reading.torch is None
    for storage, offset, shape, steps, flag, _ in calls:
        if type(storage) is not StoredData:
            raise TypeError(f"expected a storage, got {describe(storage)}")
        if type(shape) is not tuple or type(steps) is not tuple:
            if not (isinstance(shape, _SEQUENCES) and isinstance(steps, _SEQUENCES)):
                raise _not_whole(offset, shape, steps)
            shape, steps = tuple(shape), tuple(steps)
        for number in shape + steps:
            if type(number) is not int:
                raise _not_whole(offset, shape, steps)
        if type(offset) is not int:
            raise _not_whole(offset, shape, steps)
        if (wanted := dtype or storage.dtype or _BYTES) is not last:
            if wanted.category == "quantized":
                raise ValueError("its storage is quantized")
            last, elements, size = wanted, numpy_dtype(wanted), wanted.itemsize
        if storage._window is not None:
            start, nbytes = storage._window
            check_view(nbytes, elements, offset, shape, steps)
            tensor: Any = ViewRef(storage.root, wanted, start + offset * size, shape, steps)
            tensor.is_swapped = storage._is_swapped
        else:
            if storage._is_swapped:  # an untyped storage learns the width of its elements only now
                storage._swap(wanted)
            if (
                (type(data := storage._owner) in BARE_BUFFERS or data is storage._root)
                and not offset
                and (row_major_count(shape, steps) or -1) * size == len(data)
            ):  # it fills the storage, so it can be the root of any further view
                tensor = storage._owner = np.ndarray(shape, elements, data)
            else:
                tensor = strided_view(storage.root, elements, offset, shape, steps)
            if not is_numpy:
                tensor = storage._as_torch(tensor, reading, wanted, offset, steps)
        if (flag is not False or storage.location != "cpu") and flag is not _UNMARKED:
            if type(flag) not in (bool, int):
                raise TypeError(f"expected bool, got {describe(flag)}")
            tensor = with_info(tensor, reading.info_for(storage.location, bool(flag)))
        tensors.append(tensor)
    return tensors


def with_data(value: Any, reading: Reading) -> Any:
    """Return `value` with its refs read, for a step of a pickle that cannot do without the data."""
    if reading.access is not Access.SKIPPED:
        return value
    from ivalue.formats.ref_reading import read_refs

    return read_refs(value, reading)
