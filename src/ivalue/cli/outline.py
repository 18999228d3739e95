"""A loaded value as rows of plain facts, parents first, for `inspect` to print."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ivalue.errors import brief
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.info import tensor_info
from ivalue.tensors.records import UNDEFINED, SparseTensor, TensorRecord
from ivalue.tensors.storage import Storage
from ivalue.values.flattening import state_entries, step_text
from ivalue.values.foreign import Foreign, attributes_of, is_module
from ivalue.values.identity_dict import DICTS
from ivalue.values.objects import Object
from ivalue.values.structure import children
from ivalue.values.walker import ATOMS, SAME_PLACE, Visit, Walker

Row = dict[str, Any]
_Entry = tuple[Any, Any]

_SEQUENCES = (list, tuple, set, frozenset, deque)
_NUMBERS = re.compile(r"\d+")
_LONG_RUN, _SHOWN_OF_A_RUN, _MOST_SHOWN, _SHOWN_INLINE = 8, 2, 400, 8
_SHORT_TEXT, _LONGEST_PATH = 100, 500


def tensor_bytes(tensor: Any) -> int:
    parts = tensor.parts if isinstance(tensor, TensorRecord) else [tensor]
    return sum(part.nbytes for part in parts)


def _tensor_facts(tensor: Any) -> Row:
    info = tensor_info(tensor)
    kind = "Parameter" if info.is_parameter else "ndarray" if info.is_numpy_array else "Tensor"
    facts = {
        "type": info.subclass
        or (type(tensor).__name__ if isinstance(tensor, TensorRecord) else kind),
        "dtype": dtype_of(tensor).name,
        "shape": list(tensor.shape),
        "device": str(info.device),
        "bytes": tensor_bytes(tensor),
        "requires_grad": info.requires_grad,
    }
    return facts | {"layout": tensor.layout.name} if isinstance(tensor, SparseTensor) else facts


def _type_name(value: Any) -> str:
    if isinstance(value, Foreign):
        return "class or function" if value.pickle_form == "global" else value.name[:200]
    if isinstance(value, Object):
        return value._class_type.name[:200]
    return "None" if value is None else type(value).__name__


def _content(value: Any) -> tuple[Any, list[_Entry] | None]:
    """Look through wrappers. Return what they stand for, and its entries if it is no leaf."""
    for _ in range(_LONG_RUN):
        if isinstance(value, Foreign) and is_module(attributes := attributes_of(value)):
            public = [entry for entry in attributes.items() if not str(entry[0]).startswith("_")]
            return value, [*(state_entries(value) or ()), *public]
        if isinstance(value, _SEQUENCES) and ATOMS.issuperset(map(type, value)):
            return value, None
        entries = children(value)
        if entries is None:
            return value, None
        entries = list(entries)
        if len(entries) != 1 or entries[0][0] is not SAME_PLACE:
            return value, entries
        value = entries[0][1]
    return value, []


def _likeness(key: Any, value: Any) -> tuple[Any, ...]:
    """What the members of one run have in common: all but the numbers in their names."""
    name = _NUMBERS.sub("#", key[:_SHORT_TEXT]) if isinstance(key, str) else None
    if type(value) is np.ndarray:
        return name, value.dtype, value.shape
    return name, value.name if type(value) is Foreign else type(value)


def _folded(entries: list[_Entry]) -> Iterator[tuple[int, _Entry] | list[_Entry]]:
    """Yield each entry to show with its position, and each stretch to hide as a list."""
    likenesses = [_likeness(*entry) for entry in entries]
    totals, met, shown = Counter(likenesses), Counter[Any](), 0
    hidden: list[_Entry] = []
    for position, (entry, likeness) in enumerate(zip(entries, likenesses, strict=True)):
        met[likeness] += 1
        if shown >= _MOST_SHOWN or (
            totals[likeness] > _LONG_RUN and met[likeness] > _SHOWN_OF_A_RUN
        ):
            hidden.append(entry)
            continue
        if hidden:
            yield hidden
        hidden, shown = [], shown + 1
        yield position, entry
    if hidden:
        yield hidden


class Outline(Walker[None]):
    """Makes `rows`. A container that was met before is a row that names its first path."""

    def __init__(self, *, folds: bool) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.tensors: list[tuple[Row, Any]] = []
        self._folds = folds
        self._first_paths: dict[int, tuple[str, Any]] = {}
        self._long_texts: set[int] = set()

    def of(self, value: Any) -> list[Row]:
        if (node := self._add("", "", 0, value)) is not None:
            self.run(node)
        return self.rows

    def visit(self, node: tuple[Row, list[_Entry]]) -> Visit[None]:
        row, entries = node
        depth, prefix = row["depth"] + 1, row["path"] + "." * bool(row["depth"])
        for item in (
            _folded(entries) if self._folds and len(entries) > _LONG_RUN else enumerate(entries)
        ):
            if isinstance(item, list):
                size = sum(tensor_bytes(value) for _, value in item if is_tensor(value))
                self.rows.append({"depth": depth, "folded": len(item), "bytes": size})
                continue
            position, (key, value) = item
            step = step_text(self._scalar(key) if type(key) is str else key, position)
            if (
                child := self._add(step, (prefix + step)[-_LONGEST_PATH:], depth, value)
            ) is not None:
                yield key, child

    def _add(self, key: str, path: str, depth: int, value: Any) -> tuple[Row, list[_Entry]] | None:
        """Add the row of `value`, and return it with the entries that belong under it."""
        row: Row = {"depth": depth, "key": key, "path": path, "type": _type_name(value)}
        self.rows.append(row)
        if type(value) in ATOMS:
            row["value"] = self._scalar(value)
            return None
        if self._is_repeat(value, row):
            return None
        content, entries = _content(value)
        if content is not value and type(content) not in ATOMS and self._is_repeat(content, row):
            return None
        if entries is None:
            self._describe_leaf(content, row)
            return None
        is_attributes = isinstance(value, Foreign) and content is value.state
        if isinstance(content, (*DICTS, *_SEQUENCES)) and not is_attributes:
            row["length"] = len(entries)
        return row, entries

    def _is_repeat(self, value: Any, row: Row) -> bool:
        is_small = isinstance(value, tuple) and len(value) <= _SHOWN_INLINE
        if is_tensor(value) or (is_small and ATOMS.issuperset(map(type, value))):
            return False
        if isinstance(value, Foreign) and value.pickle_form == "global":
            return False
        if id(value) not in self._first_paths:
            self._first_paths[id(value)] = row["path"], value
            return False
        row["same_as"] = self._first_paths[id(value)][0]
        return True

    def _describe_leaf(self, value: Any, row: Row) -> None:
        if is_tensor(value) and value is not UNDEFINED:
            row |= _tensor_facts(value)
            self.tensors.append((row, value))
        elif isinstance(value, np.ndarray):
            row |= {"dtype": value.dtype.name, "shape": list(value.shape), "bytes": value.nbytes}
        elif isinstance(value, Storage):
            dtype = str(value.dtype or "untyped")
            row |= {"dtype": dtype, "device": str(value.device), "bytes": value.nbytes}
        elif isinstance(value, _SEQUENCES):
            shown = zip(range(_SHOWN_INLINE if self._folds else len(value)), value, strict=False)
            row |= {"length": len(value), "items": [self._scalar(item) for _, item in shown]}
        elif isinstance(value, Foreign):
            row["text"] = value.name[:200]
        elif type(value) in ATOMS or isinstance(value, np.number | np.bool_):
            row["value"] = self._scalar(value.item() if isinstance(value, np.generic) else value)
        else:
            row["text"] = brief(bytes(value[:60])) if type(value) is bytearray else _text(value)

    def _scalar(self, value: Any) -> Any:
        """Return what JSON can hold of a number or a string. Long text is spelled out only once."""
        if type(value) is str:
            if len(value) > _SHORT_TEXT:
                if self._folds or id(value) in self._long_texts:
                    return value[:_SHORT_TEXT] + "..."
                self._long_texts.add(id(value))
            return value
        if type(value) is float:
            return value if math.isfinite(value) else Spelled(value)
        if value is None or (isinstance(value, int) and value.bit_length() <= 128):
            return value
        return Spelled(brief(value))


class Spelled(str):
    """The text of a value that JSON has no form for, such as NaN."""

    __slots__ = ()


def _text(value: Any) -> str:
    return str(value).partition(" at 0x")[0][:_SHORT_TEXT]
