"""Follow what a pickle would name and call, without making any object that it asks for.

The reader stops at the first thing that it will not make, where `pickle` might go on. A trace
checks nothing, so it gets at least as far as `pickle`, and it keeps what it saw before any damage.
"""

from __future__ import annotations

import sys
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any, Self, TypeAlias

from ivalue import limits
from ivalue.errors import Attribute, FormatError, LimitError, brief, format_path, printable
from ivalue.formats.audit.danger import GETATTR
from ivalue.formats.pickle.machine import Machine
from ivalue.formats.pickle.opcode_arguments import parse_escaped, parse_quoted
from ivalue.storage.source import Source
from ivalue.values.foreign import MODULE_TABLES

Place: TypeAlias = "tuple[Place, Any] | tuple[()] | None"
"""The place of a container and a key in it; () at the top; None for what is not in the value."""

_LONGEST_NAME, _LONGEST_TEXT, _MOST_SHOWN, _LEVELS_SHOWN = 512, 300, 6, 3
_MOST_NAMES = 10_000
_MAKES_INSTANCE = ("copyreg._reconstructor", "copyreg.__newobj__")
_DENSE_TENSOR = "torch._utils._rebuild_tensor_v2"
_ARGS, _STATE = Attribute("args"), Attribute("state")


class Node:
    """A name, or with `arguments` a call of it."""

    __slots__ = ("arguments", "entries", "items", "name", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] | None = None) -> None:
        self.name, self.arguments = name, arguments
        self.state = self.items = self.entries = _NOTHING


_NOTHING: Any = ()


class _Memo(dict[int, Any]):
    """Takes any index, as Python's does, and answers as the list that the machine expects."""

    def append(self, value: Any) -> None:
        self[len(self)] = value

    def __iadd__(self, values: Iterable[Any]) -> Self:
        self.update(enumerate(values, len(self)))
        return self

    def __missing__(self, index: int) -> Any:
        raise IndexError


class _GapInMemoError(Exception):
    pass


class _TolerantMachine(Machine):
    def _frame(self) -> None:
        self._count(8)

    def _put(self, index: int, value: Any) -> None:
        if index > len(self._memo) and type(self._memo) is list:
            raise _GapInMemoError
        if index == len(self._memo):
            self._memo.append(value)
        else:
            self._memo[index] = value
            if type(self._memo) is not list:  # a run of tensors may now overwrite what it reads
                self._next_run = sys.maxsize

    def _push_long(self, width: int) -> None:
        self._push(int.from_bytes(self._sized(width)[:32], "little", signed=True))

    def _line(self, parse: Callable[[bytes], Any]) -> Any:
        line = super()._line(bytes)
        try:
            return parse(line)
        except ValueError:
            if parse in (parse_quoted, parse_escaped, bytes.decode):
                raise self._damaged("a line is no text") from None
            # C reads numbers that Python does not, such as 010.
            return int(line) if line.isdigit() and len(line) < 20 else 0


