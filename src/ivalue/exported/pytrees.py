"""How the tensors of a graph are nested in the arguments and the result of a call (pytrees)."""

from __future__ import annotations

import json
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.errors import BindError, FormatError, brief, describe
from ivalue.formats.pt2.fields import Json, expect
from ivalue.types import model
from ivalue.types.model import DictType, ListType, TupleType, Type
from ivalue.values.foreign import Foreign
from ivalue.values.objects import named_tuple_class

_IMMUTABLE = "torch.fx.immutable_collections.immutable_"
_SEQUENCES: dict[str, Callable[..., Any]] = {
    "builtins.tuple": tuple,
    "torch.Size": tuple,
    "builtins.list": list,
    _IMMUTABLE + "list": list,
    "collections.deque": deque,
}
_MAPPINGS: dict[str, Callable[..., Any]] = {
    "builtins.dict": dict,
    _IMMUTABLE + "dict": dict,
    "collections.defaultdict": dict,
    "collections.OrderedDict": OrderedDict,
}
_NAMED_TUPLE = "collections.namedtuple"


class Fields(dict[str, Any]):
    """A result whose class the program only names, such as a dataclass or a model's output.

    Its fields read by key, by attribute or by position.
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self or name.startswith("_"):
            raise AttributeError(f"the result has no field {brief(name)}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


class Tree(NamedTuple):
    """A container of the class that `kind` names, or a leaf where that is empty."""

    kind: str = ""
    children: tuple[Tree, ...] = ()
    keys: tuple[Any, ...] | None = None
    """The keys or field names of the children, if they have any."""
    absent: tuple[str, ...] = ()
    """The fields of a dataclass that were None, and so are no children."""

    @property
    def steps(self) -> tuple[Any, ...]:
        return tuple(range(len(self.children))) if self.keys is None else self.keys

    def paths(self) -> Iterator[tuple[Any, ...]]:
        """Yield the way to each leaf, in the graph's order."""
        if not self.kind:
            yield ()
        for step, child in zip(self.steps, self.children, strict=True):
            yield from ((step, *rest) for rest in child.paths())

    def flatten(self, value: Any, leaves: list[Any]) -> None:
        """Append the leaves of `value`, which must be nested in this way."""
        if not self.kind:
            leaves.append(value)
            return
        for step, child, item in zip(self.steps, self.children, self._items(value), strict=True):
            try:
                child.flatten(item, leaves)
            except BindError as error:
                raise error.at(step) from None

    def _items(self, value: Any) -> Any:
        keys, count = self.keys, len(self.children)
        if isinstance(value, Foreign) and value.state is None and len(value.args) == count:
            value = value.args  # a named tuple among the saved examples
        is_sequence = isinstance(value, tuple | list | deque)
        if keys is None or (is_sequence and self.kind.startswith(_NAMED_TUPLE)):
            if not is_sequence or len(value) != count:
                came = f"{len(value)}" if is_sequence else describe(value)
                raise BindError(f"expected a sequence of {count} item(s), got {came}")
            if keys is not None and (fields := getattr(value, "_fields", keys)) != keys:
                raise BindError(f"expected the fields {brief(list(keys))}, got {brief(fields)}")
            return value
        is_mapping = isinstance(value, Mapping)
        for name in self.absent:
            if (held := value.get(name) if is_mapping else getattr(value, name, None)) is not None:
                raise BindError(f"expected None (fixed at export), got {describe(held)}").at(name)
        if is_mapping:
            if value.keys() - self.absent != set(keys):
                raise BindError(f"expected the keys {brief(list(keys))}, got {brief(list(value))}")
            return [value[key] for key in keys]
        if self.kind in _MAPPINGS or not all(hasattr(value, key) for key in keys):
            raise BindError(f"expected the fields {brief(list(keys))}, got {describe(value)}")
        return [getattr(value, key) for key in keys]

    def build(self, leaves: Iterator[Any]) -> Any:
        """Return the value that has the next of `leaves` nested in this way."""
        if not self.kind:
            return next(leaves)
        items = [child.build(leaves) for child in self.children]
        if self.keys is None:
            return _SEQUENCES.get(self.kind, tuple)(items)
        if self.kind.startswith(_NAMED_TUPLE):
            return named_tuple_class(self.kind.partition(" ")[2], self.keys)(*items)
        entries = dict(zip(self.keys, items, strict=True)) | dict.fromkeys(self.absent)
        return _MAPPINGS.get(self.kind, Fields)(entries)

    def type(self, leaves: Iterator[Type]) -> Type:
        """Return the nearest type of TorchScript, given those of the leaves."""
        if not self.kind:
            return next(leaves)
        items = [child.type(leaves) for child in self.children]
        common = items[0] if len(set(items)) == 1 else model.ANY
        if self.keys is not None and not self.kind.startswith(_NAMED_TUPLE):
            is_numbered = bool(self.keys) and all(type(key) is int for key in self.keys)
            return DictType(model.INT if is_numbered else model.STR, common)
        is_list = _SEQUENCES.get(self.kind) is list and common is not model.ANY
        return ListType(common) if is_list else TupleType(items)


def parse_tree(text: str, named_tuples: Json) -> Tree:
    """Return the tree that a JSON text describes. No class that it names is looked for."""
    protocol, root = json.loads(text)
    if protocol != 1:
        raise FormatError(f"expected version 1 of the nesting of arguments, got {brief(protocol)}")

    def tree(node: Json, depth: int) -> Tree:
        limits.current().check("type_depth", depth, "the nesting of arguments and results")
        if node["type"] is None:
            return Tree()
        children = tuple([tree(child, depth + 1) for child in node["children_spec"]])
        kind, keys, *absent = _keys(expect(node["type"], str), node["context"], named_tuples)
        if keys is None or len(set(keys)) != len(children):
            if kind in _MAPPINGS:
                raise FormatError(f"a dict has {len(children)} values for the keys {brief(keys)}")
            return Tree(kind, children)
        return Tree(kind, children, tuple(keys), tuple(absent))

    return tree(root, 0)


def _keys(kind: str, context: Any, named_tuples: Json) -> tuple[Any, ...]:
    """Return the kind (for a named tuple with its name), the keys, and each absent field."""
    if kind == _NAMED_TUPLE:
        if isinstance(context, dict):  # before torch 2.3
            return f"{kind} {context['class_name']}", _names(context["fields"])
        return f"{kind} {context}", _names(named_tuples.get(context, {}).get("field_names"))
    if kind in _SEQUENCES:
        return kind, None
    if kind == "collections.defaultdict":
        return kind, list(map(_key, context["dict_context"]))
    try:
        context = json.loads(context) if isinstance(context, str) else context
    except ValueError:  # a class may write its context in any way
        context = None
    if kind in _MAPPINGS:
        return kind, list(map(_key, context))
    match context:
        case [list(fields), list(absent)]:  # of a dataclass
            return kind, _names(fields), *(_names(absent) or ())
    return kind, _names(context)


def _names(listed: Any) -> list[str] | None:
    return listed if type(listed) is list and all(type(it) is str for it in listed) else None


def _key(key: Any) -> Any:
    if isinstance(key, dict):  # a member of an enum, which is known by its name
        return expect(key["name"], str)
    return tuple(map(_key, key)) if isinstance(key, list) else key
