"""The statistics of `inspect --stats`. Data is read a block at a time, and its CRCs checked."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ivalue.api.conversion.streaming import streamed
from ivalue.api.input_facts import Progress
from ivalue.formats.unread import ViewRef
from ivalue.storage.threads import in_parallel
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.blocks import ExpansionBudget, blocks
from ivalue.tensors.bridge import Array, is_torch_tensor
from ivalue.tensors.dlpack import transient_array
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.refs import TensorRef, read_tensor
from ivalue.tensors.tensor_record import parts_of
from ivalue.tensors.ties import view_key

_BINS, _SAMPLE, _SMALL = 32, 1 << 13, 128 << 10


class Statistics(NamedTuple):
    """Of the elements that are not NaN. The histogram is of an even sample of the finite ones."""

    min: float
    max: float
    mean: float
    nan_count: int
    histogram: list[int]

    @property
    def is_finite(self) -> bool:
        return not self.nan_count and math.isfinite(self.min) and math.isfinite(self.max)


def statistics_of(tensors: Sequence[Any], progress: Progress) -> list[Statistics | None]:
    """Return the statistics of each tensor that has numbers.

    Complex elements count by magnitude, and a sparse tensor by the elements that it stores.
    """
    budget = ExpansionBudget("the data to summarize")
    work: dict[Hashable, Any] = {}
    jobs = [_add_job(tensor, work, budget) for tensor in tensors]
    # Small tensors are read together. Alone, a large one is mapped and let go block by block.
    small = [key for key, data in work.items() if _nbytes(data) < _SMALL]
    work |= zip(small, streamed([work[key] for key in small]), strict=True)
    found: dict[Hashable, Statistics] = {}
    with progress(sum(map(_nbytes, work.values()))) as advance:

        def measure(key: Hashable) -> None:
            data = work.pop(key)
            with np.errstate(all="ignore"):
                found[key] = _statistics(_blocks(data), math.prod(data.shape))
            advance(_nbytes(data))

        large = [key for key, data in work.items() if _suits_threads(data)]
        in_parallel(measure, large, sum(_nbytes(work[key]) for key in large))
        for key in list(work):
            measure(key)
    return [job and _repeated(found[job[0]], job[1]) for job in jobs]


def _add_job(
    tensor: Any, work: dict[Hashable, Any], budget: ExpansionBudget
) -> tuple[Hashable, int] | None:
    """Return the key of the data to read, and how often the tensor has each of its elements."""
    pieces = parts_of(tensor)
    has_numbers = pieces and pieces[-1].nbytes and dtype_of(pieces[-1]).category != "bits"
    for piece in pieces[:-1] if has_numbers else pieces:
        if isinstance(piece, TensorRef):
            piece.check()
    if not has_numbers:
        return None
    key: Hashable
    if isinstance(tensor, QuantizedTensor):
        data, stored, key, times = tensor, tensor.int_repr, id(tensor), 1
    else:
        data = stored = _in_memory_order(pieces[-1])
        key, times = view_key(data), pieces[-1].nbytes // data.nbytes
    if key not in work:
        work[key] = data
        budget.charge(stored.nbytes, stored)
    return key, times


def _in_memory_order(data: Any) -> Any:
    """Return the same elements as they lie, with each expanded dimension cut down to one."""
    if is_torch_tensor(data) and data.is_cpu:
        data = transient_array(data)
    if isinstance(data, np.ndarray):
        array = np.asarray(data)[(*(slice(None if step else 1) for step in data.strides), ...)]
        return array.transpose(np.argsort(array.strides)[::-1])
    if not isinstance(data, ViewRef):
        return data
    steps = zip(data.strides, data.shape, strict=True)
    kept = sorted((each for each in steps if each[0] and each[1] > 1), reverse=True)
    strides, shape = zip(*kept, strict=True) if kept else ((), ())
    if shape != data.shape or strides != data.strides:
        data = copy.copy(data)
        data.strides, data.shape = strides, shape
    return data


def _nbytes(data: Any) -> int:
    return sum(piece.nbytes for piece in parts_of(data))


def _suits_threads(data: Any) -> bool:
    is_local = isinstance(data, ViewRef) and data.storage.is_mappable
    return (is_local or isinstance(data, np.ndarray)) and data.nbytes >= _SMALL


def _blocks(data: Any) -> Iterable[Array]:
    if isinstance(data, QuantizedTensor):
        return blocks(read_tensor(data).dequantize())
    if not isinstance(data, TensorRef):
        return blocks(transient_array(data))
    ref = streamed(data) if data.nbytes >= _SMALL else data
    arrays = ref.blocks() if isinstance(ref, TensorRef) else [ref]
    return (block for array in arrays for block in blocks(array))


def _repeated(statistics: Statistics, times: int) -> Statistics:
    return statistics if times == 1 else statistics._replace(nan_count=statistics.nan_count * times)


def _statistics(arrays: Iterable[Array], size: int) -> Statistics:
    low, high, total, nans, samples = math.inf, -math.inf, 0.0, 0, []
    step = size // _SAMPLE + 1
    while math.gcd(step, size) > 1:  # or the sample would keep to a few columns
        step += 1
    for block in arrays:
        if (category := dtype_of(block).category) == "complex":
            block = np.abs(block.astype(np.complex128))
        elif category == "float" and block.itemsize < 4:
            block = block.astype(np.float32)
        least = block.min()
        if least != least:
            numbers = block[~np.isnan(block)]
            nans += block.size - numbers.size
            if not numbers.size:
                continue
            block, least = numbers, numbers.min()
        low, high = min(low, least.item()), max(high, block.max().item())
        total += block.sum(dtype=np.float64).item()
        samples.append(block.flat[::step])
    if not samples:
        return Statistics(math.nan, math.nan, math.nan, nans, [])
    return Statistics(low, high, total / (size - nans), nans, _histogram(samples, low, high))


def _histogram(samples: list[Array], low: float, high: float) -> list[int]:
    sample = np.concatenate(samples, dtype=np.float64)
    if not math.isfinite(high - low):
        sample = sample[np.isfinite(sample)] / 2  # so that the range cannot overflow
        low, high = (sample.min(), sample.max()) if sample.size else (0, 0)
    places = (sample - low) / (high - low) if high > low else sample * 0 + 0.5
    bins = np.minimum(places * _BINS, _BINS - 1).astype(np.intp)
    counts: list[int] = np.bincount(np.maximum(bins, 0), minlength=_BINS).tolist()
    return counts
