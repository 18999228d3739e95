"""The figures of `inspect --stats`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.cli.progress import byte_progress
from ivalue.storage.threads import in_parallel
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.blocks import ExpansionBudget, blocks
from ivalue.tensors.bridge import Array
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.tensor_record import TensorRecord


def _elements(tensor: Any) -> Array | None:
    """Return the stored elements, with each expanded dimension cut down to one of them."""
    if isinstance(tensor, TensorRecord):
        return _elements(tensor.parts[-1]) if tensor.parts else None
    if not tensor.size or dtype_of(tensor).category == "bits":
        return None
    array: Array = tensor[(*(slice(None if step else 1) for step in tensor.strides), ...)]
    return array.transpose(np.argsort(array.strides)[::-1])  # in the order of memory


def _figures(array: Array, repeats: int) -> dict[str, Any]:
    lows, highs, total, nans = [], [], 0.0, 0
    for block in blocks(array):
        if dtype_of(block).category == "complex":
            block = np.abs(block.astype(np.complex128))
        elif dtype_of(block).category == "float" and block.itemsize < 4:
            block = block.astype(np.float32)
        low = block.min()
        if low != low:
            numbers = block[~np.isnan(block)]
            nans += block.size - numbers.size
            if not numbers.size:
                continue
            block, low = numbers, numbers.min()
        lows.append(low.item())
        highs.append(block.max().item())
        total += block.sum(dtype=np.float64).item()
    return {
        "min": min(lows, default=math.nan),
        "max": max(highs, default=math.nan),
        "mean": total / (array.size - nans) if lows else math.nan,
        "nan_count": nans * repeats,
    }


def statistics_of(tensors: Sequence[Any]) -> list[dict[str, Any] | None]:
    """Return the least, greatest and mean element of each tensor, leaving out and counting NaNs.

    Complex elements count by magnitude, and a sparse tensor by the elements that it stores.
    """
    arrays, budget = list(map(_elements, tensors)), ExpansionBudget("the data to summarize")
    sizes = [0 if array is None else array.nbytes for array in arrays]
    for tensor, array in zip(tensors, arrays, strict=True):
        if isinstance(tensor, QuantizedTensor):
            budget.charge(tensor.int_repr.nbytes, tensor.int_repr)
        elif array is not None:
            budget.charge(array.nbytes, array)
    with byte_progress("statistics", sum(sizes)) as progress:

        def summarize(at: int) -> dict[str, Any] | None:
            tensor, array = tensors[at], arrays[at]
            if array is None:
                return None
            stored = tensor.parts[-1] if isinstance(tensor, TensorRecord) else tensor
            with np.errstate(all="ignore"):
                if isinstance(tensor, QuantizedTensor):
                    stored = array = tensor.dequantize()
                figures = _figures(array, stored.size // array.size)
            progress(sizes[at])
            return figures

        return in_parallel(summarize, range(len(tensors)), sum(sizes))
