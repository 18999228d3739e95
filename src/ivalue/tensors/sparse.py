"""The record of a sparse tensor, in any of torch's five layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.stored import stable_name
from ivalue.tensors.bridge import Array, require_torch, to_torch_constant
from ivalue.tensors.tensor_record import (
    TensorRecord,
    checked_shape,
    part_as_torch,
    part_dtype,
    readable_part,
    require,
)
from ivalue.types.dtypes import DType, Layout

BY_COLUMN = (Layout.sparse_csc, Layout.sparse_bsc)
_BLOCKED = (Layout.sparse_bsr, Layout.sparse_bsc)
COMPRESSED = (Layout.sparse_csr, Layout.sparse_csc, *_BLOCKED)


@stable_name("ivalue")
class SparseTensor(TensorRecord):
    """A sparse tensor.

    `parts` are `(indices, values)` for the COO layout, and `(compressed indices, plain indices,
    values)` for the others. Their indices are checked when they are used.
    """

    __slots__ = ("is_coalesced", "layout")

    def __init__(
        self, layout: Layout, shape: Sequence[int], parts: Sequence[Any], is_coalesced: bool = False
    ) -> None:
        require(layout in (Layout.sparse_coo, *COMPRESSED), "expected a sparse layout")
        count = 2 if layout is Layout.sparse_coo else 3
        require(len(parts) == count, f"a {layout} tensor has {count} parts, got {len(parts)}")
        self.layout, self.shape, self.parts = layout, checked_shape(shape), tuple(parts)
        self.dtype, self.is_coalesced = part_dtype(parts[-1]), bool(is_coalesced)
        require(
            all(part_dtype(part) in (DType.int32, DType.int64) for part in parts[:-1])
            and self._parts_fit(*(tuple(part.shape) for part in parts)),
            f"the indices and values of a {layout} tensor do not fit its shape {list(shape)}",
        )

    def _parts_fit(self, *shapes: tuple[int, ...]) -> bool:
        if self.layout is Layout.sparse_coo:
            indices, values = shapes
            return len(indices) == 2 and (
                indices[0] <= len(self.shape) and values == (indices[1], *self.shape[indices[0] :])
            )
        compressed, plain, values = shapes
        rank = len(plain) - 1
        stored_block = values[rank + 1 : rank + 3] if self.layout in _BLOCKED else ()
        block = stored_block or (1, 1)
        if rank < 0 or len(self.shape) < rank + 2 or len(block) != 2 or 0 in block:
            return False
        axis = int(self.layout in BY_COLUMN)
        return (
            not (self.shape[rank] % block[0] or self.shape[rank + 1] % block[1])
            and plain[:rank] == self.shape[:rank]
            and compressed == (*plain[:rank], self.shape[rank + axis] // block[axis] + 1)
            and values == (*plain, *stored_block, *self.shape[rank + 2 :])
        )

    @property
    def values(self) -> Any:
        return self.parts[-1]

    def coordinates(self) -> tuple[tuple[int, ...], list[Array]]:
        """Return the grid of entries (or blocks), and each entry's checked place along it."""
        indices = [readable_part(part, "the index of a sparse tensor") for part in self.parts[:-1]]
        if self.layout is Layout.sparse_coo:
            grid, places = self.shape[: len(indices[0])], list(indices[0])
        else:
            compressed, plain = indices
            rank, counts = plain.ndim - 1, np.diff(compressed)
            require(
                not compressed[..., 0].any()
                and (counts >= 0).all()
                and (compressed[..., -1] == plain.shape[-1]).all(),
                "the compressed indices of a sparse tensor do not count its values",
            )
            rows, columns = self._block()
            grid = (*self.shape[:rank], self.shape[rank] // rows, self.shape[rank + 1] // columns)
            lines = np.repeat(np.arange(counts.size), counts.reshape(-1))
            places = [*np.unravel_index(lines, counts.shape), plain.reshape(-1)]
            if self.layout in BY_COLUMN:
                places[-2:] = places[-1], places[-2]
        for size, place in zip(grid, places, strict=True):
            inside = not place.size or (place.min() >= 0 and place.max() < size)
            require(inside, f"an index of a sparse tensor lies outside its size {size}")
        return grid, places

    def _block(self) -> tuple[int, ...]:
        start = self.parts[1].ndim
        return tuple(self.values.shape[start : start + 2]) if self.layout in _BLOCKED else (1, 1)

    def to_dense(self) -> Array:
        grid, places = self.coordinates()
        values = readable_part(self.values, "the values of a sparse tensor")
        dense = np.zeros(self.shape, values.dtype)
        if not dense.size:
            return dense
        if self.layout is Layout.sparse_coo:
            if not places:
                return np.asarray(values.sum(0, dtype=values.dtype))
            np.add.at(dense, tuple(places), values)  # an uncoalesced tensor repeats indices
            return dense
        (rows, columns), rank = self._block(), len(grid) - 2
        tail = self.shape[rank + 2 :]
        blocks = dense.reshape(*grid[:-1], rows, grid[-1], columns, *tail)
        entries = values.reshape(-1, rows, columns, *tail)
        np.add.at(blocks.swapaxes(rank + 1, rank + 2), tuple(places), entries)
        return dense

    def to_torch(self) -> Any:
        torch = require_torch()
        self.coordinates()  # torch's kernels trust the indices
        parts = [*map(part_as_torch, self.parts), self.shape]
        if self.layout is Layout.sparse_coo:
            return torch.sparse_coo_tensor(
                *parts, check_invariants=False, is_coalesced=self.is_coalesced
            )
        layout = to_torch_constant(self.layout)
        return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=False)
