"""Packed sequences, recurrent layers, and draws from rows of weights."""

from __future__ import annotations

from functools import partial
from typing import Any

from ivalue.passes.builder.handles import Number, Tensor, call, emit
from ivalue.passes.decompose.operands import (
    along,
    arange,
    cast,
    cat,
    fixed,
    full,
    stack,
    where,
    widened,
)
from ivalue.passes.decompose.table import decomposition
from ivalue.types.dtypes import DType
from ivalue.types.sizes import Size, UndecidedError, maximum

_LSTM = 2


def _require_all(holds: Tensor, message: str) -> None:
    emit("_assert_scalar.", call("Bool.Tensor", holds.all()), message)


def _first(counts: Tensor) -> Size:
    return maximum(call("Int.Tensor", counts[0]), 0)


@decomposition("_pack_padded_sequence")
def pack_padded(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    steps = x.transpose(0, 1) if batch_first else x
    is_sorted = (lengths > 0) & (lengths >= lengths[1:].constant_pad_nd([0, 1]))
    _require_all(is_sorted, "expected lengths above zero and sorted in decreasing order")
    is_live = arange(_first(lengths))[:, None] < lengths
    return steps.flatten(0, 1).index_select(0, is_live.ravel().nonzero()[:, 0]), is_live.sum([1])


@decomposition("_pad_packed_sequence")
def pad_packed(
    rows: Tensor, batch_sizes: Tensor, batch_first: bool, fill: Number, length: Size
) -> tuple[Tensor, Tensor]:
    sizes = batch_sizes.constant_pad_nd([0, maximum(length - batch_sizes.shape[0], 0)])[:, None]
    batch = arange(_first(batch_sizes))
    is_live, places = batch < sizes, sizes.cumsum(0) - sizes + batch
    steps = rows.index([where(is_live, places, 0)])
    steps = where(along(is_live, 1, steps.rank), steps, cast(fill, rows.dtype))
    return steps.transpose(0, 1) if batch_first else steps, is_live.sum([0])


def _one_way(
    kind: str, x: Tensor, state: list[Tensor], weights: list[Tensor], is_reversed: bool
) -> list[Tensor]:
    """Return the output of one layer in one direction, and its last state."""
    *own, projection = weights if len(weights) % 2 else [*weights, None]
    steps, outputs = range(fixed(x.shape[0])), {}
    for step in steps[::-1] if is_reversed else steps:
        after = call(f"{kind}_cell.", x[step], state if kind == "lstm" else state[0], *own)
        state = list(after) if kind == "lstm" else [after]
        outputs[step] = state[0] = state[0] if projection is None else state[0].linear(projection)
    return [stack([outputs[step] for step in steps], 0), *state]


def recurrent(kind: str, x: Tensor, state: Any, weights: list[Tensor], *options: Any) -> Any:
    """The steps are written out: a loop would have to carry, and so copy, its whole output."""
    _, layers, rate, is_training, is_bidirectional, batch_first = options
    if is_training and rate and layers > 1:
        raise UndecidedError("how to draw its noise")
    x, states = x.transpose(0, 1) if batch_first else x, state if kind == "lstm" else [state]
    directions, finals = 1 + is_bidirectional, []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        outputs = []
        for at in range(layer * directions, (layer + 1) * directions):
            own, start = weights[at * count : (at + 1) * count], [it[at] for it in states]
            output, *last = _one_way(kind, x, start, own, at % directions == 1)
            outputs.append(output)
            finals.append(last)
        x = cat(outputs, 2)
    last = [stack(it, 0) for it in zip(*finals, strict=True)]
    return [x.transpose(0, 1) if batch_first else x, *last]


for _kind in "lstm", "gru", "rnn_tanh", "rnn_relu":
    decomposition(f"{_kind}.input")(widened(partial(recurrent, _kind)))


@decomposition("mkldnn_rnn_layer")
def lstm_layer(x: Tensor, *arguments: Any) -> list[Tensor]:
    """One direction of one layer. Time is the first dimension, whatever `batch_first` says."""
    *weights, hidden, cell, is_reversed, batch_sizes, mode, _, _, has_biases = arguments[:12]
    if mode != _LSTM or batch_sizes:
        raise UndecidedError("an LSTM on a whole batch")
    state = [it.reshape([1, *it.shape[-2:]]) for it in (hidden, cell)]
    options = weights[: 4 if has_biases else 2], has_biases, 1, 0.0, False, False, False
    out, *last = call("lstm.input", x.flip([0]) if is_reversed else x, state, *options)
    last = [it.reshape(hidden.shape) for it in last]
    return [out.flip([0]) if is_reversed else out, *last, full([0], 0, DType.uint8)]


@decomposition("multinomial")
def multinomial(x: Tensor, count: Size, replaces: bool, generator: Any) -> Tensor:
    weights = cast(x, DType.float64)
    is_valid = (weights >= 0) & weights.isfinite() & (weights.sum([-1], True) > 0)
    _require_all(is_valid, "expected finite weights of zero or more, with a sum above zero")
    if not replaces or count == 1:  # the first to arrive, each at its own rate
        rates = where(weights > 0, weights / weights.exponential(generator=generator), 0)
        winners: Tensor = call("topk.", rates, count)[1]
        return winners
    bounds = weights.cumsum(-1)
    draws = weights.new_zeros([*x.shape[:-1], count]).uniform(generator=generator)
    return bounds.searchsorted((1 - draws) * bounds[..., -1:])
