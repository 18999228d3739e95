"""Stacks of recurrent layers, over padded or packed sequences.

Both forms run as packed rows: one row for each live sequence at each step, longest first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ivalue.kernels.nn.dropout import dropout
from ivalue.kernels.nn.recurrent_cells import (
    CELLS,
    Cell,
    CellWeights,
    State,
    Steps,
    check_state,
    dense_weights,
    suited_to,
)
from ivalue.kernels.shape.sequences import checked_batch_sizes
from ivalue.kernels.support.casting import in_opmath
from ivalue.kernels.support.checks import require, require_rank
from ivalue.kernels.support.layers import with_shaped
from ivalue.operators.kernel_table import kernel, staged_kernel
from ivalue.tensors.bridge import Array

_LSTM = 2

Results = tuple[Array, ...]


class _Stretch(NamedTuple):
    """Consecutive steps at which the same sequences are live."""

    rows: slice
    length: int
    live: int


def _stretches(sizes: list[int]) -> Iterator[_Stretch]:
    start = 0
    for live, group in groupby(sizes):
        length = len(list(group))
        yield _Stretch(slice(start, start + length * live), length, live)
        start += length * live


def _sweep(
    plan: list[tuple[_Stretch, Steps]], order: int, gates: Array, state: State, out: Array
) -> State:
    """Run one layer forwards or, with an `order` of -1, backwards, and fill `out`."""
    batch = len(state[0])
    for (rows, length, live), steps in plan[::order]:
        inputs = gates[rows].reshape(length, live, gates.shape[1])[::order]
        outs = out[rows].reshape(length, live, out.shape[1])[::order]
        if live == batch:
            state = steps(inputs, state, outs)
        else:
            after = steps(inputs, [part[:live] for part in state], outs)
            state = [
                np.concatenate((new, old[live:])) for new, old in zip(after, state, strict=True)
            ]
    return state


class Stack:
    """The layers of one recurrent module: `weights` has each layer's directions in turn."""

    def __init__(
        self, cell: Cell, weights: Sequence[CellWeights], rate: float, bidirectional: bool
    ) -> None:
        self.cell, self.weights, self.rate = cell, weights, rate
        self.directions = 2 if bidirectional else 1

    def _plan(self, x: Array, state: State, sizes: list[int]) -> Callable[[Array, State], Results]:
        """Return the function from packed rows and a first state to rows and the last state."""
        require(sizes, "expected a sequence of at least one step")
        stretches = list(_stretches(sizes))
        count, width, features, layers = sum(sizes), state[0].shape[-1], x.shape[-1], []
        for at, given in enumerate(self.weights):
            check_state(self.cell, given, x, state, (len(self.weights), sizes[0]))
            weights = suited_to(self.cell, given, sizes[0], len(sizes))
            direction = at % self.directions
            shape = count, features if at < self.directions else width * self.directions
            plan = [
                (stretch, self.cell.plan_steps(weights, weights.from_hidden((stretch.live, width))))
                for stretch in stretches
            ]
            columns = np.s_[:, direction * width : (direction + 1) * width]
            layers.append((at, direction, weights.from_input(shape), plan, columns))
        out_shape, rate = (count, width * self.directions), self.rate

        def run(out: Array, state: State) -> Results:
            finals = [np.empty(part.shape, part.dtype) for part in state]
            for at, direction, from_input, plan, columns in layers:
                if not direction:
                    rows = dropout(out, rate, True) if at and rate else out
                    out = np.empty(out_shape, rows.dtype)
                first = [part[at] for part in state]
                last = _sweep(plan, -1 if direction else 1, from_input(rows), first, out[columns])
                for final, part in zip(finals, last, strict=False):
                    final[at] = part
            return out, *finals

        return in_opmath(run)

    def _state(self, hx: Any) -> State:
        require(self.cell.state_count == 1 or len(hx) == 2, "an LSTM has two hidden states")
        return list(hx) if self.cell.state_count > 1 else [hx]

    def on_padded(self, batch_first: bool) -> Callable[..., Results]:
        """Return the operator of a sequence and a state."""

        def shaped(x: Array, hx: Any) -> Callable[[Array, Any], Results]:
            require_rank(x, "an input", 3)
            length, batch, features = (x.swapaxes(0, 1) if batch_first else x).shape
            on_rows = self._plan(x, self._state(hx), [batch] * length)

            def run(x: Array, hx: Any) -> Results:
                rows = (x.swapaxes(0, 1) if batch_first else x).reshape(length * batch, features)
                out, *state = on_rows(rows, self._state(hx))
                out = out.reshape(length, batch, out.shape[1])
                return out.swapaxes(0, 1) if batch_first else out, *state

            return run

        return with_shaped(shaped)

    def on_packed(self, rows: Array, batch_sizes: Array, hx: Any) -> Results:
        require_rank(rows, "packed data", 2)
        state = self._state(hx)
        return self._plan(rows, state, checked_batch_sizes(batch_sizes, rows))(rows, state)


def register_stack(
    name: str, cell: Cell, split: Callable[[Cell, list[Any], bool, int], list[CellWeights]]
) -> None:
    """Register both forms of an operator, whose `params` are turned into cells by `split`."""

    def stack(
        params: list[Any],
        has_biases: bool,
        layers: int,
        rate: float,
        training: bool,
        bidirectional: bool,
    ) -> Stack:
        count = layers * (2 if bidirectional else 1)
        require(layers > 0 and params and not len(params) % count, "the parameters do not fit")
        weights = split(cell, params, has_biases, count)
        return Stack(cell, weights, rate if training else 0, bidirectional)

    staged_kernel(f"{name}.input", varying=(0, 1))(
        lambda *options: stack(*options[:6]).on_padded(options[6])
    )
    staged_kernel(f"{name}.data", varying=(0, 1, 2))(lambda *options: stack(*options[:6]).on_packed)


def _split_tensors(
    cell: Cell, params: list[Any], has_biases: bool, count: int
) -> list[CellWeights]:
    each = len(params) // count
    projections = each - (4 if has_biases else 2)
    require(0 <= projections < cell.state_count, f"a layer cannot have {each} parameters")
    groups = [params[start : start + each] for start in range(0, len(params), each)]
    absent = [] if has_biases else [None, None]
    return [dense_weights(cell, *group[:2], *absent, *group[2:]) for group in groups]


for _name, _cell in CELLS.items():
    register_stack(f"aten::{_name}", _cell, _split_tensors)


@kernel("aten::mkldnn_rnn_layer")
def lstm_layer(x: Array, *arguments: Any) -> tuple[Array, ...]:
    """One direction of one layer. Time is the first dimension, whatever `batch_first` says."""
    *weights, hidden, cell, is_reversed, batch_sizes, mode, _, _, has_biases = arguments[:12]
    require(mode == _LSTM and not batch_sizes, "only an LSTM on a whole batch has this form")
    order, weights = slice(None, None, -1 if is_reversed else 1), weights[: 4 if has_biases else 2]
    state = [each.reshape(1, *each.shape[-2:]) for each in (hidden, cell)]
    lstm = CELLS["lstm"]
    stack = Stack(lstm, _split_tensors(lstm, weights, has_biases, 1), 0, bidirectional=False)
    output, *last = stack.on_padded(batch_first=False)(x[order], state)
    last = [each.reshape(hidden.shape) for each in last]
    return np.ascontiguousarray(output[order]), *last, np.empty(0, np.uint8)
