"""What the first layers of a model ask of its inputs, read from a graph. Nothing runs.

An input is followed through operators that keep its shape, as far as a layer with a weight. Only
what holds on every path that returns is reported.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ivalue.ir.graph import Graph
from ivalue.ir.nodes import Block, Node, Value
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.tensor_record import MetaTensor
from ivalue.values.libraries import packed_state
from ivalue.values.objects import Object

_DEEPEST = 32
_KEEP_ALL = {"contiguous", "detach", "clone", "dropout", "feature_dropout", "unchecked_cast"}
_KEEP_SHAPE = {"to", "type_as", "cpu", "cuda", "relu", "tanh", "sigmoid", "quantize_per_tensor"}
_WITH_A_NUMBER = {"add", "sub", "mul", "div", "clamp"}
_KEEP_DTYPE = {"view", "reshape", "flatten", "permute", "transpose", "unsqueeze", "squeeze", "t"}
_KEEP_DTYPE |= {"slice", "select"}


class _Input(NamedTuple):
    """A value that is one of the inputs, or still has its dtype or its shape."""

    offset: int
    has_dtype: bool = True
    has_shape: bool = True


class Requirement(NamedTuple):
    dtype: str
    shape: str
    layer: str


class _Call(NamedTuple):
    name: str
    operands: list[Any]
    """What is known of each: an `_Input`, a value, or None."""


def requirements_of(graph: Graph, module: Any) -> dict[int, Requirement]:
    """Return what a method's inlined graph asks of its inputs, by their offset after `self`."""
    known: dict[Value, Any] = {value: _Input(at - 1) for at, value in enumerate(graph.inputs)}
    known[graph.inputs[0]] = module
    return _follow(graph, known, 0) or {}


def _follow(block: Block, known: dict[Value, Any], depth: int) -> dict[int, Requirement] | None:
    """Add to `known`, and return the requirements of a block; None if it always raises."""
    found: dict[int, Requirement] = {}
    for node in block.nodes():
        namespace, _, name = node.kind.partition("::")
        name = name if namespace in ("aten", "prim", "quantized") else ""
        operands = [known.get(value) for value in node.inputs]
        first = operands[0] if operands else None
        if name == "RaiseException":
            return None
        if name == "Constant":
            known[node.output] = node.attributes.get("value")
        elif name == "GetAttr" and isinstance(first, Object):
            known[node.output] = vars(first).get(node.attribute("name"))
        elif name == "If" and depth < _DEEPEST:
            if (common := _follow_branches(node, known, depth)) is None:
                return None
            found = common | found
        elif name in _LAYERS and (requirement := _requirement(_Call(name, operands))):
            found.setdefault(*requirement)
        elif len(node.outputs) == 1:
            known[node.output] = _result(name, operands)
    return found


def _follow_branches(
    node: Node, known: dict[Value, Any], depth: int
) -> dict[int, Requirement] | None:
    followed = [(block, _follow(block, known, depth + 1)) for block in node.blocks]
    returning = [(block, found) for block, found in followed if found is not None]
    if not returning:
        return None
    (one, ours), (other, theirs) = returning[0], returning[-1]
    for result, left, right in zip(node.outputs, one.outputs, other.outputs, strict=True):
        mine, yours = known.get(_as_batch(left, right)), known.get(_as_batch(right, left))
        if mine is yours or (type(mine) is type(yours) is _Input and mine == yours):
            known[result] = mine
    return {at: requirement for at, requirement in ours.items() if theirs.get(at) == requirement}


def _as_batch(value: Value, other: Value) -> Value:
    """Where one branch makes a batch of what the other takes as it is, go by the batch."""
    node = value.node
    return other if node.kind == "aten::unsqueeze" and node.input(0) is other else value


