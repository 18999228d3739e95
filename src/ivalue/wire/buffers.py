"""Lay dense tensors out in the buffers of a message, and cut them out again.

A large region of memory is a buffer by itself, and is never copied. All small ones share the last
buffer, the pool, out of which each is copied so that it has a storage of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy import ndarray

from ivalue import limits
from ivalue.errors import WireError, brief
from ivalue.tensors.bridge import Array, require_torch, to_numpy, torch_sharer
from ivalue.tensors.exported_buffers import LARGE_BYTES, lasting_buffers
from ivalue.tensors.packing import entangled, kept_strides, pack
from ivalue.tensors.storage import address_of
from ivalue.tensors.views import strided_view, torch_view
from ivalue.types.dtypes import DType, find_dtype
from ivalue.wire.checksums import marks_of
from ivalue.wire.header import Frame, write_header

Library: TypeAlias = Literal["numpy", "torch"]
Flavor: TypeAlias = Literal["numpy", "torch", "raw"]
"""What the sender held. A raw array is no tensor, so it arrives as NumPy's whatever is asked."""
_ToTorch: TypeAlias = Callable[[Array], Any]
Place: TypeAlias = tuple[tuple[int, ...], np.dtype[Any], int, _ToTorch | None]
"""The shape, dtype and offset of an array in the pool, and what makes it a torch tensor."""

_POOL_ALIGNMENT = 16
_SLACK = _POOL_ALIGNMENT - 1
_BYTE = np.dtype(np.uint8)
_NO_NAME: Any = object()
_PADDING = [bytes(size) for size in range(_POOL_ALIGNMENT)]


@lru_cache(maxsize=256)
def element_name(flavor: Flavor, dtype: np.dtype[Any]) -> str | None:
    """Return the name that the array table gives these elements, if it can hold them."""
    found = find_dtype(dtype) if dtype.isnative else None
    return None if found is None else f"{flavor}.{found.name}"


def write_frames(
    arrays: list[Array], entries: list[Any], sources: list[Any], records: list[bytes], loose: bool
) -> list[Frame]:
    """Return the frames of a message with these records, and arrays of these elements and shapes.

    `sources` are the tensors that the arrays were made from. Frames that are `loose` go to the
    caller, who may keep them for long or mix them up; others are sent at once, in order.
    """
    if not arrays:
        return [write_header(((), (), (), (), records))]
    pieces: list[Any] = []
    others: list[int] = []
    shared = entangled(arrays, sources)
    for at, array in enumerate(arrays):
        size = array.nbytes
        if size < LARGE_BYTES and array.flags.c_contiguous and at not in shared:
            pieces.append(array)
            if size % _POOL_ALIGNMENT:
                pieces.append(_PADDING[-size % _POOL_ALIGNMENT])
        else:
            others.append(at)
    return lay_out(pieces, others, shared, arrays, entries, sources, records, loose)


def padding_for(size: int) -> bytes:
    """Return the zeros that follow an array of `size` bytes in the pool."""
    return _PADDING[-size % _POOL_ALIGNMENT]


def lay_out(
    pieces: list[Any],
    others: Sequence[int],
    shared: Collection[int],
    arrays: list[Array] | dict[int, Array],
    entries: list[Any],
    sources: list[Any],
    records: list[bytes],
    loose: bool,
) -> list[Frame]:
    """Finish `write_frames`, given the pieces of the pool and the positions of the other arrays."""
    if not others:
        pool = b"".join(pieces)
        header = write_header(((len(pool),) if pool else (), (), (), entries, records))
        return [header, pool] if pool else [header]

    blocks: list[Array] = []
    views: list[int] = []
    for at in others:
        if (array := arrays[at]).flags.forc and at not in shared:
            entries[at] += len(blocks), 0, kept_strides(array)
            blocks.append(_block_of(array, sources[at] if loose else None))
        else:
            views.append(at)
    if views:
        lenders = [sources[at] for at in views] if loose else None
        places = _add_views([arrays[at] for at in views], lenders, blocks)
        for at, place in zip(views, places, strict=True):
            entries[at] += place
    buffers, block_sizes = _buffers_of(blocks, pieces)
    marks = marks_of(buffers) if loose and len(buffers) > 1 else []
    return [write_header((list(map(len, buffers)), marks, block_sizes, entries, records)), *buffers]


def _block_of(array: Array, lender: Any) -> Array:
    """Return the memory of a contiguous array. A torch `lender` will refuse to resize it."""
    if array.nbytes >= LARGE_BYTES and getattr(lender, "is_cpu", False):
        array = to_numpy(lender)
    return array.ravel("K").view(_BYTE)


def _add_views(
    arrays: list[Array], lenders: list[Any] | None, blocks: list[Array]
) -> list[tuple[int, int, list[int]]]:
    """Add the blocks that hold `arrays`, and return the block, offset and strides of each."""
    regions, views = pack([_flipped(array, array.strides) for array in arrays])
    places = []
    for array, (region, offset, strides) in zip(arrays, views, strict=True):
        pairs = zip(strides, array.strides, strict=True)
        signed = [-new if old < 0 else new for new, old in pairs]
        places.append((len(blocks) + region, offset, signed))
    blocks += (
        lasting_buffers(regions, views, lenders)
        if lenders
        else [region.data() for region in regions]
    )
    return places


def _buffers_of(blocks: list[Array], pieces: list[Any]) -> tuple[list[Frame], list[int | None]]:
    """Return the buffers that hold these blocks and pieces of the pool, and the table of blocks."""
    buffers: list[Frame] = []
    pooled: list[Any] = []
    for block in blocks:
        if block.nbytes < LARGE_BYTES:
            pooled += block, padding_for(block.nbytes)
        else:
            buffers.append(block.data)
    if pool := b"".join(pooled + pieces):
        buffers.append(pool)
    return buffers, [block.nbytes if block.nbytes < LARGE_BYTES else None for block in blocks]


