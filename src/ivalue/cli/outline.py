"""A loaded value as rows of plain facts, parents first, for `inspect` to print."""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np

from ivalue.cli.folding import LONGEST_NAME, Entry, Fold, Folder, tensor_bytes
from ivalue.errors import brief
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.devices import Device
from ivalue.tensors.info import tensor_info
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.storage import Storage
from ivalue.tensors.tensor_record import UNDEFINED, TensorRecord
from ivalue.types.dtypes import TorchConstant
from ivalue.values.flattening import state_entries, step_text
from ivalue.values.foreign import Foreign, attributes_of, is_module
from ivalue.values.identity_dict import DICTS
from ivalue.values.objects import Object
from ivalue.values.tree.structure import children
from ivalue.values.tree.walker import ATOMS, SAME_PLACE, Visit, Walker

Row = dict[str, Any]

_SEQUENCES = (list, tuple, set, frozenset, deque)
_SMALL_LEAVES = (np.number, np.bool_, Device, TorchConstant)
_PICKLERS_OF_CODE = ("dill.", "cloudpickle.")
_FUNCTION_MAKERS = ("._create_function", "._make_function", "._fill_function")
_MOST_WRAPPERS, _SHOWN_INLINE, _MOST_SETTINGS = 8, 8, 16
_SHORT_TEXT, _LONGEST_PATH = 100, 500


def _tensor_facts(tensor: Any) -> Row:
    info = tensor_info(tensor)
    kind = "Parameter" if info.is_parameter else "ndarray" if info.is_numpy_array else "Tensor"
    facts = {
        "type": info.subclass
        or (
            type(tensor).__name__
            if isinstance(tensor, TensorRecord) and not tensor.is_dense
            else kind
        ),
        "dtype": dtype_of(tensor).name,
        "shape": list(tensor.shape),
        "device": str(info.device),
        "bytes": tensor_bytes(tensor),
        "requires_grad": info.requires_grad,
    }
    return facts | {"layout": tensor.layout.name} if isinstance(tensor, SparseTensor) else facts


def _type_name(value: Any) -> str:
    if isinstance(value, Foreign):
        return "class or function" if value.pickle_form == "global" else _class_name(value)[:200]
    if isinstance(value, Object):
        return value._class_type.name[:200]
    if isinstance(value, np.dtype):
        return "numpy.dtype"
    return "None" if value is None else type(value).__name__


def _class_name(instance: Foreign) -> str:
    """dill and cloudpickle save a class whole, as a call whose first text is its name."""
    if instance.pickle_callee is not None and instance.name.startswith(_PICKLERS_OF_CODE):
        for argument in instance.pickle_callee.args[:2]:
            if type(argument) is str:
                return f"<{instance.name.partition('.')[0]}>.{argument[:_SHORT_TEXT]}"
    return instance.name


def _is_pickled_function(value: Foreign) -> bool:
    return value.name.startswith(_PICKLERS_OF_CODE) and value.name.endswith(_FUNCTION_MAKERS)


def _is_short_tuple(value: Any) -> bool:
    is_short = isinstance(value, tuple) and len(value) <= _SHOWN_INLINE
    return is_short and ATOMS.issuperset(map(type, value))


def _module_entries(module: Foreign) -> list[Entry]:
    """Return a module's state, and then all else but the bookkeeping of `nn.Module`."""
    attributes, entries = attributes_of(module), list(state_entries(module) or ())
    listed = {key for key, _ in entries if type(key) is str}
    for key, value in (*attributes["_buffers"].items(), *attributes.items()):
        if type(key) is str and key not in listed:
            has_hooks = key.endswith("_hooks") and isinstance(value, DICTS) and len(value)
            if not key.startswith("_") or has_hooks or is_tensor(value):
                entries.append((key, value))
    return entries


