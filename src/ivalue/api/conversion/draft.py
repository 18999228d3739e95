"""A loaded value on its way to another format, with an account of what it loses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.api.conversion.dense_tensors import for_safetensors, shared_memory_notes, tied_names
from ivalue.api.conversion.filters import Filter, PatternFilter
from ivalue.api.conversion.left_out import Omission, Path, TensorFinder
from ivalue.api.conversion.plain_data import Cleaner
from ivalue.api.conversion.renaming import Rule, rename
from ivalue.api.conversion.salvage import DamageFilter
from ivalue.api.conversion.selection import flatten, select
from ivalue.api.conversion.streaming import streamed
from ivalue.api.name_patterns import has_wildcard
from ivalue.errors import FormatError, UnsupportedValueError, some_of
from ivalue.formats.array_bytes import CastOverflowError, FloatCast, chunks
from ivalue.tensors.basics import dtype_of
from ivalue.tensors.casting import kept_from_cast
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.sparse import SparseTensor
from ivalue.tensors.ties import view_key
from ivalue.types.dtypes import DType
from ivalue.values.plain_forms import state_dict


class Draft:
    """Plain data that its methods change, step by step. No tensor is copied."""

    def __init__(self, loaded: Any, selected: Sequence[str]) -> None:
        """One plain name in `selected` gives that part; patterns or several keep their places."""
        self._loaded = value = loaded
        self._base: Path = ()
        self._omissions: list[Omission] = []
        self._removed: set[Path] = set()
        self.notes: list[str] = []
        """What is written in another form than one might expect."""
        if len(selected) == 1 and not has_wildcard(selected[0]):
            value, self._base, self._omissions = select(loaded, selected[0])
            selected = ()
        self._cleaner = Cleaner(self._base)
        self.value = self._cleaner.run(value)
        self._omissions += self._cleaner.losses()
        self.filter(selected, keeps=True).require_matches()

    def filter(self, patterns: Sequence[str], *, keeps: bool) -> PatternFilter:
        """Keep only what matches, or else drop it."""
        self._apply(chosen := PatternFilter(patterns, self._base, keeps=keeps))
        return chosen

    def salvage(self) -> None:
        """Drop the tensors that are not whole."""
        self._apply(damage := DamageFilter(self._base))
        if damage.omissions and not TensorFinder().run(self.value):
            raise FormatError(f"no tensor is whole: {damage.omissions[0].reason}")

    def _apply(self, chosen: Filter) -> None:
        self.value = chosen.apply(self.value)
        self._removed.update(omission.path for omission in chosen.omissions)
        self._omissions = self._outside_removed(self._omissions) + chosen.omissions

    def _outside_removed(self, omissions: list[Omission]) -> list[Omission]:
        """What lies in a part that was removed needs no mention of its own."""
        return [
            each
            for each in omissions
            if self._removed.isdisjoint(each.path[:end] for end in range(1, len(each.path)))
        ]

    def flatten(self, *, to_safetensors: bool) -> None:
        """Keep only the tensors, under their dotted names."""
        self.value, omitted = flatten(self.value, self._base)
        # None stands in a list for an item that was removed, and named then.
        self._omissions += [each for each in omitted if each.path not in self._removed]
        refused: list[Omission] = []
        if to_safetensors:
            self.value, notes, refused = for_safetensors(self.value, self._base)
            self.notes += notes
            self._omissions += refused
        if refused and not self.value:
            raise UnsupportedValueError(f"no tensor can be written: {refused[0].reason}")

    def rename(self, rules: list[Rule]) -> None:
        rename(self.value, rules)

    def finish_flat(self, *, tied_once: bool) -> dict[str, str]:
        """Return the names that are left out as tied, each with the one that is written."""
        if not self.value:
            left = some_of([each.name or each.reason for each in self._omissions], 8)
            raise UnsupportedValueError(
                f"there is no tensor to write; it would all be left out: {left or 'it is empty'}"
            )
        aliases = tied_names(self.value) if tied_once else {}
        for name, kept in aliases.items():
            del self.value[name]
            self._omissions.append(Omission((name,), f"tied to {kept}", None))
        return aliases

    def prepare(self, floats: DType | None, *, is_flat: bool) -> FloatCast | None:
        """Make the tensors ready to be written, and return their cast to `floats`."""
        kept = self._quantization_parts() if floats else []
        self.value = streamed(self.value)
        if is_flat:
            self.notes += shared_memory_notes(self.value)
        if kept:
            self.notes.append(f"part of a quantization, and not cast: {some_of(kept, 8)}")
        written = state_dict(self.value) if kept else {}
        return floats and FloatCast(floats, frozenset(id(written[name]) for name in kept))

    def _quantization_parts(self) -> list[str]:
        # The input's own names tell them, whatever has been selected or renamed since.
        named = state_dict(self._loaded)
        dtypes = {name: dtype_of(tensor) for name, tensor in named.items()}
        keys = {view_key(named[name]) for name in kept_from_cast(dtypes)}
        written = state_dict(self.value) if keys else {}
        return [name for name, tensor in written.items() if view_key(tensor) in keys]

    def overflowing(self, cast: FloatCast) -> list[str]:
        """Name the first tensor that does not survive the cast."""
        for name, tensor in state_dict(self.value).items():
            data = tensor.values if isinstance(tensor, SparseTensor) else tensor
            try:
                for _ in (
                    chunks(data, cast.of(data)) if isinstance(data, np.ndarray | TensorRef) else ()
                ):
                    pass
            except CastOverflowError:
                return [name]
        return []

    def omissions(self) -> list[Omission]:
        """Return what is left out. Tensors that are written under another name are no loss."""
        finder = TensorFinder(self._cleaner.visited())
        return [each._replace(has_tensors=finder.run(each.value)) for each in self._omissions]
