"""Fit named tensors to a format that has neither views nor sparse and quantized tensors."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.api.conversion.left_out import Omission, Path
from ivalue.errors import UnsupportedValueError, brief, some_of
from ivalue.formats.safetensors.writer import dense_dtype, writable_dtype
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.packing import intersecting, pack
from ivalue.tensors.quantized import QuantizedTensor
from ivalue.tensors.refs import TensorRef, read_tensor
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.ties import view_key

_REPEATS_OF_A_PART = 16  # writing a tensor costs that many times more than naming one
# transformers keeps the embedding of a tied pair, and ties the output layer to it when loading.
_OUTPUT_LAYER = re.compile(r"(head|embed_out|proj_out|output\w*|decoder)\.(weight|bias)$")


def for_safetensors(
    tensors: Mapping[str, Any], base: Path = ()
) -> tuple[dict[str, Any], list[str], list[Omission]]:
    """Return what safetensors can hold of `tensors`, notes on what changes form, and the rest."""
    kept: dict[str, Any] = {}
    notes, omissions, repeats = [], [], 0
    for name, tensor in tensors.items():
        forms = {name: tensor}
        if isinstance(tensor, NestedTensor):
            repeats += tensor.shape[0] * _REPEATS_OF_A_PART
            limits.current().check("repeats", repeats, "the work of splitting nested tensors")
            forms = {f"{name}.{at}": part for at, part in enumerate(read_tensor(tensor).unbind())}
            notes.append(f"nested, and written as its {len(forms)} parts: {name}")
        elif isinstance(tensor, SparseTensor | QuantizedTensor):
            notes.append(f"{tensor!r}, and written as dense {dense_dtype(tensor)}: {name}")
        for part_name, part in forms.items():
            try:
                writable_dtype(part, dense=True)
            except UnsupportedValueError as refusal:
                omissions.append(Omission((*base, part_name), str(refusal), part))
            else:
                _add(kept, part_name, part)
    return kept, notes, omissions


def _add(named: Any, name: Any, value: Any) -> None:
    if name in named:
        raise UnsupportedValueError(f"two entries would both be named {brief(name)}")
    named[name] = value


def tied_names(tensors: Mapping[str, Any]) -> dict[str, str]:
    """Map each name that need not be written to the name of the same elements that is."""
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(view_key(tensor), []).append(name)
    aliases: dict[str, str] = {}
    for names in groups.values():
        kept = min(names, key=lambda name: _OUTPUT_LAYER.search(name) is not None)
        aliases |= {name: kept for name in names if name != kept}
    return aliases


def shared_memory_notes(tensors: Mapping[str, Any]) -> list[str]:
    arrays = {name: t for name, t in tensors.items() if isinstance(t, np.ndarray) and t.size}
    groups: dict[Hashable, list[str]] = {}
    if intersecting(list(arrays.values())):
        for name, view in zip(arrays, pack(list(arrays.values()))[1], strict=True):
            groups.setdefault(view.region, []).append(name)
    for name, tensor in tensors.items():
        if isinstance(tensor, TensorRef):
            groups.setdefault(view_key(tensor), []).append(name)
    return [
        f"tied, and written in full under each name: {some_of(names, 8)}"
        for names in groups.values()
        if len(names) > 1
    ]
