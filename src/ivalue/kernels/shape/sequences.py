"""Packing and padding batches of sequences of different lengths."""

from __future__ import annotations

from typing import Any

import numpy as np

from ivalue.errors import brief
from ivalue.kernels.support.casting import cast
from ivalue.kernels.support.checks import require, require_rank
from ivalue.operators.kernel_table import kernel
from ivalue.operators.promotion import INT64
from ivalue.tensors.bridge import Array


def _check_descending(counts: Array, name: str) -> None:
    require_rank(counts, name, 1)
    require(counts.dtype == INT64, f"expected {name} of dtype int64, got {counts.dtype}")
    is_sorted = len(counts) and counts[-1] > 0 and (np.diff(counts) <= 0).all()
    require(is_sorted, f"expected {name} above zero and sorted in decreasing order")


def checked_batch_sizes(batch_sizes: Array, rows: Array) -> list[int]:
    """Return how many sequences are live at each step, once that is known to fit `rows`."""
    _check_descending(batch_sizes, "batch_sizes")
    require(batch_sizes.sum() == len(rows), "batch_sizes does not add up to the packed rows")
    return list(batch_sizes.tolist())


@kernel("aten::_pack_padded_sequence")
def pack_padded(x: Array, lengths: Array, batch_first: bool) -> tuple[Array, Array]:
    _check_descending(lengths, "lengths")
    steps = x.swapaxes(0, 1) if batch_first else x
    require(len(lengths) == steps.shape[1], "expected one length for each sequence")
    require(lengths[0] <= len(steps), "a length exceeds that of the padded input")
    is_live = np.arange(lengths[0])[:, None] < lengths
    return steps[: lengths[0]][is_live], is_live.sum(1, INT64)


@kernel("aten::_pad_packed_sequence")
def pad_packed(
    rows: Array, batch_sizes: Array, batch_first: bool, fill: Any, total_length: int
) -> tuple[Array, Array]:
    sizes = checked_batch_sizes(batch_sizes, rows)
    require(not 0 < total_length < len(sizes), "total_length is less than the longest sequence")
    shape = max(total_length, len(sizes)), sizes[0], *rows.shape[1:]
    steps, is_live = (
        np.full(shape, cast(fill, rows.dtype)),
        np.arange(sizes[0]) < batch_sizes[:, None],
    )
    steps[: len(sizes)][is_live] = rows
    return steps.swapaxes(0, 1) if batch_first else steps, is_live.sum(0, INT64)


@kernel("aten::pad_sequence")
def pad_sequences(sequences: list[Array], batch_first: bool, fill: float, side: str) -> Array:
    require(sequences, "expected at least one sequence")
    require(side in ("left", "right"), f"expected the side 'left' or 'right', got {brief(side)}")
    length, first = max(map(len, sequences)), sequences[0]
    lead = (len(sequences), length) if batch_first else (length, len(sequences))
    result = np.full(lead + first.shape[1:], cast(fill, first.dtype))
    for slot, sequence in zip(
        result if batch_first else result.swapaxes(0, 1), sequences, strict=True
    ):
        start = length - len(sequence) if side == "left" else 0
        slot[start : start + len(sequence)] = sequence
    return result
