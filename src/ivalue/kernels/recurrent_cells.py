"""One step of an RNN, a GRU or an LSTM.

A step takes its state as a list of matrices and the input's share of the gates, which it leaves
untouched. The products come as functions, so that quantized weights go through the same steps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ivalue.calls.kernel_table import staged_kernel
from ivalue.errors import OperatorError
from ivalue.kernels.checks import require, require_kind, require_same_dtype
from ivalue.kernels.layers import (
    Layer,
    constant,
    dtype_mismatch,
    require_rank,
    require_shape,
    with_shaped,
)
from ivalue.kernels.products import plan_affine
from ivalue.kernels.promotion import Dtype, in_opmath, opmath, widen
from ivalue.tensors.bridge import Array

State = Sequence[Array]
Step = Callable[[Array, State], State]
Planner = Callable[[tuple[int, ...]], Layer]


class CellWeights(NamedTuple):
    """The linear maps of one cell, each as a function from an input's shape to the map."""

    dtype: Dtype
    gates: int
    """How many numbers `from_input` and `from_hidden` give."""
    from_input: Planner
    from_hidden: Planner
    projection: Array | None = None


class Cell(NamedTuple):
    """A kind of cell."""

    gate_count: int
    state_count: int
    plan_step: Callable[[CellWeights, Layer], Step]
    """Takes the weights and the map of the hidden state."""


def _plain_step(activate: Layer, _weights: CellWeights, from_hidden: Layer) -> Step:
    return lambda gates, state: [activate(from_hidden(state[0]) + gates)]


def _gru_step(weights: CellWeights, from_hidden: Layer) -> Step:
    size, half = weights.gates // 3, constant(0.5, opmath(weights.dtype))
    first, second, both, third = (
        np.s_[:, :size],
        np.s_[:, size:],
        np.s_[:, :-size],
        np.s_[:, -size:],
    )
    add, multiply, tanh = np.add, np.multiply, np.tanh

    def step(gates: Array, state: State) -> State:
        recurrent = from_hidden(state[0])
        opened = add(gates[both], recurrent[both])
        opened *= half
        tanh(opened, opened)
        opened *= half
        opened += half
        candidate = multiply(opened[first], recurrent[third])
        candidate += gates[third]
        tanh(candidate, candidate)
        hidden = state[0] - candidate
        hidden *= opened[second]
        hidden += candidate
        return [hidden]

    return step


@lru_cache(maxsize=32)
def _lstm_coefficients(size: int, dtype: Dtype) -> tuple[Array, Array]:
    """As sigmoid(x) is tanh(x / 2) / 2 + 1 / 2, one tanh serves all four gates."""
    scale = np.array([[0.5, 0.5, 1, 0.5]], dtype).repeat(size, 1)
    return scale, 1 - scale


def _lstm_step(weights: CellWeights, from_hidden: Layer) -> Step:
    size, projection = weights.gates // 4, weights.projection
    scale, offset = _lstm_coefficients(size, opmath(weights.dtype))
    admit, forget, candidate, emit = (np.s_[:, at * size : (at + 1) * size] for at in range(4))
    tanh = np.tanh

    def step(from_input: Array, state: State) -> State:
        gates = from_hidden(state[0])
        gates += from_input
        gates *= scale
        tanh(gates, gates)
        gates *= scale
        gates += offset
        memory = gates[admit] * gates[candidate]
        memory += gates[forget] * state[1]
        hidden = tanh(memory)
        hidden *= gates[emit]
        return [hidden if projection is None else hidden.dot(projection), memory]

    return step


CELLS = {
    "rnn_tanh": Cell(1, 1, partial(_plain_step, np.tanh)),
    "rnn_relu": Cell(1, 1, partial(_plain_step, lambda x: np.maximum(x, 0))),
    "gru": Cell(3, 1, _gru_step),
    "lstm": Cell(4, 2, _lstm_step),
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
    return CellWeights(
        w_ih.dtype,
        gates,
        partial(plan_affine, widen(w_ih).T, first),
        partial(plan_affine, widen(w_hh).T, second),
        None if w_hr is None else widen(w_hr).T,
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
        step = cell.plan_step(weights, weights.from_hidden(state[0].shape))

        def run(x: Array, hx: Any) -> Any:
            if cell.state_count > 1:
                return tuple(step(from_input(x), hx))
            return step(from_input(x), [hx])[0]

        return run if opmath(x.dtype) == x.dtype else in_opmath(run)

    return with_shaped(shaped)


def _prepare_cell(cell: Cell, *tensors: Any) -> Callable[[Array, Any], Any]:
    return single_step(cell, dense_weights(cell, *tensors))


for _name, _cell in CELLS.items():
    staged_kernel(f"aten::{_name}_cell", varying=(0, 1))(partial(_prepare_cell, _cell))