class Trace:
    """Stands in for the builder of the pickle at `start`. A dict holds its pairs by number."""

    def __init__(self, source: Source, start: int) -> None:
        try:
            self._run(source, start, [])  # a list is faster, and picklers leave no gaps
        except _GapInMemoError:
            self._run(source, start, _Memo())

    def _run(self, source: Source, start: int, memo: list[Any] | _Memo) -> None:
        self.memo, self.protocol = memo, 0
        self.names: dict[str, Node] = {}
        self.attributes: set[str] = set()
        """The names that `getattr` leads to."""
        self.calls: list[Node] = []
        self.blobs: list[bytes] = []
        self._encoded: dict[int, str] = {}
        self.roots: list[Any] = []
        self.end: int | None = None
        """Where the pickle stops, unless it is damaged."""
        machine = _TolerantMachine(source, start, self)  # type: ignore[arg-type]
        with suppress(FormatError, LimitError), limits.override(depth=100_000):
            self.roots.append(machine.run())
            self.end = machine.offset

    def _named(self, name: str) -> Node:
        if len(self.names) == _MOST_NAMES:
            raise LimitError("the pickle has too many names")
        name = _shortened(name)
        return self.names.get(name) or self.names.setdefault(name, Node(name))

    def find(self, module: Any, name: Any) -> Node:
        if Node not in (type(module), type(name)) and not type(module) is type(name) is str:
            raise FormatError("expected the name of a global")
        if type(module) is not str or type(name) is not str:
            # A call may make the text, so this may be any name.
            self.calls.append(made := Node(self._named(GETATTR).name, (module, name)))
            return made
        if self.protocol < 3:
            module, name = NAME_MAPPING.get(
                (module, name), (IMPORT_MAPPING.get(module, module), name)
            )
        return self._named(f"{_shortened(module)}.{_shortened(name)}".removeprefix("."))

    def call(self, callee: Any, arguments: Any, form: str = "call") -> Any:
        name = callee.name if type(callee) is Node else f"builtins.{type(callee).__name__}"
        arguments = arguments if type(arguments) is tuple else (arguments,)
        if name == _DENSE_TENSOR or (name == "collections.OrderedDict" and not arguments):
            return Node(name, _NOTHING)  # most calls are these, and they tell nothing
        if name == "_codecs.encode" and [type(part) for part in arguments[:3]] == [str, str]:
            if arguments[1] in ("latin1", "latin-1") and id(arguments[0]) not in self._encoded:
                self._encoded[id(arguments[0])] = arguments[0]
                return self.keep(arguments[0].encode("latin-1", "replace"))
        elif name == GETATTR and len(arguments) > 1 and type(arguments[1]) is str:
            owner = arguments[0]
            known = owner.name if type(owner) is Node else f"builtins.{type(owner).__name__}"
            found = self._named(f"{known}.{_shortened(arguments[1])}")
            self.attributes.add(found.name)
            if len(arguments) == 2:  # else the result may be the default
                return found
        elif name in _MAKES_INSTANCE and arguments and type(arguments[0]) is Node:
            first = 2 if name == _MAKES_INSTANCE[0] else 1
            name, arguments = arguments[0].name, arguments[first : first + _MOST_SHOWN + 1]
        self.calls.append(made := Node(name, arguments))
        return made

    def call_all(self, callees: Iterable[Any], calls: Iterable[Any]) -> list[Any]:
        return list(map(self.call, callees, calls))

    def new(self, cls: Any, arguments: Any, keywords: Any = None) -> Any:
        is_joined = keywords and type(arguments) is tuple
        return self.call(cls, (*arguments[:_MOST_SHOWN], keywords) if is_joined else arguments)

    def build(self, target: Any, state: Any) -> Any:
        if type(target) is Node:
            target.state = state if target.state is _NOTHING else (target.state, state)
        return target

    def extend(self, target: Any, items: list[Any]) -> None:
        if type(target) is Node:
            target.items = target = target.items or []
        if type(target) is list:
            target += items

    def assign(self, target: Any, items: list[Any]) -> Any:
        pairs = target
        if type(target) is Node:
            target.entries = pairs = target.entries or {}
        if type(pairs) is dict:
            pairs.update(enumerate(zip(items[::2], items[1::2], strict=False), len(pairs)))
        return target

    def add(self, target: Any, items: list[Any]) -> Any:
        target = [] if type(target) is set else target
        self.extend(target, items)
        return target

    def make_set(self, cls: type, items: list[Any]) -> Any:
        return items

    def keep(self, data: Any) -> Any:
        self.blobs.append(data)
        return data

    def decode_old_text(self, data: bytes) -> str | bytes:
        return data.decode() if data.isascii() else data

    def persistent(self, saved_id: Any) -> Any:
        """The old format wraps each class, with its source, in a persistent id."""
        is_class = type(saved_id) is tuple and len(saved_id) > 1 and saved_id[0] == "module"
        return saved_id[1] if is_class else None

    def paths_to(self, wanted: Collection[int]) -> dict[int, str | None]:
        """Find the first way to each object, by its id. It is None from a discarded call."""
        paths: dict[int, str | None] = {}
        seen, opened = set[int](), set[int]()
        waiting: list[tuple[Any, Place]] = [(call, None) for call in self.calls]
        waiting += [(root, ()) for root in self.roots]
        while waiting and len(paths) < len(wanted):
            node, place = waiting.pop()
            if id(node) in seen:
                continue
            seen.add(id(node))
            if id(node) in wanted:
                paths[id(node)] = _path_text(place)
            for keys, child in reversed(_children(node, opened, wanted)):
                below = place
                for key in keys if place is not None else ():
                    below = below, key
                waiting.append((child, below))
        return paths


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}...{name[-half:]}"


