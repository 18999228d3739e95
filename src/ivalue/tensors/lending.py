"""Lend the memory of torch tensors to buffers that leave the process, and view it on arrival."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ivalue.tensors.bridge import Array, array_dtype, host_arrays, to_numpy, to_torch_constant
from ivalue.tensors.peeking import peek

LARGE_BYTES = 1 << 16
"""Below this, copying a tensor twice costs less than giving it a buffer of its own."""


def lend(tensor: Any) -> Array:
    """Return a CPU tensor as an array, of which a run of `LARGE_BYTES` or more may be kept.

    Keeping memory safely means that torch never resizes it again, which a small storage is spared.
    """
    return peek(tensor) if tensor.untyped_storage().nbytes() < LARGE_BYTES else to_numpy(tensor)


def arrays_of(tensors: Sequence[Any], view: Callable[[Any], Array]) -> list[Array]:
    """Return dense tensors as arrays, by way of `view` for torch's on the CPU."""
    return host_arrays([view(each) if getattr(each, "is_cpu", False) else each for each in tensors])


def torch_view(whole: Any, view: Array, offset: int) -> Any:
    """Return a checked `view` of the bytes of the torch tensor `whole`, on the same storage.

    Two results of `to_torch` could overlap, but torch would not know them for aliases.
    """
    empty = whole.new_empty(0, dtype=to_torch_constant(array_dtype(view)))
    strides = [step // view.itemsize for step in view.strides]
    return empty.set_(whole.untyped_storage(), offset if view.size else 0, view.shape, strides)
