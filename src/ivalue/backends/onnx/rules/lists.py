"""Lists that a run builds or changes, and the operators that make or take lists of tensors."""

from __future__ import annotations

from typing import Any

from ivalue.backends.onnx.dtypes import has_kernel
from ivalue.backends.onnx.lists import (
    NUMBER_DTYPES,
    Items,
    item_at,
    list_length,
    list_var,
    sequence_op,
)
from ivalue.backends.onnx.rules.shapes import TO_THE_END, sliced
from ivalue.backends.onnx.table import AnyForm, Builtin, rule
from ivalue.backends.onnx.values import RunList, Unsupported, Var
from ivalue.backends.onnx.writer import Writer
from ivalue.types import model
from ivalue.types.dtypes import DType
from ivalue.types.model import ListType


def _as_var(g: Writer, items: Items, like: Any = None) -> Var:
    """Return a list as one value. `like` is one of its items."""
    if isinstance(items, Var):
        return items
    known = g.argument_types[0]
    if not items and isinstance(like, Var) and known.parts[0] not in NUMBER_DTYPES:
        known = ListType(model.TensorType(like.dtype))
    return list_var(g, items, known)


def _position(g: Writer, items: Items, at: Any) -> Any:
    if isinstance(at, int):
        return at if at >= 0 else list_length(g, items) + at
    return g.where(at < 0, at + list_length(g, items), at)


def _with_item(g: Writer, items: Var, item: Any, at: Any = None) -> Var:
    if not items.is_sequence:
        new = g.vector([item], items.dtype)
        if at is None:
            return g.op("Concat", items, new, axis=0)
        parts = sliced(g, items, 0, 0, at, 1), new, sliced(g, items, 0, at, TO_THE_END, 1)
        return g.op("Concat", *parts, axis=0)
    if not isinstance(item, Var):
        raise Unsupported("a list that only a run knows may hold numbers or real tensors")
    if items.is_guessed:
        items.dtype = item.dtype
    if item.dtype is not items.dtype:
        raise Unsupported("the tensors of a list that only a run knows must have one dtype")
    return sequence_op(g, "SequenceInsert", item.dtype, items, item, at)


def _without(g: Writer, items: Items, at: Any) -> Items:
    if isinstance(items, list) and isinstance(at, int) and -len(items) <= at < len(items):
        return [it for place, it in enumerate(items) if place != at % len(items)]
    var = _as_var(g, items)
    if var.is_sequence:
        return sequence_op(g, "SequenceErase", var.dtype, var, at)
    at = _position(g, var, at)
    parts = sliced(g, var, 0, 0, at, 1), sliced(g, var, 0, at + 1, TO_THE_END, 1)
    return g.op("Concat", *parts, axis=0)


@rule("__getitem__.t select.t")
def get_item(g: Writer, items: Items, at: Any) -> Any:
    is_plain = isinstance(items, list) and isinstance(at, int) and -len(items) <= at < len(items)
    return item_at(g, items if is_plain else _as_var(g, items), at)


@rule("append.t")
def append(g: Writer, target: RunList, item: Any) -> RunList:
    items = target.read()
    return target.write([*items, item] if isinstance(items, list) else _with_item(g, items, item))


@rule("insert.t")
def insert(g: Writer, target: RunList, at: Any, item: Any) -> None:
    items = target.read()
    if isinstance(items, list) and isinstance(at, int):
        target.write([*items[:at], item, *items[at:]])
    else:
        var = _as_var(g, items, item)
        at = g.op("Clip", g.var(_position(g, var, at)), 0, list_length(g, var))
        target.write(_with_item(g, var, item, at))


@rule("_set_item.t")
def set_item(g: Writer, target: RunList, at: Any, item: Any) -> RunList:
    items = target.read()
    at, rest = _position(g, items, at), _without(g, items, at)
    if isinstance(rest, list):
        return target.write([*rest[:at], item, *rest[at:]])
    return target.write(_with_item(g, rest, item, at))


@rule("pop.t")
def pop(g: Writer, target: RunList, at: Any) -> Any:
    item = get_item(g, target.read(), at)
    target.write(_without(g, target.read(), at))
    return item


