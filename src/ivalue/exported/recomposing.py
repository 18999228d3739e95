"""Put back attention and linear layers where `run_decompositions` has spelled them out.

Spelled out, attention makes seven passes over all the scores, where the operator holds one tile of
them, and a linear layer cannot prepare its weight. The call takes the place of the last node, so
the program must write no tensor.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from ivalue.exported.arguments import names_in, names_read, retargeted
from ivalue.formats.pt2.fields import Json

_ATEN = "torch.ops.aten."
_PRODUCTS = {f"{_ATEN}{name}.default" for name in ("addmm", "mm", "bmm")}
_ENDS = {f"{_ATEN}{name}.default" for name in ("addmm", "mm", "view")}


class _NoMatchError(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _NoMatchError


def _name(tensor: Json) -> str:
    _require("as_tensor" in tensor)
    name: str = tensor["as_tensor"]["name"]
    return name


def _number(argument: Json) -> float:
    _require(argument.keys() & {"as_float", "as_int"})
    return float(*argument.values())


def recomposed(graph: Json) -> Json:
    """Return a graph with one call for each layer, and without the nodes that this replaces."""
    if not any(node["target"] in _PRODUCTS for node in graph["nodes"]):
        return graph
    makers = {name: node for node in graph["nodes"] for name in names_in(node["outputs"])}
    nodes: list[Json] = []
    replaced: set[str] = set()
    for node in graph["nodes"]:
        calls = [node]
        for layer in (_Match.attention, _Match.linear) if node["target"] in _ENDS else ():
            with suppress(_NoMatchError):
                calls = layer(match := _Match(makers, graph["tensor_values"]), node)
                replaced |= match.seen
        nodes += calls
    kept, used = [], names_in(graph["outputs"])
    for node in reversed(nodes):
        made = names_in(node["outputs"])
        if made & used or not made & replaced:
            kept.append(node)
            used |= names_read([node])
    return graph | {"nodes": kept[::-1]}


class _Match:
    """Walks back from a result. Each method raises _NoMatchError where the graph is another."""

    def __init__(self, makers: dict[str, Json], layouts: Json) -> None:
        self._makers, self._layouts = makers, layouts
        self.seen: set[str] = set()

    def _is_from(self, tensor: Json, overload: str) -> bool:
        return bool(self._makers.get(_name(tensor), {}).get("target") == _ATEN + overload)

    def _inputs(self, tensor: Json, overload: str, count: int = 0) -> list[Json]:
        """Return the arguments of the call that made a tensor. A `count` says how many it has."""
        _require(self._is_from(tensor, overload))
        self.seen.add(_name(tensor))
        node = self._makers[_name(tensor)]
        _require(count in (0, len(node["inputs"])))
        return [each["arg"] for each in node["inputs"]]

    def _shape(self, tensor: Json) -> list[Any]:
        sizes = self._layouts[_name(tensor)]["sizes"]
        return [it["as_expr"]["expr_str"] if "as_expr" in it else it["as_int"] for it in sizes]

    def _matrices(self, tensor: Json) -> Json:
        """Return the tensor that a view makes other stacks of, with the same matrices."""
        source = self._inputs(tensor, "view.default", 2)[0]
        _require(self._shape(source)[-2:] == self._shape(tensor)[-2:])
        return source

    def _factors(self, product: Json) -> list[Json]:
        """Return the operands of a `matmul` that broadcasts neither."""
        factors = []
        for factor in map(self._matrices, self._inputs(self._matrices(product), "bmm.default", 2)):
            shape = self._shape(factor)
            for overload in "clone.default", "expand.default":
                if self._is_from(factor, overload):
                    factor = self._inputs(factor, overload)[0]
            _require(self._shape(factor) == shape and shape[:-2] == self._shape(product)[:-2])
            factors.append(factor)
        return factors

    def _scores(self, weights: Json) -> Json:
        """Return the input of a softmax that gives zeros for a row which is masked throughout."""
        is_masked, zeros, softmax = self._inputs(weights, "where.self", 3)
        scores, dim, _ = self._inputs(softmax, "_softmax.default", 3)
        (has_any,) = self._inputs(is_masked, "logical_not.default", 1)
        is_seen, other_dim, keeps = self._inputs(has_any, "any.dim", 3)
        (is_hidden,) = self._inputs(is_seen, "logical_not.default", 1)
        compared, least = self._inputs(is_hidden, "eq.Scalar", 2)
        _require(compared == scores and _number(least) == -math.inf and keeps == {"as_bool": True})
        _require(_number(dim) == _number(other_dim) == -1)
        _require(_number(self._inputs(zeros, "full_like.default")[1]) == 0)
        return scores

    def attention(self, node: Json) -> list[Json]:
        """Return the nodes that give the result of `node`, if that is an attention's."""
        (result,) = node["outputs"]
        weights, value = self._factors(result)
        product = scores = self._scores(weights)
        masks = {}
        if self._is_from(scores, "add.Tensor"):
            product, masks["attn_mask"] = self._inputs(scores, "add.Tensor", 2)
        (query, scale), (columns, other_scale) = (
            self._inputs(factor, "mul.Scalar", 2) for factor in self._factors(product)
        )
        tensors = query, columns, value, *masks.values()
        _require(self._shape(product) == self._shape(scores) == self._shape(weights))
        _require(len({self._layouts[_name(it)]["dtype"] for it in (*tensors, result)}) == 1)
        _require(all(len(self._shape(it)) > 1 for it in tensors))
        key = {"as_tensor": {"name": f"{_name(result)}_key"}}
        _require(_name(key) not in self._layouts)
        swap = {"self": columns, "dim0": {"as_int": -2}, "dim1": {"as_int": -1}}
        named = {"query": query, "key": key, "value": value, **masks}
        named["scale"] = {"as_float": _number(scale) * _number(other_scale)}
        return [
            retargeted(node, _ATEN + "transpose.int", swap) | {"outputs": [key]},
            retargeted(node, _ATEN + "scaled_dot_product_attention.default", named),
        ]

    def linear(self, node: Json) -> list[Json]:
        """Return the node that gives the result of `node`, if that is a linear layer's."""
        product = result = node["outputs"][0]
        if is_folded := self._is_from(result, "view.default"):
            product = self._inputs(result, "view.default", 2)[0]
        named = {}
        if self._is_from(product, "addmm.default"):
            named["bias"], rows, columns = self._inputs(product, "addmm.default", 3)
            _require(self._shape(named["bias"]) == self._shape(product)[1:])
        else:
            rows, columns = self._inputs(product, "mm.default", 2)
        weight, order = self._inputs(columns, "permute.default", 2)
        _require(order == {"as_ints": [1, 0]})
        if is_folded:
            rows = self._inputs(rows, "view.default", 2)[0]
        shape, (outputs, inputs) = self._shape(result), self._shape(weight)
        _require(shape[-1:] == [outputs] and self._shape(rows) == [*shape[:-1], inputs])
        named |= {"input": rows, "weight": weight}
        return [retargeted(node, _ATEN + "linear.default", named)]