def _content(value: Any) -> tuple[Any, list[Entry] | None]:
    """Look through wrappers. Return what they stand for, and its entries if it is no leaf."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(value, Foreign) and is_module(attributes_of(value)):
            return value, _module_entries(value)
        if isinstance(value, _SEQUENCES) and ATOMS.issuperset(map(type, value)):
            return value, None
        entries = children(value)
        if entries is None:
            return value, None
        entries = [*entries, *(value._constants() if isinstance(value, Object) else ())]
        if len(entries) != 1 or entries[0][0] is not SAME_PLACE:
            return value, entries
        value = entries[0][1]
    return value, []


def _has_length(value: Any, content: Any) -> bool:
    """Whether the entries are items, and not attributes or the pieces of a call."""
    if isinstance(value, Foreign) and not value.name.startswith("omegaconf."):
        return bool(value.pickle_entries or value.pickle_items) and content is not value
    return isinstance(content, (*DICTS, *_SEQUENCES, np.ndarray))


class Outline(Walker[None]):
    """Makes `rows`. A container that was met before is a row that names its first path.

    Without a `folder`, nothing is left out or shortened.
    """

    def __init__(self, folder: Folder | None) -> None:
        super().__init__()
        self.rows: list[Row] = []
        self.tensors: list[tuple[Row, Any]] = []
        self._folder, self._folds = folder, folder is not None
        self._first_paths: dict[int, tuple[str, Any]] = {}
        self._long_texts: set[int] = set()

    def of(self, value: Any) -> list[Row]:
        if (node := self._add("", "", 0, value)) is not None:
            self.run(node)
        return self.rows

    def visit(self, node: tuple[Row, list[Entry]]) -> Visit[None]:
        row, entries = node
        depth, prefix = row["depth"] + 1, row["path"] + "." * bool(row["depth"])
        for item in enumerate(entries) if self._folder is None else self._folder.fold(entries):
            if isinstance(item, Fold):
                self.rows.append({"depth": depth, "folded": item.entries, "bytes": item.nbytes})
                continue
            position, (key, value) = item
            step = step_text(self._scalar(key, LONGEST_NAME) if type(key) is str else key, position)
            if (
                child := self._add(step, (prefix + step)[-_LONGEST_PATH:], depth, value)
            ) is not None:
                yield key, child

    def _add(self, key: str, path: str, depth: int, value: Any) -> tuple[Row, list[Entry]] | None:
        """Add the row of `value`, and return it with the entries that belong under it."""
        row: Row = {"depth": depth, "key": key, "path": path, "type": _type_name(value)}
        self.rows.append(row)
        if type(value) in ATOMS:
            row["value"] = self._scalar(value)
            return None
        if self._is_repeat(value, row):
            return None
        is_foreign = isinstance(value, Foreign)
        if self._folds and is_foreign and _is_pickled_function(value):
            return None
        content, entries = _content(value)
        if content is not value and type(content) not in ATOMS and self._is_repeat(content, row):
            return None
        if entries is None:
            if is_foreign and value.name.startswith("omegaconf.nodes."):
                row["type"] = _type_name(content)
            self._describe_leaf(content, row)
            return None
        if _has_length(value, content):
            row["length"] = len(entries)
        if self._folds and isinstance(content, Foreign):
            entries = self._without_settings(entries, row)
        return row, entries

    def _without_settings(self, entries: list[Entry], row: Row) -> list[Entry]:
        """Move the few plain values of a module into its own row."""
        settings, rest = {}, []
        for key, value in entries:
            if type(key) is str and (type(value) in ATOMS or _is_short_tuple(value)):
                is_tuple = isinstance(value, tuple)
                spelled = tuple(map(self._scalar, value)) if is_tuple else self._scalar(value)
                settings[key[:_SHORT_TEXT]] = spelled
            else:
                rest.append((key, value))
        if len(settings) > _MOST_SETTINGS:
            return entries
        if settings.get("training") is True:  # as every module starts
            del settings["training"]
        row["settings"] = settings
        return rest

    def _is_repeat(self, value: Any, row: Row) -> bool:
        if is_tensor(value) or _is_short_tuple(value) or isinstance(value, _SMALL_LEAVES):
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
            dtype = value.dtype.name if value.dtype.kind not in "SUV" else value.dtype.str
            row |= {"dtype": dtype, "shape": list(value.shape), "bytes": value.nbytes}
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

    def _scalar(self, value: Any, longest: int = _SHORT_TEXT) -> Any:
        """Return what JSON can hold of a number or a string. Long text is spelled out only once."""
        if type(value) is str:
            if len(value) > longest:
                if self._folds or id(value) in self._long_texts:
                    return value[:longest] + "..."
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
    text = str(value).partition(" at 0x")[0][:_SHORT_TEXT]
    return text.removeprefix(type(value).__name__) if isinstance(value, slice | range) else text