def _picked(g: Writer, items: Var, positions: Var, start: Var | None = None) -> Var:
    """Return `start`, or an empty list, with the items at some positions after it."""
    start = list_var(g, [], None, items) if start is None else start
    if not items.is_sequence:
        return g.op("Concat", start, g.op("Gather", items, positions), axis=0)

    def step(index: Var, found: Var) -> list[Any]:
        return [True, _with_item(g, found, item_at(g, items, g.op("Gather", positions, index)))]

    return g.loop(g.op("Size", positions), True, [start], step)[0]


def _positions(g: Writer, items: Var) -> Var:
    return g.op("Range", 0, list_length(g, items), 1)


@rule("add.t")
def joined(g: Writer, first: Items, second: Items) -> Items | RunList:
    if isinstance(first, list) and isinstance(second, list):
        return first + second
    if isinstance(second, list):
        for item in second:
            first = _with_item(g, _as_var(g, first), item)
        return RunList(first)
    return RunList(_picked(g, second, _positions(g, second), list_var(g, first, None, second)))


@rule("add_.t extend.t")
def extend(g: Writer, target: RunList, more: Items) -> RunList:
    found = joined(g, target.read(), more)
    return target.write(found.content if isinstance(found, RunList) else found)


@rule("slice.t")
def slice_of(g: Writer, items: Items, start: Any, end: Any, step: Any) -> Any:
    if isinstance(items, list) and not any(isinstance(it, Var) for it in (start, end, step)):
        return items[start:end:step]
    var, ends = _as_var(g, items), (0, TO_THE_END) if step > 0 else (-1, -TO_THE_END)
    start, end = (default if it is None else it for it, default in zip((start, end), ends))  # noqa: B905
    return RunList(_picked(g, var, sliced(g, _positions(g, var), 0, start, end, step)))


@rule("reverse.t")
def reverse(g: Writer, target: RunList) -> None:
    found = slice_of(g, target.read(), None, None, -1)
    target.write(found.content if isinstance(found, RunList) else found)


@rule("mul.left_t")
def repeated(g: Writer, items: Items, count: Any) -> Any:
    if isinstance(items, list) and isinstance(count, int):
        return items * count
    var = _as_var(g, items)
    return RunList(_picked(g, var, g.op("Tile", _positions(g, var), [g.op("Max", count, 0)])))


@rule("eq.int_list")
def are_equal(g: Writer, first: Items, second: Items) -> Var:
    x, y = map(g.var, (first, second))
    # With its length in front and the other behind, each is as long as the other.
    left, right = (g.op("Concat", g.op("Shape", a), a, b, axis=0) for a, b in ((x, y), (y, x)))
    return g.op("ReduceMin", g.cast(left.eq(right), DType.int32), keepdims=0).eq(1)


def _count(g: Writer, flags: Var) -> Var:
    return g.op("ReduceSum", g.cast(flags, DType.int64), keepdims=0)


def _sorted(g: Writer, items: Items, is_reversed: bool = False) -> Var:
    var = _as_var(g, items)
    return g.ops("TopK", 2, var, g.op("Shape", var), largest=int(bool(is_reversed)))[0]


rule("ne.int_list")(lambda g, first, second: ~are_equal(g, first, second))
rule("len.t len.any")(list_length)
rule("list.t copy.t")(lambda g, items: items if isinstance(items, list) else RunList(items))
rule("Delete.t")(lambda g, target, at: target.write(_without(g, target.read(), at)))
rule("clear.t")(lambda g, target: target.write([]))
rule("sum.int sum.float")(lambda g, items: g.op("ReduceSum", _as_var(g, items), keepdims=0))
rule("__contains__.int_list")(lambda g, items, it: _count(g, _as_var(g, items).eq(it)) > 0)
rule("sum.bool")(lambda g, items: _count(g, _as_var(g, items)))
rule("sorted.int")(lambda g, items: RunList(_sorted(g, items)))
rule("sort.int")(
    lambda g, target, is_reversed: target.write(_sorted(g, target.read(), is_reversed))
)
rule("any.bool")(lambda g, items: _count(g, _as_var(g, items)) > 0)
rule("all.bool")(lambda g, items: _count(g, ~_as_var(g, items)).eq(0))
rule("Size", of=Builtin)(lambda g, items: items if isinstance(items, list) else RunList(items))


