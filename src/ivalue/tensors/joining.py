"""A tensor that is stored as chunks, and the one place where chunks are joined."""

from __future__ import annotations

import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ivalue.errors import FormatError
from ivalue.tensors.bridge import Array
from ivalue.tensors.refs import BLOCK_BYTES, Box, TensorRef
from ivalue.tensors.views import strided_view
from ivalue.types.dtypes import DType

_SMALL_GRID = 1 << 16


class Chunk(NamedTuple):
    """One box of a tensor: the index of its first element, and its data."""

    start: tuple[int, ...]
    data: TensorRef

    def stop(self, axis: int) -> int:
        return self.start[axis] + self.data.shape[axis]


class SplitRef(TensorRef):
    """A tensor whose elements are kept in other refs."""

    __slots__ = ()

    def pieces(self) -> Sequence[TensorRef]:
        """Return the refs whose elements, end to end, are this one's; none if it is not so."""
        raise NotImplementedError

    def fill(self, target: Array) -> None:
        """Read all of the tensor, unchecked, into a row-major array of its shape."""
        raise NotImplementedError


class JoinedRef(SplitRef):
    """Chunks that fill a tensor with no gap and no overlap. Only those that are needed are read.

    Bound the size of the tensor first: the check takes a byte for each cell of the chunks' grid.
    """

    __slots__ = ("chunks",)

    def __init__(self, dtype: DType, shape: Sequence[int], chunks: Sequence[Chunk]) -> None:
        super().__init__(dtype, shape)
        self.chunks = [chunk for chunk in chunks if chunk.data.size]
        _require_possible(dtype, shape)
        for chunk in self.chunks:
            self._require_inside(chunk)
        self._require_filled()

    def _require_inside(self, chunk: Chunk) -> None:
        where = f"the chunk at {list(chunk.start)}"
        if chunk.data.dtype is not self.dtype:
            raise FormatError(f"expected {self.dtype} in {where}, got {chunk.data.dtype}")
        if not len(chunk.start) == chunk.data.ndim == self.ndim or any(
            chunk.start[axis] < 0 or chunk.stop(axis) > size for axis, size in enumerate(self.shape)
        ):
            raise FormatError(f"{where} lies outside the shape {list(self.shape)}")

    def _require_filled(self) -> None:
        given = sum(chunk.data.size for chunk in self.chunks)
        if given == self.size and len(self.chunks) < 2:
            return
        # Mark the cells of the grid that the chunks' edges make, not every element.
        edges = [
            sorted({0, size}.union(*((c.start[axis], c.stop(axis)) for c in self.chunks)))
            for axis, size in enumerate(self.shape)
        ]
        grid, held = [len(line) - 1 for line in edges], f"they hold {given} of {self.size} elements"
        if math.prod(grid) > max(given, _SMALL_GRID):
            raise FormatError(f"a chunk is missing: {held}")
        marked = np.zeros(grid, bool)
        for chunk in self.chunks:
            cells = tuple(
                slice(bisect_left(line, chunk.start[axis]), bisect_left(line, chunk.stop(axis)))
                for axis, line in enumerate(edges)
            )
            if marked[cells].any():
                rest = ", and one is missing" if given <= self.size else f"; {held}"
                raise FormatError(f"the chunk at {list(chunk.start)} overlaps one{rest}")
            marked[cells] = True
        if given < self.size:
            cell = np.unravel_index(marked.argmin(), grid)
            gap = [line[at] for line, at in zip(edges, cell, strict=True)]
            raise FormatError(f"a chunk is missing: {held}, with a gap at {gap}")

    def read_box(self, box: Box) -> Array:
        return self._fill_box(np.empty(tuple(map(len, box)), self.dtype.numpy), box)

    def pieces(self) -> Sequence[TensorRef]:
        if any(chunk.data.shape[1:] != self.shape[1:] for chunk in self.chunks):
            return ()
        return [chunk.data for chunk in sorted(self.chunks, key=lambda chunk: chunk.start)]

    def fill(self, target: Array) -> None:
        self._fill_box(target, tuple(map(range, self.shape)))

    def _fill_box(self, target: Array, box: Box) -> Array:
        for chunk in self.chunks:
            places = [
                slice(bisect_left(wanted, chunk.start[axis]), bisect_left(wanted, chunk.stop(axis)))
                for axis, wanted in enumerate(box)
            ]
            if all(place.start < place.stop for place in places):
                inner = tuple(
                    range(wanted[place][0] - start, wanted[place][-1] - start + 1, wanted.step)
                    for wanted, place, start in zip(box, places, chunk.start, strict=True)
                )
                chunk.data.read_box_into(target[tuple(places) or ...], inner)
        return target

    def check(self) -> None:
        for chunk in self.chunks:
            chunk.data.check()


class ConcatenatedRef(SplitRef):
    """A tensor whose elements, in row-major order, are those of flat refs laid end to end.

    `cut` gives those refs, and is called only for a read: there may be thousands of ranks. They
    may be small parts of a large record, whose CRC is then checked only with `checks`.
    """

    __slots__ = ("_checks", "_cut")

    def __init__(
        self,
        dtype: DType,
        shape: Sequence[int],
        cut: Callable[[], Iterable[TensorRef]],
        checks: bool,
    ) -> None:
        super().__init__(dtype, shape)
        _require_possible(dtype, shape)
        self._cut, self._checks = cut, checks

    def pieces(self) -> Sequence[TensorRef]:
        return list(self._cut())

    def _flat(self) -> JoinedRef:
        pieces = self.pieces()
        starts = accumulate((piece.size for piece in pieces), initial=0)
        chunks = [Chunk((start,), piece) for piece, start in zip(pieces, starts, strict=False)]
        return JoinedRef(self.dtype, (self.size,), chunks)

    def fill(self, target: Array) -> None:
        self._flat().fill(target.reshape(-1))

    def read_box(self, box: Box) -> Array:
        if not all(box):
            return np.empty(tuple(map(len, box)), self.dtype.numpy)
        return self._read_box(self._flat(), box)

    def _read_box(self, flat: JoinedRef, box: Box) -> Array:
        shape, first, last, strides = tuple(map(len, box)), 0, 0, list[int]()
        for axis, wanted in enumerate(box):
            stride = math.prod(self.shape[axis + 1 :])
            first, last = first + wanted[0] * stride, last + wanted[-1] * stride
            strides.append(stride * wanted.step * (len(wanted) > 1))
        span = range(first, last + 1)
        if len(span) == math.prod(shape):
            return flat.read_box((span,)).reshape(shape)
        if len(span) * self.dtype.itemsize <= BLOCK_BYTES:
            data = flat.read_box((span,)).view(np.uint8)
            return strided_view(data, self.dtype.numpy, 0, shape, strides).copy()
        axis = next(axis for axis, size in enumerate(shape) if size > 1)
        halves = box[axis][: shape[axis] // 2], box[axis][shape[axis] // 2 :]
        boxes = [(*box[:axis], half, *box[axis + 1 :]) for half in halves]
        return np.concatenate([self._read_box(flat, each) for each in boxes], axis)

    def check(self) -> None:
        for piece in self.pieces() if self._checks else ():
            piece.check()


def _require_possible(dtype: DType, shape: Sequence[int]) -> None:
    if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
        raise FormatError(f"no array can have the shape {list(shape)}")
