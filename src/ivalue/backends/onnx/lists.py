"""Lists in an ONNX graph: a sequence holds tensors, and a vector holds numbers."""

from __future__ import annotations

from typing import Any

from ivalue.backends.onnx.dtypes import element_type, signature
from ivalue.backends.onnx.values import Unsupported, Var
from ivalue.backends.onnx.writer import Writer
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import TensorType, Type

NUMBER_DTYPES: dict[Type, DType] = {
    model.INT: DType.int64,
    model.FLOAT: DType.float64,
    model.BOOL: DType.bool,
}
Items = Var | list[Any]


def sequence_op(g: Writer, kind: str, dtype: DType, /, *inputs: Any, **attributes: Any) -> Var:
    """Add a node that gives a sequence."""
    if dtype not in signature("SequenceAt").choices["T"]:
        raise Unsupported(f"ONNX has no sequences of {dtype.name}")
    operands = [None if it is None else g.var(it) for it in inputs]
    (result,) = g.node(kind, operands, [dtype], attributes)
    result.is_sequence = True
    return result


def list_var(g: Writer, items: Items, type: Type | None, like: Var | None = None) -> Var:
    """Return a list as one value. `like` is another list of its kind."""
    if isinstance(items, Var):
        return items
    item = type.parts[0] if type is not None and type.parts else None
    if item in NUMBER_DTYPES:
        return g.vector(items, NUMBER_DTYPES[item])
    if like is not None and not like.is_sequence:
        return g.vector(items, like.dtype)
    if not all(isinstance(it, Var) for it in items) or (
        like is None and not isinstance(item, TensorType)
    ):
        raise Unsupported("a list that only a run knows may hold numbers or real tensors")
    if len({it.dtype for it in items}) > 1:
        raise Unsupported("the tensors of a list that only a run knows must have one dtype")
    if items:
        return sequence_op(g, "SequenceConstruct", items[0].dtype, *items)
    dtype = like.dtype if like is not None else getattr(item, "dtype", None) or DType.float32
    return sequence_op(g, "SequenceEmpty", dtype, dtype=element_type(dtype))


def list_length(g: Writer, items: Items) -> Any:
    if isinstance(items, list):
        return len(items)
    length = g.op("SequenceLength", items) if items.is_sequence else g.op("Size", items)
    length.is_nonnegative = True
    return length


def item_at(g: Writer, items: Items, at: Any) -> Any:
    if isinstance(items, list):
        return items[at]
    if items.is_sequence:
        return g.node("SequenceAt", [items, g.var(at)], [items.dtype], {})[0]
    return g.op("Gather", items, at)
