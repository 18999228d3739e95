"""One part of a value as a row of plain facts, which JSON can hold, and as text."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from ivalue.api.summary.parts import LONGEST_NAME, SEQUENCES, SHOWN_INLINE, Part
from ivalue.display.quantities import byte_text
from ivalue.errors import brief
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.info import tensor_info
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.storage import Storage
from ivalue.tensors.tensor_record import TensorRecord, parts_of
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import DICTS
from ivalue.values.objects import Object
from ivalue.values.tree.walker import ATOMS

Row = dict[str, Any]

_PICKLERS_OF_CODE = ("dill.", "cloudpickle.")
_FUNCTION_MAKERS = ("._create_function", "._make_function", "._fill_function")
_MANGLING = re.compile(r"\b__torch__\.|___torch_mangle_\d+\.")
_TORCH_LAYERS = re.compile(r"^torch\.nn\.modules\.\w+\.")
_SHORT_TEXT = 100


class Verbatim(str):
    """The text of a value that JSON has no form for, such as NaN."""

    __slots__ = ()


def unmangled(text: str) -> str:
    """Leave out what TorchScript adds to the names of classes."""
    return _MANGLING.sub("", text)


def is_pickled_function(value: Any) -> bool:
    name = value.name if isinstance(value, Foreign) else ""
    return name.startswith(_PICKLERS_OF_CODE) and name.endswith(_FUNCTION_MAKERS)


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


def _has_length(value: Any, content: Any) -> bool:
    """Whether the entries are items, and not attributes or the pieces of a call."""
    if isinstance(value, Foreign) and not value.name.startswith("omegaconf."):
        return bool(value.pickle_entries or value.pickle_items) and content is not value
    return isinstance(content, (*DICTS, *SEQUENCES, np.ndarray))


def _tensor_facts(part: Part) -> Row:
    tensor, info = part.tensor, tensor_info(part.content)
    kind = "Parameter" if info.is_parameter else "ndarray" if info.is_numpy_array else "Tensor"
    if isinstance(tensor, TensorRecord) and not tensor.is_dense:
        kind = type(tensor).__name__
    facts = {
        "type": info.subclass or kind,
        "dtype": dtype_of(tensor).name,
        "shape": list(tensor.shape),
        "device": str(info.device),
        "bytes": sum(data.nbytes for data in parts_of(tensor)),
        "requires_grad": info.requires_grad,
    }
    if isinstance(tensor, SparseTensor):
        facts["layout"] = tensor.layout.name
    if part.tied_to is not None:
        facts["tied_to"] = part.tied_to.path
    elif part.view_of is not None:
        facts["view_of"] = part.view_of.path
    if part.storage_bytes:
        facts["storage_bytes"] = part.storage_bytes
    if part.statistics is not None:
        *numbers, histogram = part.statistics._asdict().items()
        facts["stats"] = {name: n if math.isfinite(n) else Verbatim(n) for name, n in numbers}
        facts["histogram"] = histogram[1]
    return facts


class RowMaker:
    """Makes rows. Long text is cut short if it `is_brief`, and else given in full only once."""

    def __init__(self, *, is_brief: bool) -> None:
        self._is_brief = is_brief
        self._long_texts: set[int] = set()

    def row(self, part: Part, depth: int) -> Row:
        value, key = part.value, part.key
        if self._is_brief and len(key) > LONGEST_NAME:
            key = key[:LONGEST_NAME] + "..."
        row: Row = {"depth": depth, "key": key, "path": part.path, "type": _type_name(value)}
        if part.tensor is not None:
            row |= _tensor_facts(part)
        elif part.same_as is not None:
            row["same_as"] = part.same_as.path
        elif part.children is not None:
            if _has_length(value, part.content):
                row["length"] = part.length
            row |= {"total_elements": part.elements, "total_bytes": part.nbytes}
        else:
            if isinstance(value, Foreign) and value.name.startswith("omegaconf.nodes."):
                row["type"] = _type_name(part.content)
            row |= self._leaf_facts(part.content)
        return row

    def _leaf_facts(self, value: Any) -> Row:
        if isinstance(value, np.ndarray):
            dtype = value.dtype.name if value.dtype.kind not in "SUV" else value.dtype.str
            return {"dtype": dtype, "shape": list(value.shape), "bytes": value.nbytes}
        if isinstance(value, Storage):
            dtype = str(value.dtype or "untyped")
            return {"dtype": dtype, "device": str(value.device), "bytes": value.nbytes}
        if isinstance(value, SEQUENCES):
            shown = zip(range(SHOWN_INLINE if self._is_brief else len(value)), value, strict=False)
            return {"length": len(value), "items": [self.scalar(item) for _, item in shown]}
        if isinstance(value, Foreign):
            return {"text": value.name[:200]}
        if type(value) in ATOMS or isinstance(value, np.number | np.bool_):
            return {"value": self.scalar(value.item() if isinstance(value, np.generic) else value)}
        return {"text": brief(bytes(value[:60])) if type(value) is bytearray else _text(value)}

    def scalar(self, value: Any) -> Any:
        """Return what JSON can hold of a number or a string."""
        if type(value) is str:
            if len(value) > _SHORT_TEXT:
                if self._is_brief or id(value) in self._long_texts:
                    return value[:_SHORT_TEXT] + "..."
                self._long_texts.add(id(value))
            return value
        if type(value) is float:
            return value if math.isfinite(value) else Verbatim(value)
        if value is None or (isinstance(value, int) and value.bit_length() <= 128):
            return value
        return Verbatim(brief(value))

    def call_text(self, row: Row, settings: list[Part]) -> str:
        """Write an object with its few plain attributes, as the call that would make it."""
        listed = []
        for each in settings:
            is_tuple = isinstance(each.value, tuple)
            value = tuple(map(self.scalar, each.value)) if is_tuple else self.scalar(each.value)
            listed.append(f"{each.key[:_SHORT_TEXT]}={_literal(value)}")
        name = _TORCH_LAYERS.sub("nn.", unmangled(row["type"]))
        name = name.rpartition(".")[2] if name.count(".") > 1 else name
        return f"{name}({', '.join(listed)})" if listed else name


def _text(value: Any) -> str:
    text = str(value).partition(" at 0x")[0][:_SHORT_TEXT]
    return text.removeprefix(type(value).__name__) if isinstance(value, slice | range) else text


def _literal(value: Any) -> str:
    return value if isinstance(value, Verbatim) else repr(value)


def kind_text(row: Row) -> str:
    """Say what a row is. Its size is not part of that."""
    if "same_as" in row:
        return f"{row['type']}, the same as {row['same_as'] or 'the whole'}"
    if "bytes" in row:
        kind = [] if row["type"] == "Tensor" else [row["type"], row.get("layout")]
        layout = f"{row['dtype']}{row.get('shape', '')}"
        return "  ".join(filter(None, [*kind, layout, row.get("device")]))
    if "items" in row:
        is_cut = len(row["items"]) < row["length"]
        items = ", ".join([*map(_literal, row["items"]), *["..."] * is_cut])
        length = f" of {row['length']:,}" * is_cut
        return f"{row['type']}{length} [{items}]"
    if "length" in row:
        return f"{row['type']} of {row['length']:,}"
    if row["type"] == "None" or not row.keys() & {"text", "value"}:
        return str(row["type"])
    return f"{row['type']} {row['text'] if 'text' in row else _literal(row['value'])}"


def statistics_texts(row: Row, *, is_short: bool) -> list[str]:
    """Return the statistics of a tensor."""
    if "stats" not in row:
        return []
    low, high, mean, nans = (
        f"{figure:.{3 if is_short else 5}g}" if isinstance(figure, float) else str(figure)
        for figure in row["stats"].values()
    )
    if is_short:
        return [f"{low} to {high}", f"mean {mean}", *[f"NaNs {nans}"] * (nans != "0")]
    return [f"min {low}", f"max {high}", f"mean {mean}", f"NaNs {nans}"]


def remarks(row: Row) -> list[str]:
    """Say what a tensor shares."""
    found = []
    if "tied_to" in row:
        found.append(f"tied to {row['tied_to']}")
    if "view_of" in row:
        found.append(f"a view of {row['view_of']}")
    if "storage_bytes" in row:
        found.append(f"in a storage of {byte_text(row['storage_bytes'])}")
    return found