_CONTAINERS = frozenset((dict, list, tuple, bytes, bytearray))


def _pairs(node: Any) -> Collection[tuple[Any, Any]]:
    pairs = node.entries if type(node) is Node else node
    return pairs.values() if type(pairs) is dict else ()


def _nonempty_children(pairs: Iterable[tuple[Any, Any]], wanted: Collection[int]) -> list[Any]:
    """Keep the pairs whose second part may lead to something. Most of a module is empty tables."""
    return [
        (key, part)
        for key, part in pairs
        if (
            part.arguments or part.state or part.entries or part.items or id(part) in wanted
            if (cls := type(part)) is Node
            else cls in _CONTAINERS and part
        )
    ]


def _children(
    node: Any, opened: set[int], wanted: Collection[int]
) -> list[tuple[tuple[Any, ...], Any]]:
    """Return the steps to each part, as they are on the loaded value.

    `opened` has the states and tables that were listed already, since many objects may share one.
    """
    found: list[tuple[tuple[Any, ...], Any]] = []
    if pairs := _pairs(node):
        found += [((key,), child) for key, child in _nonempty_children(pairs, wanted)]
        found += _nonempty_children([((), key) for key, _ in pairs if type(key) is not str], wanted)
    items = node.items if type(node) is Node else node
    if items and type(items) in (list, tuple):
        found += [((at,), child) for at, child in _nonempty_children(enumerate(items), wanted)]
    if type(node) is not Node:
        return found
    if node.arguments:
        found.append(((_ARGS,), node.arguments))
    if type(state := node.state) is dict and id(state) not in opened:
        opened.add(id(state))
        for key, child in _nonempty_children(state.values(), wanted):
            if type(key) is str and key in MODULE_TABLES and id(child) not in opened:
                opened.add(id(child))
                for name, part in _nonempty_children(_pairs(child), wanted):
                    is_named = type(name) is str and name.isidentifier()
                    found.append(((Attribute(name) if is_named else name,), part))
            found.append(((Attribute(key) if type(key) is str else key,), child))
    if state is not _NOTHING:
        found.append(((_STATE,), state))
    return found


def _path_text(place: Place) -> str | None:
    keys = []
    while place:
        place, key = place
        keys.append(key)
    return None if place is None else format_path(reversed(keys))


def arguments_text(node: Node) -> str | None:
    """Spell the arguments of a call in bounded time and length."""
    if node.arguments is None:
        return None
    text = _listed(node.arguments, _LEVELS_SHOWN)
    return f"({text[:_LONGEST_TEXT]}{'...' * (len(text) > _LONGEST_TEXT)})"


def _listed(values: Iterable[Any], levels: int, separator: str = ", ") -> str:
    shown = list(islice(values, _MOST_SHOWN + 1))
    if not levels:
        return "..." * bool(shown)
    texts = [_text(value, levels - 1) for value in shown[:_MOST_SHOWN]]
    return separator.join(texts + ["..."] * (len(shown) > _MOST_SHOWN))


def _text(value: Any, levels: int) -> str:
    if type(value) is Node:
        called = "" if value.arguments is None else f"({_listed(value.arguments, levels)})"
        return printable(value.name[:_LONGEST_TEXT]) + called
    if type(value) is dict:
        pairs = [_listed(pair, levels, ": ") for pair in islice(value.values(), _MOST_SHOWN)]
        return "{" + ", ".join(pairs + ["..."] * (len(value) > _MOST_SHOWN)) + "}"
    if type(value) in (list, tuple):
        form = "[{}]" if type(value) is list else "({},)" if len(value) == 1 else "({})"
        return form.format(_listed(value, levels))
    if type(value) in (str, bytes):
        return printable(repr(value[:_LONGEST_TEXT])) + "..." * (len(value) > _LONGEST_TEXT)
    return brief(value)