# Tensors from lists, and lists from tensors


def _concatenated(new_axis: int, g: Writer, items: Items, dim: int) -> Var:
    if isinstance(items, list) and len({it.dtype for it in items}) == 1:
        parts = [g.op("Unsqueeze", it, [dim]) for it in items] if new_axis else items
        return g.op("Concat", *parts, axis=int(dim))
    var, attributes = _as_var(g, items), {"axis": int(dim), "new_axis": new_axis}
    return g.node("ConcatFromSequence", [var], [var.dtype], attributes)[0]


rule("cat concat concatenate", of=AnyForm)(lambda *it: _concatenated(0, *it))
rule("stack", of=AnyForm)(lambda *it: _concatenated(1, *it))


def _item_rank(g: Writer) -> int:
    if (shape := getattr(g.argument_types[0].parts[0], "shape", None)) is None:
        raise Unsupported("the rank of the tensors is not known before the run")
    return len(shape)


def _stacked_along(g: Writer, items: Items, dim: int, rank: int) -> Var:
    """Join along `dim`, which tensors of a lower `rank` are given."""
    if _item_rank(g) < rank - 1:
        raise Unsupported(f"the tensors have fewer than {rank - 1} dimensions")
    return _concatenated(int(_item_rank(g) < rank), g, items, dim)


rule("vstack row_stack", of=AnyForm)(lambda g, items: _stacked_along(g, items, 0, 2))
rule("hstack", of=AnyForm)(lambda g, items: _stacked_along(g, items, int(_item_rank(g) > 1), 1))
rule("column_stack", of=AnyForm)(lambda g, items: _stacked_along(g, items, 1, 2))
rule("dstack", of=AnyForm)(lambda g, items: _stacked_along(g, items, 2, 3))


@rule("pad_sequence", of=AnyForm)
def pad_sequence(g: Writer, items: Items, batch_first: bool, value: Any, side: str) -> Var:
    var = _as_var(g, items)
    count = list_length(g, var)

    def length(at: Var) -> Var:
        return g.op("Gather", g.op("Shape", item_at(g, var, at)), 0)

    (most,) = g.loop(count, True, [0], lambda at, most: [True, g.op("Max", most, length(at))])

    def step(at: Var, padded: Var) -> list[Any]:
        ends = [0, most - length(at)][:: 1 if side == "right" else -1]
        item = g.op("Pad", item_at(g, var, at), ends, g.cast(value, var.dtype), [0])
        return [True, _with_item(g, padded, item)]

    (padded,) = g.loop(count, True, [list_var(g, [], None, var)], step)
    return _concatenated(1, g, padded, 0 if batch_first else 1)


def _parts(g: Writer, x: Var, sizes: Any, dim: int) -> RunList:
    if not has_kernel("SplitToSequence", x.dtype):
        raise Unsupported(f"ONNX Runtime cannot split {x.dtype.name} into a varying count of parts")
    keeps = int(sizes is not None)
    return RunList(sequence_op(g, "SplitToSequence", x.dtype, x, sizes, axis=dim, keepdims=keeps))


rule("unbind.int", of=AnyForm)(lambda g, x, dim: _parts(g, x, None, dim))
rule("split split_with_sizes unsafe_split", of=AnyForm)(_parts)
rule("chunk unsafe_chunk", of=AnyForm)(
    lambda g, x, count, dim: _parts(g, x, (g.size(x, dim) + count - 1) // count, dim)
)


@rule("tensor as_tensor", of=AnyForm)
def from_numbers(g: Writer, items: Items, code: int | None, *_: object) -> Var:
    var = _as_var(g, items)
    default = DType.float32 if var.dtype is DType.float64 else var.dtype
    return g.cast(var, default if code is None else DType(code))