def _result(name: str, operands: list[Any]) -> Any:
    first: Any = operands[0] if operands else None
    if name == "ListConstruct":
        return operands
    if name == "t" and is_tensor(first) and len(first.shape) == 2:
        return MetaTensor(dtype_of(first), first.shape[::-1], (1, first.shape[1]))
    if not isinstance(first, _Input):
        return None
    if name in _KEEP_ALL:
        return first
    if name in _KEEP_SHAPE or (name in _WITH_A_NUMBER and all(map(_is_number, operands[1:]))):
        return first._replace(has_dtype=False)
    return first._replace(has_shape=False) if name in _KEEP_DTYPE else None


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (is_tensor(value) and not value.shape)


def _requirement(call: _Call) -> tuple[int, Requirement] | None:
    """Apply the rule of a layer, if an input reaches it and its weight is known."""
    input_at, weight_at, rule = _LAYERS[call.name]
    if len(call.operands) <= max(input_at, weight_at):
        return None
    given, weight = call.operands[input_at], _first_tensor(call.operands[weight_at])
    if not isinstance(given, _Input) or weight is None or not weight.shape:
        return None
    try:
        dtype, shape, layer = rule(call, dtype_of(weight).name, tuple(weight.shape))
    except (IndexError, TypeError):  # the graph does not fit the weights, or a setting is unknown
        return None
    requirement = Requirement(dtype * given.has_dtype, shape * given.has_shape, layer)
    return (given.offset, requirement) if requirement.dtype or requirement.shape else None


def _first_tensor(held: Any) -> Any:
    """Return a weight, also from the list of a recurrent layer or from packed weights."""
    if (state := packed_state(held)) is not None:
        held = state
    held = held[0] if isinstance(held, list | tuple) and held else held
    return held if is_tensor(held) else None


_Shape = tuple[int, ...]
_Rule = Callable[[_Call, str, _Shape], tuple[str, str, str]]


def _linear(call: _Call, dtype: str, weight: _Shape) -> tuple[str, str, str]:
    if call.name != "linear":  # dynamic quantization
        dtype = "float32"
    return "" if dtype.startswith("q") else dtype, f"[..., {weight[1]}]", "a linear layer"


def _product(call: _Call, dtype: str, weight: _Shape) -> tuple[str, str, str]:
    return dtype, f"[..., {weight[-2]}]", "a matrix product"


def _convolution(call: _Call, dtype: str, weight: _Shape) -> tuple[str, str, str]:
    is_general = call.name.endswith("convolution")
    is_transposed = "transpose" in call.name or (is_general and call.operands[6])
    groups = call.operands[8 if is_general else 6]
    channels = weight[0] if is_transposed else int(weight[1] * groups)
    return dtype, f"[?, {channels}{', ?' * (len(weight) - 2)}]", "a convolution"


def _embedding(call: _Call, dtype: str, weight: _Shape) -> tuple[str, str, str]:
    return "int64", "", f"an embedding of {weight[0]:,} rows"


def _recurrent(call: _Call, dtype: str, weight: _Shape) -> tuple[str, str, str]:
    return dtype, f"[?, ?, {weight[1]}]", "a recurrent layer"


def _channel_norm(call: _Call, dtype: str, weight: _Shape) -> tuple[str, str, str]:
    return dtype, f"[?, {weight[0]}, ...]", "a normalization"


def _layer_norm(call: _Call, dtype: str, weight: _Shape) -> tuple[str, str, str]:
    return dtype, f"[..., {', '.join(map(str, weight))}]", "a normalization"


_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123"]
# The offsets of a layer's input and of its weight, and its rule.
_LAYERS: dict[str, tuple[int, int, _Rule]] = {
    **dict.fromkeys(["linear", "linear_dynamic", "linear_dynamic_fp16"], (0, 1, _linear)),
    **dict.fromkeys([*_CONVOLUTIONS, "convolution", "_convolution"], (0, 1, _convolution)),
    **dict.fromkeys(["embedding", "embedding_bag"], (1, 0, _embedding)),
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], (0, 2, _recurrent)),
    **dict.fromkeys(["matmul", "mm"], (0, 1, _product)),
    "addmm": (1, 2, _product),
    "batch_norm": (0, 1, _channel_norm),
    "group_norm": (0, 2, _channel_norm),
    "layer_norm": (0, 2, _layer_norm),
}
