"""The steps of an RNN, a GRU or an LSTM.

The products come as functions, so that quantized weights go through the same steps. A gate divides
by `1 + exp(-x)` where torch multiplies by `sigmoid(x)`, which saves passes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ivalue.errors import OperatorError
from ivalue.kernels.math.products import plan_affine
from ivalue.kernels.support.casting import in_opmath, widen
from ivalue.kernels.support.checks import (
    dtype_mismatch,
    require,
    require_kind,
    require_rank,
    require_same_dtype,
    require_shape,
)
from ivalue.kernels.support.layers import Layer, constant, spread, with_shaped
from ivalue.kernels.support.memory import contiguous_copy
from ivalue.operators.kernel_table import Function, staged_kernel
from ivalue.operators.promotion import Dtype, opmath
from ivalue.tensors.bridge import Array

State = Sequence[Array]
Steps = Callable[[Array, State, Array], State]
"""Takes the input's share of each step's gates, the first state as a list of matrices, and an
array to fill with each step's hidden state. Returns the last state."""
Planner = Callable[[tuple[int, ...]], Layer]
_FEW_UNITS = 640
"""For this many, a needless pass over one gate costs less than the calls that would avoid it."""
_SMALL_PRODUCTS = range(1 << 14, 10**6)
"""With this many multiplications, BLAS is twice as quick if both factors are in C order."""
_WORTH_COPYING = 12
"""How many steps make up for copying the narrowest weights."""


class CellWeights(NamedTuple):
    """The linear maps of one cell, each as a function from an input's shape to the map."""

    dtype: Dtype
    gates: int
    """How many numbers `from_input` and `from_hidden` give."""
    from_input: Planner
    from_hidden: Planner
    projection: Array | None = None
    dense: tuple[Array, Array, Array | None, Array | None] | None = None
    """The two matrices and the two biases that the maps apply, unless they are quantized."""
    by_gate: Layer | None = None
    """From an LSTM's inputs to their share of the gates, negated, with a matrix for each gate.

    Where there is one, `from_input` changes nothing and `from_hidden` gives such matrices too.
    """


class Cell(NamedTuple):
    """A kind of cell."""

    gate_count: int
    state_count: int
    plan_steps: Callable[[CellWeights, Layer], Steps]
    """Takes the weights and the map of the hidden state."""


def _plain_steps(activate: Function, _weights: CellWeights, from_hidden: Layer) -> Steps:
    def steps(inputs: Array, state: State, outs: Array) -> State:
        hidden = state[0]
        for gates, out in zip(inputs, outs, strict=False):
            hidden = activate(from_hidden(hidden) + gates, out=out)
        return [hidden]

    return steps


def _gru_steps(weights: CellWeights, from_hidden: Layer) -> Steps:
    size, one = weights.gates // 3, constant(1, opmath(weights.dtype))
    add, subtract, divide, exp, tanh = np.add, np.subtract, np.divide, np.exp, np.tanh

    def steps(inputs: Array, state: State, outs: Array) -> State:
        hidden = state[0]
        divisors = np.empty((len(hidden), 2 * size), one.dtype)
        reset, update = divisors[:, :size], divisors[:, size:]
        negated, proposals = np.negative(inputs[..., :-size]), inputs[..., -size:]
        for gates, proposal, out in zip(negated, proposals, outs, strict=False):
            recurrent = from_hidden(hidden)
            subtract(gates, recurrent[:, :-size], divisors)
            add(exp(divisors, divisors), one, divisors)
            candidate = divide(recurrent[:, -size:], reset)
            tanh(add(candidate, proposal, candidate), candidate)
            kept = subtract(hidden, candidate)
            hidden = add(divide(kept, update, kept), candidate, out)
        return [hidden]

    return steps


def _lstm_steps(weights: CellWeights, from_hidden: Layer) -> Steps:
    size, projection = weights.gates // 4, weights.projection
    negate, is_by_row = weights.by_gate or np.negative, weights.by_gate is None
    one = constant(1, opmath(weights.dtype))
    add, subtract, divide, exp, tanh = np.add, np.subtract, np.divide, np.exp, np.tanh

    def steps(inputs: Array, state: State, outs: Array) -> State:
        hidden, batch = state[0], inputs.shape[1]
        # Ufuncs are quickest on whole arrays, so each gate of a batch is moved into one piece.
        sums = gates = np.empty((4, batch, size), one.dtype)
        if is_by_row:
            sums = np.empty((batch, 4 * size), one.dtype)
            scattered = sums.reshape(batch, 4, size).swapaxes(0, 1)
            gates = np.ascontiguousarray(scattered)
        must_move = is_by_row and batch > 1
        input_and_forget, proposal, output = gates[:2], gates[2], gates[3]
        divisors = (input_and_forget, output) if proposal.size > _FEW_UNITS else (gates,)
        # The negated candidate and the memory lie side by side, as their two gates do.
        both = np.empty((2, batch, size), one.dtype)
        candidate, memory = both[0], both[1]
        memory[...] = state[1]
        for negated, out in zip(negate(inputs), outs, strict=False):
            subtract(negated, from_hidden(hidden), sums)
            if must_move:
                gates[...] = scattered
            tanh(proposal, candidate)
            for part in divisors:
                add(exp(part, part), one, part)
            divide(both, input_and_forget, both)
            subtract(memory, candidate, memory)
            tanh(memory, candidate)
            if projection is None:
                hidden = divide(candidate, output, out)
            else:
                hidden = np.matmul(candidate / output, projection, out)
        return [hidden, memory.copy()]

    return steps


