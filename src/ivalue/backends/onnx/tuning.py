"""Rewrite a graph into the forms that ONNX Runtime's kernels for the CPU are quickest with.

Files are left in the usual forms, which other runtimes and tools look for.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from ivalue.backends.onnx.protos import prune
from ivalue.backends.onnx.values import Var
from ivalue.backends.onnx.writer import Body, OnnxNode, Writer
from ivalue.types.dtypes import DType

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip", "Tanh", "Sigmoid", "Gelu")
_BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Where", "And", "Or"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_KEEP_SIZES = (*_ACTIVATIONS, "Abs", "Cast", "Cos", "Exp", "Log", "Neg", "Not", "Sin", "Sqrt")
_HEADS_FIRST = [0, 2, 1, 3]
_MANY_ELEMENTS, _LARGE_WEIGHT = 2048, 1 << 16
_FEWEST_TURNED_ROWS = 4


def tune_options(options: Any, *, is_small: bool) -> None:
    """Set the options of a session. Its graph `is_small` if every run needs little memory."""
    # That kernel takes several times as long as the two that it replaces.
    options.add_session_config_entry(
        "optimization.disable_specified_optimizers", "SkipLayerNormFusion"
    )
    # The model's own order reads more results while they are still in the cache.
    options.execution_order = type(options.execution_order).PRIORITY_BASED
    # A plan of the memory saves time on each node, but is kept for each size, beside the memory of
    # the run that it was made from.
    options.enable_mem_pattern = options.enable_mem_reuse = is_small


def tune(main: Body, *, has_one_thread: bool) -> None:
    prune(main, uses := Counter[Var | None]())
    _Tuner(uses, has_one_thread).rewrite(main)


def _fixed(x: Var) -> list[int] | None:
    """Return the sizes of a tensor, if all are known and none is 0."""
    sizes = [it for it in x.dims or () if isinstance(it, int) and it]
    return sizes if x.dims is not None and len(sizes) == len(x.dims) else None


def _is_never_emptied(source: Var, expanded: Var) -> bool:
    if source.dims is None or expanded.dims is None or source.rank != expanded.rank:
        return False
    return all(
        (isinstance(new, int) and new > 0) or (new == old and new is not None)
        for old, new in zip(source.dims, expanded.dims, strict=True)
    )


def _depends_on_checks(node: OnnxNode) -> bool:
    """Whether it is a Reshape to computed sizes, which is how a result depends on the checks."""
    sizes = node.inputs[1] if node.kind == "Reshape" else None
    return sizes is not None and sizes.constant is None


def _infer_sizes(node: OnnxNode) -> None:
    """Give the sizes of its widest operand to an elementwise result that a rule made on its way."""
    if node.kind in _BROADCASTING + _KEEP_SIZES and node.outputs[0].dims is None:
        shapes = {it.dims for it in node.inputs if it is not None} - {()}
        node.outputs[0].dims = shapes.pop() if len(shapes) == 1 else None


class _Tuner:
    """Each rewrite returns what stands for the only output of a node, or None to keep the node."""

    def __init__(self, uses: Counter[Var | None], has_one_thread: bool) -> None:
        self.g, self._uses, self._has_one_thread = Writer(), uses, has_one_thread
        self._rewrites: dict[str, Callable[..., Var | None]] = {
            **dict.fromkeys(_RESHAPES, self._reshape),
            **dict.fromkeys([*_ACTIVATIONS, "BatchNormalization"], self._activation),
            **dict.fromkeys(_BROADCASTING, self._with_scalars),
            "Add": self._sum,
            "Attention": self._attention,
            "Conv": self._convolution,
            "Elu": self._elu,
            "Gather": self._gather_columns,
            "GatherElements": self._gather,
            "Not": self._negation,
            "PRelu": self._prelu,
            "ReduceMin": self._least,
            "ScatterElements": self._scatter,
            "Transpose": self._transpose,
        }
        self._as_images: set[Var | None] = set()
        """The results of convolutions that were given a height of 1."""

    def rewrite(self, body: Body) -> None:
        nodes, body.nodes = body.nodes, []
        with self.g.inside(body):
            for node in nodes:
                for inner in node.attributes.values():
                    if isinstance(inner, Body):
                        self.rewrite(inner)
                self._add(node)

    def _add(self, node: OnnxNode) -> None:
        g, rewrite = self.g, self._rewrites.get(node.kind) if len(node.outputs) == 1 else None
        _infer_sizes(node)
        if (new := rewrite and rewrite(node, *node.inputs)) is None:
            g.body.nodes.append(node)
            g.makers.update(dict.fromkeys(node.outputs, node))
            return
        g.body.nodes.append(OnnxNode("Identity", [new], node.outputs, {}))
        if new in g.makers:
            g.makers[node.outputs[0]] = g.makers[new]

    def _source(self, x: Var | None, *kinds: str) -> Any:
        """Return the first input of the node that made `x`, if it is of one of these kinds."""
        made = None if x is None else self.g.makers.get(x)
        return (
            made.inputs[0] if made and made.kind in kinds and not _depends_on_checks(made) else None
        )

    def _reshaped(self, x: Var, sizes: list[int]) -> Var:
        while _fixed(x) != sizes and (source := self._source(x, *_RESHAPES)) is not None:
            x = source
        return x if _fixed(x) == sizes else self.g.reshape(x, sizes)

    def _reshape(self, node: OnnxNode, x: Var, *_: Var) -> Var | None:
        sizes = _fixed(node.outputs[0])
        return None if sizes is None or _depends_on_checks(node) else self._reshaped(x, sizes)

    def _transpose(self, node: OnnxNode, x: Var) -> Var | None:
        order, sizes = list(node.attributes["perm"]), _fixed(node.outputs[0])
        if (source := self._source(x, "Transpose")) is not None:
            x, order = source, [self.g.makers[x].attributes["perm"][at] for at in order]
        if order == sorted(order):
            return x
        moved = [at for at, size in zip(order, sizes or (), strict=False) if size != 1]
        if sizes and moved == sorted(moved) and x.constant is None:
            return self._reshaped(x, sizes)
        return None if source is None else self.g.op("Transpose", x, perm=order)

    def _activation(self, node: OnnxNode, x: Var, *options: Var | None) -> Var | None:
        """Put it before the reshaping of a layer's result, where it can be fused with the layer."""
        source = self._source(x, *_RESHAPES)
        is_image = source in self._as_images and self.g.makers[x].kind == "Squeeze"
        is_matrix = self._source(source, "Gemm") is not None and node.kind != "BatchNormalization"
        if self._uses[x] != 1 or not (is_image or is_matrix):
            return None
        (result,) = self.g.node(node.kind, [source, *options], [x.dtype], node.attributes)
        result.dims, made = source.dims, self.g.makers[x]
        self._as_images |= {result} if is_image else set()
        return self.g.node(made.kind, [result, *made.inputs[1:]], [x.dtype], made.attributes)[0]

    def _with_scalars(self, node: OnnxNode, *operands: Var) -> Var | None:
        """Beside a scalar, a tensor whose last size is 1 is computed in runs of one element."""
        g, dims = self.g, node.outputs[0].dims
        if not dims or dims[-1] != 1 or all(it == 1 for it in dims):
            return None
        if not any(it.dims in ((), (1,)) for it in operands):
            return None
        ones = [1] * len(dims)
        ranked = [g.reshape(it, ones) if it.dims in ((), (1,)) else it for it in operands]
        return g.node(node.kind, ranked, [node.outputs[0].dtype], node.attributes)[0]

    def _sum(self, node: OnnxNode, first: Var, second: Var) -> Var | None:
        biased = self._bias(node, first, second)
        return self._with_scalars(node, first, second) if biased is None else biased

    def _negation(self, node: OnnxNode, x: Var) -> Var | None:
        left = self._source(x, "GreaterOrEqual")
        if left is None or left.dtype is not DType.int64 or self._uses[x] != 1:
            return None
        return self.g.op("Less", *self.g.makers[x].inputs)

    def _least(self, node: OnnxNode, x: Var, *axes: Var | None) -> Var | None:
        """Indices are checked by their least, which repeating or reshaping does not change."""
        if any(it is not None for it in axes) or node.attributes != {"keepdims": 0}:
            return None
        given = x
        while (source := self._source(x, "Expand", *_RESHAPES)) is not None:
            if self.g.makers[x].kind == "Expand" and not _is_never_emptied(source, x):
                break
            x = source
        return None if x is given else self.g.op("ReduceMin", x, keepdims=0)

    def _bias(self, node: OnnxNode, product: Var, bias: Var) -> Var | None:
        """The runtime would keep each reshaping around its Gemm, and a transposed copy besides."""
        g, x = self.g, self._source(product, "MatMul")
        if x is None or self._uses[product] != 1 or x.dtype is not DType.float32:
            return None
        weight: Any = g.makers[product].inputs[1]
        is_turned = (stored := self._source(weight, "Transpose")) is not None
        stored = stored if is_turned else weight
        if stored.constant is None or stored.constant.ndim != 2:
            return None
        depth, width = stored.constant.T.shape if is_turned else stored.constant.shape
        if _fixed(bias) != [width] or (is_turned and g.makers[weight].attributes["perm"][0] == 0):
            return None
        if sizes := _fixed(x):
            rows = self._reshaped(x, [count := math.prod(sizes[:-1]), depth])
            result = g.op("Gemm", rows, stored, bias, transB=int(is_turned))
            result.dims = (count, width)
            return self._reshaped(result, [*sizes[:-1], width])
        if stored.constant.size < _LARGE_WEIGHT:
            return None
        result = g.op("Gemm", g.op("Reshape", x, [-1, depth]), stored, bias, transB=int(is_turned))
        shape = g.op("Concat", g.op("Shape", x, end=-1), [width], axis=0)
        return g.op("Reshape", result, shape, allowzero=1)

    def _attention(self, node: OnnxNode, *inputs: Any) -> Var | None:
        """With the heads side by side in the last dimension, nothing needs transposing."""
        g, joined = self.g, []
        for x in inputs[:3]:
            source = self._source(x, "Transpose")
            if source is None or list(g.makers[x].attributes["perm"]) != _HEADS_FIRST:
                return None
            if x.dims is None or not all(isinstance(it, int) for it in x.dims[1::2]):
                return None
            joined.append((source, x.dims[0], x.dims[2], x.dims[1] * x.dims[3]))
        heads = {"q_num_heads": inputs[0].dims[1], "kv_num_heads": inputs[1].dims[1]}
        operands = [self._with_joined_heads(*it) for it in joined]
        attributes = node.attributes | heads
        (result,) = g.node("Attention", [*operands, *inputs[3:]], [inputs[0].dtype], attributes)
        result = g.op("Reshape", result, [0, 0, heads["q_num_heads"], inputs[2].dims[3]])
        return g.op("Transpose", result, perm=_HEADS_FIRST)

    def _with_joined_heads(self, x: Var, *sizes: Any) -> Var:
        if all(isinstance(it, int) for it in sizes):
            return self._reshaped(x, list(sizes))
        source = self._source(x, "Reshape")
        is_same = source is not None and source.dims == sizes and None not in sizes
        return source if is_same else self.g.op("Reshape", x, [0, 0, sizes[-1]])

    def _convolution(self, node: OnnxNode, x: Var, weight: Var, *bias: Var | None) -> Var | None:
        """Only convolutions of two dimensions have kernels that work on blocks of channels."""
        g, array, options = self.g, weight.constant, dict(node.attributes)
        if array is None or array.ndim != 3 or x.dtype is not DType.float32 or array.shape[2] == 1:
            return None
        if array.shape[1] % 4 and array.shape[1] > 8:
            return None
        for name in options.keys() & {"strides", "dilations", "kernel_shape"}:
            options[name] = [1, *options[name]]
        if "pads" in options:
            options["pads"] = [0, options["pads"][0], 0, options["pads"][1]]
        image = self._source(x, "Squeeze")
        image = image if image in self._as_images else g.op("Unsqueeze", x, [2])
        result = g.op("Conv", image, g.constant(array[:, :, None], weight.name), *bias, **options)
        self._as_images.add(result)
        return g.op("Squeeze", result, [2])

    def _prelu(self, node: OnnxNode, x: Var, slope: Var) -> Var | None:
        """Its own kernel branches on each element, and is many times slower."""
        g, single = self.g, slope
        while (source := self._source(single, *_RESHAPES)) is not None:
            single = source
        if single.constant is not None and single.constant.size == 1:
            return g.op("LeakyRelu", x, alpha=float(single.constant.item()))
        return g.op("Add", g.op("Relu", x), g.op("Mul", g.op("Min", x, 0), slope))

    def _elu(self, node: OnnxNode, x: Var) -> Var | None:
        """Its own kernel is not vectorised, which outweighs four more nodes on a large tensor."""
        g, sizes, alpha = self.g, _fixed(x), node.attributes.get("alpha", 1.0)
        if sizes is not None and math.prod(sizes) < _MANY_ELEMENTS:
            return self._activation(node, x)
        below = g.op("Sub", g.op("Exp", g.op("Min", x, 0)), 1)
        return g.op("Add", g.op("Relu", x), below if alpha == 1 else g.op("Mul", below, alpha))

    def _whole_rows(self, node: OnnxNode, table: Var, positions: Var, rows: Var) -> Var | None:
        """Return one position for each row, if `positions` only repeats that along the row."""
        g, column = self.g, self._source(positions, "Expand")
        if (
            column is None
            or node.attributes["axis"]
            or None in (column.dims, table.dims, rows.dims)
        ):
            return None
        is_whole = table.shape[1:] == rows.shape[1:] and None not in table.shape[1:]
        if not is_whole or column.shape[1:] != [1] * (table.rank - 1) or not column.rank:
            return None
        count, column = column.shape[0], g.op("Reshape", column, [-1, 1])
        if count is not None and count == rows.shape[0]:
            return column
        return g.op("Expand", column, [g.size(positions if rows in node.outputs else rows, 0), 1])

    def _gather_columns(self, node: OnnxNode, table: Var, positions: Var) -> Var | None:
        """Gather makes a call for each run of elements that it copies, so it should get rows."""
        g, sizes, count = self.g, _fixed(table), _fixed(positions)
        if not sizes or not count or node.attributes.get("axis", 0) not in (-1, len(sizes) - 1):
            return None
        rows, width, taken = math.prod(sizes[:-1]), sizes[-1], math.prod(count)
        if rows < _FEWEST_TURNED_ROWS or 2 * taken < width or rows * taken < _MANY_ELEMENTS:
            return None
        columns = g.op("Transpose", self._reshaped(table, [rows, width]), perm=[1, 0])
        picked = g.op("Gather", columns, self._reshaped(positions, [taken]), axis=0)
        return g.reshape(g.op("Transpose", picked, perm=[1, 0]), [*sizes[:-1], *count])

    def _gather(self, node: OnnxNode, table: Var, positions: Var) -> Var | None:
        column = self._whole_rows(node, table, positions, node.outputs[0])
        return None if column is None else self.g.op("GatherND", table, column)

    def _scatter(self, node: OnnxNode, table: Var, positions: Var, rows: Var) -> Var | None:
        """ScatterND moves whole rows, but on several threads it loses terms at equal positions."""
        how = node.attributes.get("reduction")
        if not self._has_one_thread or table.dtype not in (DType.float32, DType.float64):
            return None
        column = self._whole_rows(node, table, positions, rows)
        if column is None:
            return None
        return self.g.op("ScatterND", table, column, rows, reduction=how)
