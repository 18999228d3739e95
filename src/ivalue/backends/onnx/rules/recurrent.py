"""Recurrent layers: ONNX's own operators where they fit, and else a loop over the steps.

That is for projections, float64 and quantized weights, whose scales torch chooses at each step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ivalue.backends.onnx.rules.quantized import dynamic_linear, is_half
from ivalue.backends.onnx.table import rule
from ivalue.backends.onnx.values import Unsupported, Var
from ivalue.backends.onnx.writer import OnnxNode, Writer
from ivalue.kernels.quantized.dynamic import half_weight
from ivalue.passes.builder.handles import is_known
from ivalue.types.dtypes import DType

Layer = Callable[[Var], Var]
# ONNX's operator, and the place in torch's weights of each of its gates.
_OPERATORS = {
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [1, 0, 2]),
    "rnn_tanh": ("RNN", [0]),
    "rnn_relu": ("RNN", [0]),
}


class Cell(NamedTuple):
    from_input: Layer
    from_hidden: Layer
    projected: Layer = lambda x: x


def _step(kind: str, g: Writer, cell: Cell, outer: Var, state: Sequence[Var]) -> list[Var]:
    """Return the next state. `outer` is what the input adds to the gates."""
    sigmoid, tanh = partial(g.op, "Sigmoid"), partial(g.op, "Tanh")
    inner = cell.from_hidden(state[0])
    if kind == "lstm":
        enter, forget, update, leave = g.ops("Split", 4, outer + inner, axis=-1, num_outputs=4)
        memory = sigmoid(forget) * state[1] + sigmoid(enter) * tanh(update)
        return [cell.projected(sigmoid(leave) * tanh(memory)), memory]
    if kind == "gru":
        first, second = (g.ops("Split", 3, it, axis=-1, num_outputs=3) for it in (outer, inner))
        reset, keep = (sigmoid(first[at] + second[at]) for at in (0, 1))
        new = tanh(first[2] + reset * second[2])
        return [(state[0] - new) * keep + new]
    return [g.op("Tanh" if kind == "rnn_tanh" else "Relu", outer + inner)]


class Sequences:
    """How a batch is laid out: by step and sequence, or in packed rows if it has `batch_sizes`."""

    def __init__(self, g: Writer, batch_sizes: Var | None) -> None:
        self.g, self.batch_sizes = g, batch_sizes
        self.lengths: Var | None = None
        if batch_sizes is not None:
            batch = g.op("Range", g.var(0), g.op("Gather", batch_sizes, 0), 1)
            starts = g.op("Unsqueeze", g.op("CumSum", batch_sizes, 0, exclusive=1), [1])
            self.is_live = batch < g.op("Unsqueeze", batch_sizes, [1])
            self._rows = g.where(self.is_live, starts + batch, 0)
            self.lengths = g.op("ReduceSum", g.cast(self.is_live, DType.int32), [0], keepdims=0)

    def padded(self, x: Var) -> Var:
        return x if self.batch_sizes is None else self.g.op("Gather", x, self._rows)

    def packed(self, x: Var) -> Var:
        if self.batch_sizes is None:
            return x
        places = self.g.op("Transpose", self.g.op("NonZero", self.is_live), perm=[1, 0])
        return self.g.op("GatherND", x, places)


def _stacked(g: Writer, tensors: list[Var], order: list[int]) -> Var:
    """Join weights or biases along a new first dimension, each with its gates in `order`."""
    shape = [len(tensors), *g.sizes(tensors[0])]
    if all(it.constant is not None for it in tensors):
        gates = np.array([it.constant for it in tensors]).reshape(len(tensors), len(order), -1)
        return g.constant(gates[:, order].reshape(shape), tensors[0].name)
    joined = g.reshape(g.op("Concat", *tensors, axis=0), [len(tensors), len(order), -1])
    return g.reshape(g.op("Gather", joined, order, axis=1), shape)


def _nonempty(g: Writer, x: Var) -> Var:
    """Return `x`, once it has been checked: an empty batch would end the runtime's process."""
    g.require(g.op("Size", x) > 0, "expected at least one sequence, of at least one step")
    return g.op("Reshape", x, g.op("Shape", x) + g.body.checks[-1])


def _fused_layer(
    kind: str, batch: Sequences, x: Var, states: list[Var], groups: list[list[Var]]
) -> list[Var]:
    g, (operator, order), count = batch.g, _OPERATORS[kind], len(groups)
    inputs, hiddens = (_stacked(g, [it[at] for it in groups], order) for at in (0, 1))
    biases = [bias for it in groups for bias in it[2:]]
    bias = g.reshape(_stacked(g, biases, order), [count, -1]) if biases else None
    out, *finals = g.ops(
        operator,
        1 + len(states),
        *(batch.padded(x), inputs, hiddens, bias, batch.lengths, *states),
        hidden_size=groups[0][1].shape[1],
        direction="bidirectional" if count == 2 else None,
        linear_before_reset=1 if kind == "gru" else None,
        activations=["Relu"] * count if kind == "rnn_relu" else None,
    )
    if count == 1:
        return [batch.packed(g.op("Squeeze", out, [1])), *finals]
    out = g.op("Transpose", out, perm=[0, 2, 1, 3])
    return [batch.packed(g.op("Reshape", out, [0, 0, -1])), *finals]