CELLS = {
    "rnn_tanh": Cell(1, 1, partial(_plain_steps, np.tanh)),
    "rnn_relu": Cell(1, 1, partial(_plain_steps, partial(np.maximum, 0))),
    "gru": Cell(3, 1, _gru_steps),
    "lstm": Cell(4, 2, _lstm_steps),
}


def dense_weights(
    cell: Cell,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None = None,
    b_hh: Array | None = None,
    w_hr: Array | None = None,
) -> CellWeights:
    """Check the tensors of one cell and return its maps."""
    require_kind(w_ih.dtype, "f")
    require_same_dtype(w_ih, w_hh, b_ih, b_hh, w_hr)
    require_rank(w_ih, "weight_ih", 2)
    gates, size = len(w_ih), len(w_ih) // cell.gate_count
    require_shape(w_hh, "weight_hh", (size * cell.gate_count, size if w_hr is None else len(w_hr)))
    require_shape(b_ih, "bias_ih", (gates,))
    require_shape(b_hh, "bias_hh", (gates,))
    first, second = (None if bias is None else widen(bias) for bias in (b_ih, b_hh))
    if first is not None and second is not None and cell is not CELLS["gru"]:
        first, second = first + second, None  # only a GRU gates its second bias
    for_input, for_hidden = widen(w_ih).T, widen(w_hh).T
    return CellWeights(
        w_ih.dtype,
        gates,
        partial(plan_affine, for_input, first),
        partial(plan_affine, for_hidden, second),
        None if w_hr is None else widen(w_hr).T,
        (for_input, for_hidden, first, second),
    )


def suited_to(cell: Cell, weights: CellWeights, batch: int, length: int) -> CellWeights:
    """Return the maps for `length` steps of a batch. Narrow weights are copied for them."""
    size = weights.gates // cell.gate_count
    if weights.dense is None or batch <= 4 or length < max(_WORTH_COPYING, size // 4):
        return weights
    for_input, for_hidden, first, second = weights.dense
    if cell is not CELLS["lstm"]:
        if batch * for_hidden.size not in _SMALL_PRODUCTS:
            return weights
        return weights._replace(
            from_hidden=partial(plan_affine, contiguous_copy(for_hidden), second)
        )
    if batch * size * max(len(for_input), len(for_hidden)) not in _SMALL_PRODUCTS:
        return weights

    def split(matrix: Array) -> Array:
        return contiguous_copy(matrix.reshape(len(matrix), 4, size).swapaxes(0, 1))

    input_blocks, hidden_blocks = -split(for_input), split(for_hidden)
    bias = None if first is None else spread(split(first[None]), (4, batch, size))

    def by_gate(inputs: Array) -> Array:
        negated: Array = np.ascontiguousarray(inputs)[:, None] @ input_blocks
        if bias is not None:
            negated -= bias[:, : inputs.shape[1]]
        return negated

    def from_input(shape: tuple[int, ...]) -> Layer:
        weights.from_input(shape)  # which checks it
        return lambda x: x

    return weights._replace(
        from_input=from_input, from_hidden=lambda _: hidden_blocks.__rmatmul__, by_gate=by_gate
    )


def check_state(
    cell: Cell, weights: CellWeights, x: Array, state: State, lead: Sequence[int]
) -> None:
    """Refuse an input or a state that does not suit a cell. Each state is `(*lead, size)`."""
    if len(state) != cell.state_count:
        raise OperatorError(f"expected {cell.state_count} hidden states, got {len(state)}")
    size = weights.gates // cell.gate_count
    require(size * cell.gate_count == weights.gates, "the weights do not divide into gates")
    sizes = size if weights.projection is None else weights.projection.shape[1], size
    for part, width in zip(state, sizes, strict=False):
        require_shape(part, "a hidden state", (*lead, width))
    for tensor in x, *state:
        if tensor.dtype != weights.dtype:
            raise dtype_mismatch(weights.dtype, tensor.dtype)


def single_step(cell: Cell, weights: CellWeights) -> Callable[[Array, Any], Any]:
    """Return the operator of one cell: its state is a list for an LSTM, else a tensor."""

    def shaped(x: Array, hx: Any) -> Callable[[Array, Any], Any]:
        state = hx if cell.state_count > 1 else [hx]
        require_rank(x, "an input", 2)
        check_state(cell, weights, x, state, x.shape[:1])
        from_input = weights.from_input(x.shape)
        steps = cell.plan_steps(weights, weights.from_hidden(state[0].shape))
        out_shape = (1, *state[0].shape)

        def run(x: Array, hx: Any) -> Any:
            gates, outs = from_input(x)[None], np.empty(out_shape, x.dtype)
            if cell.state_count > 1:
                return tuple(steps(gates, hx, outs))
            return steps(gates, [hx], outs)[0]

        return run if opmath(x.dtype) == x.dtype else in_opmath(run)

    return with_shaped(shaped)


def _prepare_cell(cell: Cell, *tensors: Any) -> Callable[[Array, Any], Any]:
    return single_step(cell, dense_weights(cell, *tensors))


for _name, _cell in CELLS.items():
    staged_kernel(f"aten::{_name}_cell", varying=(0, 1))(partial(_prepare_cell, _cell))
