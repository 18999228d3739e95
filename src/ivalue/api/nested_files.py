"""Look into the checkpoints and pickles that a value keeps as `bytes`, as skorch and e3nn do."""

from __future__ import annotations

import pickle
import re
from typing import TYPE_CHECKING, Any

from ivalue.errors import FormatError
from ivalue.formats.account import Nesting
from ivalue.tensors.basics import is_tensor
from ivalue.tensors.bridge import is_torch_tensor
from ivalue.values import plain_forms
from ivalue.values.foreign import Foreign
from ivalue.values.identity_dict import DICTS
from ivalue.values.tree.structure import Rebuilder, children, reachable

if TYPE_CHECKING:
    from ivalue.formats.reading import Reading
    from ivalue.formats.zip.archive import Archive

# A zip, a pickle (which torch's old format starts with), or the header of safetensors.
_SIGNATURE = re.compile(rb'PK\x03\x04|\x80[\x02-\x05]|.{4}\0{4}\{"', re.DOTALL)
_BYTES = frozenset({bytes, bytearray})
_OLD_FORMAT = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


def state_dict(value: Any) -> dict[str, Any]:
    """Return every tensor in `value` under its dotted path. No tensor is copied.

    A module gives its parameters and persistent buffers, named as by torch's own `state_dict`,
    and a script module also its packed weights and constants. A tensor that several paths reach
    appears under each; a bare tensor is named "tensor". Saved `bytes` are looked into.
    """
    files = NestedFiles()
    found = plain_forms.state_dict(value, files.open)
    if files.count and any(map(is_torch_tensor, found.values())):
        return plain_forms.state_dict(value, NestedFiles(tensors="torch").open)
    return found


def with_nested(value: Any, reading: Reading) -> Any:
    """Return `value` with what its saved `bytes` hold in their place, where that has tensors.

    `reading` learns of the names in all of them.
    """
    return NestedFiles(reading.tensors, reading).expand(value)


class NestedFiles:
    """Opens the saved bytes of one value, each once, and under one set of limits."""

    def __init__(
        self,
        tensors: str = "numpy",
        outer: Reading | None = None,
    ) -> None:
        self._tensors, self._outer = tensors, outer
        self._opened: dict[int, tuple[Any, bytes]] = {}
        self._nesting = Nesting() if outer is None else outer.nesting
        self.count = 0

    def open(self, data: bytes) -> Any:
        """Return the value that was saved as `data`, or None unless that holds a tensor."""
        if not (_SIGNATURE.match(data) or _is_old_pickle(data)):
            return None
        if id(data) not in self._opened:
            if self._outer is None:
                self._nesting.store(len(data))
            with self._nesting.deeper():
                value = self.expand(self._read(data))
            self._opened[id(data)] = value if _has_tensors(value) else None, data
        return self._opened[id(data)][0]

    def expand(self, value: Any) -> Any:
        """Return `value` itself, or a copy of its containers with opened values for bytes."""
        found = [self.open(data) for node in reachable([value]) for data in _bytes_in(node)]
        if all(inner is None for inner in found):
            return value
        return _Expansion(self).run([value])[0]

    def _read(self, data: bytes) -> Any:
        from ivalue.api.loading import read_any
        from ivalue.formats.reading import Reading

        self.count += 1
        reading = Reading(tensors=self._tensors)
        reading.nesting = self._nesting
        try:
            return read_any(data, reading, self._load_module)
        except FormatError as error:
            if _is_checkpoint(data):
                raise error.within("a checkpoint that is kept as bytes") from None
            return None  # other bytes may start like this by chance, or be a zip of anything
        finally:
            if self._outer is not None:
                self._outer.foreign_names |= reading.foreign_names

    def _load_module(self, archive: Archive, reading: Reading) -> Any:
        from ivalue.formats.reading import Access
        from ivalue.script.loading import load_module

        only_lists = self._outer is not None and self._outer.access is Access.SKIPPED
        return load_module(archive, reading, run_code=not only_lists)


def _is_old_pickle(data: bytes) -> bool:
    """Protocols 0 and 1 have no signature. What names no class holds no tensor and no code."""
    if b"\n" not in data and pickle.STACK_GLOBAL not in data:
        return False
    from ivalue.formats.file_kinds import is_unmarked_pickle
    from ivalue.storage.source import source_in_memory

    return is_unmarked_pickle(source_in_memory(data))


def _is_checkpoint(data: bytes) -> bool:
    return _OLD_FORMAT in data[:32] or (data.startswith(b"PK") and b"/data.pkl" in data[:512])


def _has_tensors(value: Any) -> bool:
    return any(map(is_tensor, reachable(value))) or bool(plain_forms.state_dict(value))


def _bytes_in(node: Any) -> list[bytes]:
    if isinstance(node, Foreign):
        parts: Any = [node.state]
    elif isinstance(node, (list, tuple, *DICTS)):
        parts = node.values() if isinstance(node, DICTS) else node
    else:
        parts = [part for _, part in children(node) or ()]
    has_any = not _BYTES.isdisjoint(map(type, parts))
    return [part for part in parts if type(part) in _BYTES] if has_any else []


class _Expansion(Rebuilder):
    def __init__(self, files: NestedFiles) -> None:
        super().__init__()
        self._files = files

    def leaf(self, node: Any) -> Any:
        return self.blob(node) if type(node) in _BYTES else node

    def blob(self, data: bytes) -> Any:
        inner = self._files.open(data)
        return data if inner is None else inner
