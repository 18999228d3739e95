"""TorchScript's built-ins on lists and dicts. A dict with tensors as keys is an IdentityDict."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ivalue.errors import OperatorError, brief
from ivalue.kernels.builtins.numbers import builtin, wrap_int64
from ivalue.operators.kernel_table import Function
from ivalue.tensors.basics import is_tensor
from ivalue.types.kinds import Kind
from ivalue.values.equality import payloads_equal
from ivalue.values.identity_dict import IdentityDict
from ivalue.values.objects import Object


def _each(template: str, words: str) -> str:
    return " ".join(template.format(word) for word in words.split())


_KEYS = "str int bool float complex Tensor"
_DICTS = _each("Dict_{}", _KEYS)
_ITEMS = "int float bool Tensor str"

builtin("len", f"t any {_DICTS}")(len)
builtin("__getitem__", f"t {_DICTS}")(operator.getitem)
builtin("select", "t")(operator.getitem)
builtin("Delete", f"t {_DICTS}")(operator.delitem)
builtin("clear", f"t {_KEYS}")(lambda container: container.clear())
builtin("add", "t")(operator.add)
builtin("add_", "t")(operator.iadd)
builtin("mul", "left_t right_")(operator.mul)
builtin("mul_", "t")(operator.imul)
builtin("list", "t")(list)
builtin("copy", "t")(list)
builtin("Size")(list)
builtin("insert", "t")(list.insert)
builtin("extend", "t")(list.extend)
builtin("reverse", "t")(list.reverse)
builtin("pop", "t")(list.pop)
builtin("slice", "t")(lambda items, start, end, step: items[start:end:step])
builtin("prim::rangelist")(lambda count: list(range(count)))
builtin("any", "str int float bool")(any)
builtin("all", "int float bool")(all)
builtin("sum", "int bool")(lambda numbers: wrap_int64(sum(numbers)))
builtin("sum", "float")(lambda numbers: sum(numbers, 0.0))
builtin("sum", "complex")(lambda numbers: sum(numbers, 0j))
builtin("prim::min", "int_list float_list bool_list self_int self_float self_bool")(min)
builtin("prim::max", "int_list float_list bool_list self_int self_float self_bool")(max)


@builtin("append", "t")
def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


@builtin("_set_item", "t")
def _set_list_item(items: list[Any], index: int, item: Any) -> list[Any]:
    items[index] = item
    return items


def _equal(left: Any, right: Any) -> bool:
    """Compare two items by value alone, where Python's containers would try identity first."""
    return payloads_equal(Kind.TENSOR, left, right) if is_tensor(left) else bool(left == right)


@builtin("eq", _each("{}_list", _ITEMS))
def _lists_equal(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and (left is right or all(map(_equal, left, right)))


@builtin("index", _each("list_{}", _ITEMS))
def _index(items: list[Any], wanted: Any) -> int:
    for at, item in enumerate(items):
        if _equal(item, wanted):
            return at
    raise OperatorError(f"{brief(wanted)} is not in the list")


@builtin("remove", _ITEMS)
def _remove(items: list[Any], wanted: Any) -> None:
    del items[_index(items, wanted)]


builtin("ne", _each("{}_list", _ITEMS))(lambda left, right: not _lists_equal(left, right))
builtin("count", _ITEMS)(lambda items, wanted: sum(_equal(item, wanted) for item in items))
builtin("__contains__", f"int_list str_list {_KEYS}")(operator.contains)
builtin("__contains__", "float_list")(lambda items, wanted: wanted == wanted and wanted in items)


def _sort_key(item: Any) -> Any:
    if isinstance(item, tuple):
        return tuple(map(_sort_key, item))
    if isinstance(item, Object):
        return item._sort_key()
    return item.item() if is_tensor(item) else item


@builtin("sort", f"{_ITEMS} any")
def _sort(items: list[Any], reverse: bool) -> None:
    items.sort(key=_sort_key, reverse=reverse)


builtin("sorted", f"{_ITEMS} any")(lambda items: sorted(items, key=_sort_key))


@builtin("_infer_size")
@builtin("broadcast_shapes")
def _broadcast_shapes(left: list[int], right: list[int]) -> list[int]:
    return list(np.broadcast_shapes(left, right))


builtin("_size_if_not_equal")(lambda size, other: None if size == other else size)

_PLAIN_KEYS = _KEYS.removesuffix(" Tensor")
builtin("dict", f"- {_PLAIN_KEYS} {_each('Dict_{}', _PLAIN_KEYS)}")(dict)
builtin("dict", "Tensor Dict_Tensor")(IdentityDict)
builtin("copy", _each("Dict_{}", _PLAIN_KEYS))(dict)
builtin("copy", "Dict_Tensor")(IdentityDict)
builtin("_set_item", _KEYS)(operator.setitem)
builtin("keys", _KEYS)(list)
builtin("values", _KEYS)(lambda entries: list(entries.values()))
builtin("items", _KEYS)(lambda entries: list(entries.items()))


def _method(name: str) -> Function:
    return lambda entries, *arguments: getattr(entries, name)(*arguments)


builtin("get", f"{_KEYS} {_each('default_{}', _KEYS)}")(_method("get"))
builtin("pop", f"{_DICTS} {_each('Dict_default_{}', _KEYS)}")(_method("pop"))
builtin("setdefault", _KEYS)(_method("setdefault"))
builtin("update", _KEYS)(_method("update"))


@builtin("popitem", _KEYS)
def _pop_first(entries: Any) -> tuple[Any, Any]:
    """Torch pops the oldest entry, where Python pops the newest."""
    if not entries:
        raise OperatorError("popitem(): the dictionary is empty")
    key = next(iter(entries))
    return key, entries.pop(key)