def _flipped(array: Array, strides: Sequence[int]) -> Array:
    """Reverse each dimension whose stride in `strides` is negative."""
    axes = [axis for axis, step in enumerate(strides) if step < 0]
    return np.flip(array, tuple(axes)) if axes else array


def wrong_sizes(buffers: Sequence[Frame], sizes: list[Any]) -> WireError:
    """Say how `buffers` differ from the sizes that the header lists."""
    found = list(map(len, buffers))
    if len(found) != len(sizes):
        problem = "a frame is missing" if len(found) < len(sizes) else "there is an extra frame"
        return WireError(f"{problem}: expected {len(sizes) + 1} frames, got {len(found) + 1}")
    at = next(at for at, size in enumerate(sizes) if found[at] != size)
    if sorted(found) == sorted(sizes):
        problem = "the frames are out of order"
    else:
        problem = f"a frame is too {'short' if found[at] < sizes[at] else 'long'}"
    return WireError(
        f"{problem}: expected {brief(sizes[at])} bytes in frame {at + 1}, got {found[at]}"
    )


@cache
def _element(name: str, library: Library | None) -> tuple[Any, _ToTorch | None]:
    """Return the dtype of these elements, and what turns them into a torch tensor if need be."""
    flavor, _, dtype_name = name.partition(".")
    dtype = DType.__members__.get(dtype_name)
    if flavor not in ("numpy", "torch", "raw") or dtype is None or dtype.category == "quantized":
        raise WireError(f"expected the name of an element type, got {brief(name)}")
    if flavor == "raw" or (library or flavor) == "numpy":
        return dtype.numpy, None
    return dtype.numpy, torch_sharer(dtype)


def read_arrays(
    buffers: Sequence[Frame],
    block_sizes: list[Any],
    entries: list[Any],
    library: Library | None,
    writable: bool,
    places: list[Place] | None,
) -> list[Any]:
    """Return the tensors of the array table. `writable` copies read-only buffers.

    `places` is told where each array that shares nothing lay in the pool.
    """
    blocks: Any = None
    used = 0
    if block_sizes:
        roots, buffers, used = _read_blocks(buffers, block_sizes)
        blocks = _Blocks(roots, entries, library, writable)
    (pool,) = buffers or (b"",)
    pool_bytes, tensors = len(pool), []
    name = _NO_NAME
    for entry in entries:
        if entry[0] != name:  # neighbours mostly have one dtype
            name = entry[0]
            dtype, as_torch = _element(name, library)
        if len(entry) == 2:
            array = ndarray(entry[1], dtype, pool, used)
            if places is not None:
                places.append((array.shape, dtype, used, as_torch))
            used += (array.nbytes + _SLACK) & ~_SLACK
            if used > pool_bytes:  # NumPy's own check can overflow
                break
            tensors.append(array.copy() if as_torch is None else as_torch(array.copy()))
        else:
            tensors.append(blocks.view(entry, dtype, as_torch))
    if used != pool_bytes:
        raise WireError(f"expected {used} bytes of small tensors, got {pool_bytes}")
    return tensors


def _read_blocks(
    buffers: Sequence[Frame], sizes: list[Any]
) -> tuple[list[Array], Sequence[Frame], int]:
    """Return the blocks, the buffers that remain, and how much of the pool the blocks took."""
    blocks: list[Array] = []
    taken = used = 0
    for size in sizes:
        if size is None:
            blocks.append(np.frombuffer(buffers[taken], _BYTE))
            taken += 1
        elif size >= 0:
            pool, start = (buffers[-1], used) if size else (b"", 0)
            blocks.append(np.frombuffer(pool, _BYTE, size, start).copy())
            used += (size + _SLACK) & ~_SLACK
        else:
            raise WireError(f"expected the size of a block, got {size}")
    return blocks, buffers[taken:], used


class _Blocks:
    """Cuts views from the blocks of one message."""

    _copied = 0

    def __init__(
        self, roots: list[Array], entries: list[Any], library: Library | None, writable: bool
    ) -> None:
        """Copy each block that its tensors cannot use where it lies: whole, so they overlap."""
        self._roots, self._stored = roots, sum(map(len, roots))
        self._users = [0] * len(roots)
        self._torch_roots: dict[int, Any] = {}
        for entry in entries:
            if len(entry) > 2:
                self._users[entry[2]] += 1
                if (root := roots[entry[2]]).base is None:  # it is a copy already
                    continue
                dtype, as_torch = _element(entry[0], library)
                # Torch has no read-only tensors, and aligns a complex number to its whole size.
                must_write = writable or as_torch is not None
                alignment = dtype.alignment if as_torch is None else dtype.itemsize
                if (must_write and not root.flags.writeable) or address_of(root) % alignment:
                    roots[entry[2]] = root.copy()

    def view(self, entry: list[Any], dtype: np.dtype[Any], as_torch: _ToTorch | None) -> Any:
        _, shape, block, offset, strides = entry
        steps = list(map(abs, strides))
        array = strided_view(self._roots[block], dtype, offset, shape, steps)
        if steps != strides:
            array = _flipped(array, strides)
        if as_torch is None:
            return array
        if steps != strides:  # torch has no negative strides
            self._copied += array.nbytes
            limits.current().check_inflation(self._stored, self._copied, "a reversed view")
            return as_torch(array.copy())
        if self._users[block] == 1:
            return as_torch(array)
        if block not in self._torch_roots:
            self._torch_roots[block] = require_torch().from_numpy(self._roots[block])
        return torch_view(self._torch_roots[block], array, offset)
