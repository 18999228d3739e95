"""A tensor that is stored as chunks, and the one place where chunks are joined."""

from __future__ import annotations

import math
import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ivalue.errors import FormatError
from ivalue.tensors.bridge import Array
from ivalue.tensors.refs import Box, TensorRef
from ivalue.types.dtypes import DType


class Chunk(NamedTuple):
    """One box of a tensor: the index of its first element, and its data."""

    start: tuple[int, ...]
    data: TensorRef

    def stop(self, axis: int) -> int:
        return self.start[axis] + self.data.shape[axis]


class JoinedRef(TensorRef):
    """Chunks that fill a tensor with no gap and no overlap. Only those that are needed are read.

    Bound the size of the tensor first: the check takes a byte for each cell of the chunks' grid.
    """

    __slots__ = ("chunks",)

    def __init__(self, dtype: DType, shape: Sequence[int], chunks: Sequence[Chunk]) -> None:
        super().__init__(dtype, shape)
        self.chunks = [chunk for chunk in chunks if chunk.data.size]
        if math.prod(filter(None, shape)) * dtype.itemsize > sys.maxsize:
            raise FormatError(f"no array can have the shape {list(shape)}")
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
        if given != self.size:
            problem = "a chunk is missing" if given < self.size else "chunks overlap"
            raise FormatError(f"{problem}: they hold {given} of {self.size} elements")
        if len(self.chunks) < 2:
            return
        # Mark the cells of the grid that the chunks' edges make, not every element.
        edges = [
            sorted({end for chunk in self.chunks for end in (chunk.start[axis], chunk.stop(axis))})
            for axis in range(self.ndim)
        ]
        marked = np.zeros([len(line) - 1 for line in edges], bool)
        for chunk in self.chunks:
            cells = tuple(
                slice(bisect_left(line, chunk.start[axis]), bisect_left(line, chunk.stop(axis)))
                for axis, line in enumerate(edges)
            )
            if marked[cells].any():
                raise FormatError(
                    f"the chunk at {list(chunk.start)} overlaps one, and one is missing"
                )
            marked[cells] = True

    def read_box(self, box: Box) -> Array:
        return self.fill(np.empty(tuple(map(len, box)), self.dtype.numpy), box)

    def fill(self, target: Array, box: Box) -> Array:
        """Read `box` into an array of its shape, and return that."""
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
                target[tuple(places)] = chunk.data.read_box(inner)
        return target

    def check(self) -> None:
        for chunk in self.chunks:
            chunk.data.check()
