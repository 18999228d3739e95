"""Tensors that have not been read yet."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from ivalue.errors import UnsupportedValueError, UsageError, brief, describe
from ivalue.tensors.bridge import Array
from ivalue.tensors.tensor_record import TensorRecord, part_dtype
from ivalue.types.dtypes import DType

Box: TypeAlias = tuple[range, ...]
"""The indices wanted along each dimension, in rising order."""

BLOCK_BYTES = 16 << 20


class TensorRef(TensorRecord):
    """A tensor in a file: its `dtype`, `shape` and `nbytes` are known, and its data is not read.

    A subclass gives `read_box`, and `check` if its data has checksums.
    """

    __slots__ = ()
    is_dense = True

    def __init__(self, dtype: DType, shape: Sequence[int]) -> None:
        self.dtype, self.shape, self.parts = dtype, tuple(shape), ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def storage(self) -> Any:
        """An object with `nbytes` that all views of the same stored bytes share."""
        return self

    @property
    def extent(self) -> range:
        """The bytes of `storage` from the first that the tensor has to the last."""
        return range(self.nbytes)

    @property
    def view_key(self) -> Hashable:
        """Is equal for two refs that view the same elements in the same way."""
        return id(self)

    def as_stored(self) -> tuple[TensorRef, tuple[int, ...]]:
        """Return the tensor with its dimensions in the order of the file, and that order."""
        return self, tuple(range(self.ndim))

    def read_box(self, box: Box) -> Array:
        """Return these elements, with all their dimensions. They need not be checked."""
        raise NotImplementedError

    def read_box_into(self, target: Array, box: Box) -> None:
        """Like `read_box`, into an array of the box's shape."""
        target[...] = self.read_box(box)

    def check(self) -> None:
        """Raise unless the data passes its CRCs. What `read_box` has checked is not read again."""

    def read(self) -> Any:
        """Return the tensor in memory of its own, checked against the file's CRCs."""
        return self.to_dense()

    def blocks(self) -> Iterator[Array]:
        """Yield arrays of a few megabytes that cover the tensor in row-major order.

        A wrong CRC may be raised only after the last of them.
        """
        yield from map(self.read_box, boxes_of(self.shape, BLOCK_BYTES // self.dtype.itemsize))
        self.check()

    def __getitem__(self, index: Any) -> Any:
        """Read the part that integers, slices, `...` and None select. It has no CRC to pass."""
        box, rest = _split_index(index, self.shape)
        return self.read_box(box)[rest]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a zero-dimensional tensor has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __array__(self, dtype: Any = None, copy: object = None) -> Array:
        return np.asarray(self.to_dense(), dtype)

    def to_dense(self) -> Array:
        array = self.read_box(tuple(map(range, self.shape)))
        self.check()
        return array

    @property
    def has_cheap_reads(self) -> bool:
        """Whether many small reads, in order, take no longer than a few large ones."""
        return False

    def __reduce__(self) -> Any:
        raise UnsupportedValueError(f"{self!r} belongs to an open file; read() gives the tensor")

    def __copy__(self) -> TensorRef:
        cls: type = type(self)
        other: TensorRef = object.__new__(cls)
        for name in _slots_of(cls):
            setattr(other, name, getattr(self, name))
        return other

    def __repr__(self) -> str:
        return f"TensorRef({self.dtype}, {list(self.shape)})"


@cache
def _slots_of(cls: type) -> list[str]:
    found = (name for base in cls.__mro__[:-1] for name in vars(base)["__slots__"])
    return [name for name in found if name != "__weakref__"]


class _IndexError(UsageError, IndexError):
    """Is an IndexError too, which ends iteration."""


def _split_index(index: Any, shape: tuple[int, ...]) -> tuple[Box, tuple[Any, ...]]:
    """Return the box to read, and the index that makes the result of it."""
    items = list(index) if type(index) is tuple else [index]
    ellipses = [at for at, item in enumerate(items) if item is ...]
    spare = len(shape) - sum(item is not None for item in items) + len(ellipses)
    if spare < 0 or len(ellipses) > 1:
        raise _IndexError(f"too many indices for a tensor of shape {list(shape)}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * spare
    box, rest = list[range](), list[Any]()
    for item in items:
        if item is None:
            rest.append(None)
            continue
        whole = range(shape[len(box)])
        try:
            if isinstance(item, bool):  # to NumPy that is a mask
                raise TypeError
            chosen = whole[item] if isinstance(item, slice) else whole[operator.index(item)]
        except IndexError:
            raise _IndexError(f"the index {brief(item)} is out of range({len(whole)})") from None
        except (TypeError, ValueError):
            raise UsageError(
                f"expected integers and slices as the index, got {describe(item)}; "
                "read() gives an array, which takes any"
            ) from None
        if isinstance(chosen, int):
            box.append(range(chosen, chosen + 1))
            rest.append(0)
        else:
            direction = 1 if chosen.step > 0 else -1
            box.append(chosen[::direction] if chosen else range(0))
            rest.append(slice(None, None, direction))
    return tuple(box), (*rest, ...)


def boxes_of(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    """Cut a shape, in row-major order, into boxes of at most `most` elements."""
    if math.prod(shape) <= most:
        yield tuple(map(range, shape))
        return
    step = max(most // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], step):
        for inner in boxes_of(shape[1:], most):
            yield (range(start, min(start + step, shape[0])), *inner)


def slices_of(box: Box) -> tuple[Any, ...]:
    """Return the index that selects `box` from an array, and gives an array for any rank."""
    return (*(slice(each.start, each.stop, each.step) for each in box), ...)


def read_tensor(tensor: Any) -> Any:
    """Return any tensor with its data: a ref is read, and so are the refs inside a record."""
    if isinstance(tensor, TensorRef):
        return tensor.read()
    if isinstance(tensor, TensorRecord) and any(isinstance(p, TensorRef) for p in tensor.parts):
        return tensor.with_parts(list(map(read_tensor, tensor.parts)))
    return tensor


class ConvertedRef(TensorRef):
    """Any tensor as a ref. Each array that is read passes through `cast`, and then `finish`.

    `cast` also takes a whole ref, so that it can go through that block by block.
    """

    __slots__ = ("_cast", "_finish", "_tensor")

    def __init__(
        self,
        tensor: Any,
        dtype: DType | None = None,
        cast: Callable[[Array | TensorRef], Array] = np.asarray,
        finish: Callable[[Any], Any] = lambda tensor: tensor,
    ) -> None:
        own = tensor.dtype if isinstance(tensor, TensorRecord) else part_dtype(tensor)
        super().__init__(dtype or own, tensor.shape)
        self._tensor, self._cast, self._finish = tensor, cast, finish

    @property
    def storage(self) -> Any:
        return self._tensor.storage if isinstance(self._tensor, TensorRef) else self

    @property
    def extent(self) -> range:
        return self._tensor.extent if isinstance(self._tensor, TensorRef) else super().extent

    @property
    def view_key(self) -> Hashable:
        inner = self._tensor.view_key if isinstance(self._tensor, TensorRef) else id(self._tensor)
        return inner, self.dtype

    def as_stored(self) -> tuple[TensorRef, tuple[int, ...]]:
        if not isinstance(self._tensor, TensorRef):
            return super().as_stored()
        stored, order = self._tensor.as_stored()
        is_same = stored is self._tensor
        return self if is_same else ConvertedRef(stored, self.dtype, self._cast), order

    def unwrapped(self) -> Any:
        """Return the record behind this ref if it is not dense, and else the ref itself."""
        is_dense = not isinstance(self._tensor, TensorRecord) or self._tensor.is_dense
        return self if is_dense else self._tensor

    def read_box(self, box: Box) -> Array:
        tensor = self._tensor
        if isinstance(tensor, TensorRef):
            return self._cast(tensor.read_box(box))
        if isinstance(tensor, TensorRecord):
            raise UnsupportedValueError(f"{tensor!r} is not dense; read() gives it whole")
        return self._cast(tensor[slices_of(box)].copy())

    def check(self) -> None:
        if isinstance(self._tensor, TensorRef):
            self._tensor.check()

    def to_dense(self) -> Array:
        if not isinstance(self._tensor, TensorRef):
            return super().to_dense()
        stored, order = self._tensor.as_stored()
        return self._cast(stored).transpose(list(map(order.index, range(self.ndim))))

    def read(self) -> Any:
        is_dense = not isinstance(self._tensor, TensorRecord) or self._tensor.is_dense
        return self._finish(self.to_dense() if is_dense else read_tensor(self._tensor))

    def __getitem__(self, index: Any) -> Any:
        array = super().__getitem__(index)
        return self._finish(array.copy() if min(array.strides, default=0) < 0 else array)