def _sweep(
    kind: str, batch: Sequences, cell: Cell, x: Var, state: list[Var], is_reversed: bool
) -> list[Var]:
    g, gates = batch.g, batch.padded(cell.from_input(x))
    count = g.size(gates, 0)
    mask = None if batch.batch_sizes is None else g.op("Unsqueeze", batch.is_live, [2])
    with g.inside(body := g.loop_body(state)):
        at, goes_on, *before = body.inputs
        at = count - 1 - at if is_reversed else at
        outer = g.op("Gather", gates, at)
        if mask is None:
            after = _step(kind, g, cell, outer, before)
        else:  # sequences that have ended must not sway the scale of the others
            is_live = g.op("Gather", mask, at)
            after = _step(kind, g, cell, outer, [g.where(is_live, before[0], 0), *before[1:]])
            after = [g.where(is_live, *it) for it in zip(after, before, strict=True)]
        body.outputs = [goes_on, *after, after[0]]
    *finals, out = outputs = list(map(g.like, body.outputs[1:]))
    g.body.nodes.append(OnnxNode("Loop", [g.var(count), None, *state], outputs, {"body": body}))
    out = g.op("Slice", out, [-1], [-(1 << 62)], [0], [-1]) if is_reversed else out
    return [batch.packed(out), *(g.op("Unsqueeze", it, [0]) for it in finals)]


def _joined(g: Writer, parts: Sequence[Var], axis: int) -> Var:
    return parts[0] if len(parts) == 1 else g.op("Concat", *parts, axis=axis)


def _looped_layer(
    kind: str, batch: Sequences, x: Var, states: list[Var], cells: list[Cell]
) -> list[Var]:
    g = batch.g
    sweeps = [
        _sweep(kind, batch, cell, x, [g.op("Gather", it, at) for it in states], at == 1)
        for at, cell in enumerate(cells)
    ]
    outs, *finals = zip(*sweeps, strict=True)
    return [_joined(g, outs, -1), *(_joined(g, it, 0) for it in finals)]


def _dense_cell(g: Writer, weights: list[Var]) -> Cell:
    def layer(weight: Var, bias: Var | None = None) -> Layer:
        matrix = g.op("Transpose", weight, perm=[1, 0])
        return lambda x: x @ matrix if bias is None else x @ matrix + bias

    projections = [weights.pop()] if len(weights) % 2 else []
    return Cell(layer(*weights[::2]), layer(*weights[1::2]), *map(layer, projections))


def _packed_cell(g: Writer, linears: Sequence[Any], reduces_range: bool) -> Cell:
    return Cell(*(partial(dynamic_linear, g, packed=it, reduces=reduces_range) for it in linears))


def _group_of(g: Writer, params: list[Any]) -> list[Var] | Cell:
    """Return the weights of one direction of a layer, as tensors unless they are integers."""
    if isinstance(params[0], Var):
        return params
    kind, _, _, flags, linears = params[0].state
    if kind not in ("quantized_dynamic", "quantized_fp16"):
        raise Unsupported("its cells are of a kind that torch no longer runs")
    if not is_half(linears[0]):
        return _packed_cell(g, linears, any(flags))
    weights = [half_weight(it.state[0]) for it in linears]
    biases = [it.bias() for it in linears]
    return [g.constant(it) for it in weights + biases if it is not None]


def _stack(
    kind: str, batch: Sequences, x: Var, state: Any, params: list[Any], *options: Any
) -> list[Var]:
    g, (_, layers, rate, is_training, is_bidirectional) = batch.g, options
    if is_training and rate and layers > 1:
        raise Unsupported("it drops values at random between its layers; call eval() first")
    states, directions = state if kind == "lstm" else [state], 2 if is_bidirectional else 1
    each = len(params) // (layers * directions)
    groups: list[Any] = [_group_of(g, params[at : at + each]) for at in range(0, len(params), each)]
    finals = []
    for first in range(0, len(groups), directions):
        own, stop = groups[first : first + directions], first + directions
        starts = [it if layers == 1 else g.op("Slice", it, [first], [stop]) for it in states]
        if isinstance(own[0], Cell):
            x, *last = _looped_layer(kind, batch, x, starts, own)
        elif len(own[0]) % 2 or x.dtype is DType.float64 or not is_known(own[0][1].shape):
            x, *last = _looped_layer(kind, batch, x, starts, [_dense_cell(g, it) for it in own])
        else:
            x, *last = _fused_layer(kind, batch, x, starts, own)
        finals.append(last)
    return [x, *(_joined(g, it, 0) for it in zip(*finals, strict=True))]


def on_padded(kind: str, g: Writer, x: Var, state: Any, *options: Any) -> list[Var]:
    def turned(it: Var) -> Var:
        return g.op("Transpose", it, perm=[1, 0, 2]) if options[6] else it

    x = x if is_known(x.shape) and None not in x.shape and all(x.shape) else _nonempty(g, x)
    out, *finals = _stack(kind, Sequences(g, None), turned(x), state, *options[:6])
    return [turned(out), *finals]


def on_packed(kind: str, g: Writer, x: Var, sizes: Var, state: Any, *options: Any) -> list[Var]:
    return _stack(kind, Sequences(g, sizes), x, state, *options[:6])


def quantized_cell(kind: str, g: Writer, x: Var, state: Any, *params: Any) -> Any:
    cell = _packed_cell(g, params[:2], reduces_range=True)
    after = _step(kind, g, cell, cell.from_input(x), state if kind == "lstm" else [state])
    return after if kind == "lstm" else after[0]


for _kind in _OPERATORS:
    for _name in _kind, *[f"quantized_{_kind}"] * (_kind in ("lstm", "gru")):
        rule(f"{_name}.input")(partial(on_padded, _kind))
        rule(f"{_name}.data")(partial(on_packed, _kind))
    rule(f"quantized::quantized_{_kind}_cell_dynamic")(partial(quantized_cell, _kind))
