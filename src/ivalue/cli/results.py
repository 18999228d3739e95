"""Print or save what a model returned, which may have come straight from a file."""

from __future__ import annotations

import math
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import LimitError, printable
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.tensors.tensor_record import parts_of
from ivalue.tensors.torch_records import as_record
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import DICTS
from ivalue.values.objects import Object
from ivalue.values.tree.structure import children
from ivalue.values.tree.walker import Visit, Walker, at_once

_SHORT_TEXT = 32
_TENSOR_ENTRIES = 64  # laying out even a tiny tensor takes as long as this many numbers
_ALWAYS_WHOLE, _SHOWN_OF_A_DIMENSION, _MOST_SHOWN = 1000, 6, 50_000


class _Entries(Walker[int]):
    """Counts the entries that `repr` would write, and refuses too many that are repeats."""

    def __init__(self) -> None:
        super().__init__()
        self._repeats = 0

    def _charge(self, entries: int) -> int:
        self._repeats += entries
        limits.current().check("repeats", self._repeats, "the result to print (-o saves it)")
        return entries

    def visit(self, node: Any) -> Visit[int]:
        if isinstance(node, Foreign | Object):  # these print only their names
            return 0
        held = children(node)
        if held is None:
            return self._leaf(node)
        entries = 0
        for key, child in chain(held, enumerate(node) if isinstance(node, DICTS) else ()):
            entries += 1 + (yield key, child)
        return entries

    def _leaf(self, leaf: Any) -> int:
        if not (isinstance(leaf, np.ndarray) or is_torch_tensor(leaf)):
            return len(repr(leaf)) // _SHORT_TEXT
        shown = sum(map(_shown_elements, parts_of(as_record(leaf) or leaf)))
        self._charge(shown if shown > _MOST_SHOWN else 0)
        return _TENSOR_ENTRIES + shown

    def revisit(self, node: Any, result: int) -> int:
        return self._charge(result)

    def cycle(self, node: Any) -> Visit[int]:
        return at_once(0)


def _shown_elements(tensor: Any) -> int:
    """NumPy and torch shorten a large tensor to the ends of each long dimension."""
    count: int = math.prod(tensor.shape)
    if count <= _ALWAYS_WHOLE:
        return count * max(1, tensor.itemsize // _SHORT_TEXT)
    return math.prod(min(size, _SHOWN_OF_A_DIMENSION) for size in tensor.shape)


def print_result(result: Any) -> None:
    _Entries().run(result)
    try:
        text = repr(result)
    except RecursionError:
        raise LimitError("the result nests too deeply to print (-o saves it)") from None
    print("\n".join(map(printable, text.split("\n"))))


def save_result(result: Any, path: Path) -> None:
    from ivalue.api.saving import save
    from ivalue.cli.numpy_files import write_npy, write_npz
    from ivalue.values.plain_forms import state_dict, to_plain

    match path.suffix.lower():
        case ".npy":
            write_npy(result, path)
        case ".npz":
            write_npz(result, path)
        case ".safetensors" if not isinstance(result, dict):
            save(state_dict(result), path)
        case _:
            save(to_plain(result), path)
