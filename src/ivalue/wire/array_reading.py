"""Cut the dense tensors of a message out of its buffers, which are untrusted input.

A large tensor views its buffer. Each small one is copied out of the last buffer, the pool, so that
it has a storage of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

from ivalue import limits
from ivalue.errors import WireError, brief
from ivalue.tensors.bridge import Array, require_torch, torch_sharer
from ivalue.tensors.storage import address_of
from ivalue.tensors.views import strided_view, torch_view
from ivalue.types.dtypes import DType
from ivalue.wire.array_writing import flipped
from ivalue.wire.header import POOL_ALIGNMENT, Frame

Library: TypeAlias = Literal["numpy", "torch"]
_ToTorch: TypeAlias = Callable[[Array], Any]

_SLACK = POOL_ALIGNMENT - 1
_TINY_POOL_BYTES = 4096
_BYTE = np.dtype(np.uint8)
_NO_NAME: Any = object()


class _Layout(NamedTuple):
    """A copy of a valid message's pool, with its views. The next message is copied over it."""

    key: tuple[list[Any], int, Library | None]
    """The entries, the offset of the first, and the library."""
    pool: memoryview
    views: list[tuple[Array, _ToTorch | None]]


_layouts: dict[int, _Layout] = {}
"""By the size of the pool. A stream repeats a few layouts, which need checking only once."""
_MOST_LAYOUTS, _MOST_CACHED_ENTRIES, _MOST_CACHED_BYTES = 8, 2000, 1 << 21
_READS_PER_LAYOUT = 7
"""Only one new layout in so many is kept, so that those which never recur cost little."""
_reads = count()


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
) -> list[Any]:
    """Return the tensors of the array table. `writable` copies read-only buffers."""
    if not block_sizes:
        return _read_pool(buffers, 0, entries, library)
    roots, buffers, used = _read_blocks(buffers, block_sizes)
    views = [entry for entry in entries if len(entry) != 2]
    viewed = map(_Blocks(roots, views, library, writable).view, views)
    small = [entry for entry in entries if len(entry) == 2]
    pooled = iter(_read_pool(buffers, used, small, library))
    return [next(pooled if len(entry) == 2 else viewed) for entry in entries]


def _read_pool(
    buffers: Sequence[Frame], start: int, entries: list[Any], library: Library | None
) -> list[Any]:
    """Copy out the arrays that fill the one buffer left, if there is one, from byte `start`."""
    pool: Any
    (pool,) = buffers or (b"",)
    pool_bytes, key, tensors = len(pool), (entries, start, library), []
    # It is out of the cache while in use, so that no other thread writes to its pool.
    if known := _layouts.pop(pool_bytes, None):
        if known.key == key:
            known.pool[:] = pool
            for view, as_torch in known.views:
                tensors.append(view.copy() if as_torch is None else as_torch(view.copy()))
        _layouts[pool_bytes] = known
        if tensors:
            return tensors
    is_small = pool_bytes <= _MOST_CACHED_BYTES and 0 < len(entries) <= _MOST_CACHED_ENTRIES
    will_cache = is_small and not next(_reads) % _READS_PER_LAYOUT
    # For each array of a read-only buffer, NumPy raises and catches an error.
    if will_cache or pool_bytes < _TINY_POOL_BYTES:
        pool = bytearray(pool)
    used, last_name, views = start, _NO_NAME, []
    for name, shape in entries:
        if name != last_name:  # neighbours mostly have one dtype
            dtype, as_torch = _element(last_name := name, library)
        view = ndarray(shape, dtype, pool, used)
        used += (view.nbytes + _SLACK) & ~_SLACK
        if used > pool_bytes:  # NumPy's own check can overflow
            break
        tensors.append(view.copy() if as_torch is None else as_torch(view.copy()))
        if will_cache:
            views.append((view, as_torch))
    if used != pool_bytes:
        raise WireError(f"expected {used} bytes of small tensors, got {pool_bytes}")
    if will_cache:
        if len(_layouts) >= _MOST_LAYOUTS:
            _layouts.clear()
        _layouts[pool_bytes] = _Layout(key, memoryview(pool), views)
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
        self._library = library
        self._users = [0] * len(roots)
        self._torch_roots: dict[int, Any] = {}
        for name, _, block, _, _ in entries:
            self._users[block] += 1
            if (root := roots[block]).base is None:  # it is a copy already
                continue
            dtype, as_torch = _element(name, library)
            # Torch has no read-only tensors, and aligns a complex number to its whole size.
            must_write = writable or as_torch is not None
            alignment = dtype.alignment if as_torch is None else dtype.itemsize
            if (must_write and not root.flags.writeable) or address_of(root) % alignment:
                roots[block] = root.copy()

    def view(self, entry: list[Any]) -> Any:
        name, shape, block, offset, strides = entry
        dtype, as_torch = _element(name, self._library)
        steps = list(map(abs, strides))
        array = strided_view(self._roots[block], dtype, offset, shape, steps)
        if steps != strides:
            array = flipped(array, strides)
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
