"""`load` and `torch_load`: open whatever torch saved."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from ivalue.errors import ForeignError, FormatError, UsageError, brief, describe
from ivalue.formats.checkpoint import HEAD_BYTES, ScriptReader, format_of, read_source
from ivalue.formats.reading import Access, Reading, move_storage
from ivalue.formats.zip.archive import Archive
from ivalue.storage.source import Readable, open_source

if TYPE_CHECKING:
    from ivalue.values.box import IValue

_Tensors = Literal["numpy", "torch"]
_BEFORE_JSON = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # spaces and marks of byte order, also in UTF-16


@overload
def load(
    src: Readable,
    *,
    tensors: _Tensors = "numpy",
    device: object = None,
    mmap: bool = False,
    typed: Literal[True],
) -> IValue: ...
@overload
def load(
    src: Readable,
    *,
    tensors: _Tensors = "numpy",
    device: object = None,
    mmap: bool = False,
    typed: bool = False,
) -> Any: ...
def load(
    src: Readable,
    *,
    tensors: _Tensors = "numpy",
    device: object = None,
    mmap: bool = False,
    typed: bool = False,
) -> Any:
    """Return the value in a path, bytes or binary file. Nothing that it names is imported or run.

    Tensors are NumPy arrays, or with `tensors="torch"` torch's own, on the CPU unless `device`
    says otherwise. They own their memory and have passed the file's CRCs; with `mmap` they are
    mapped lazily, copy-on-write and unchecked. `typed` returns an IValue with the recorded types.
    """
    reading = Reading(Access.MAPPED if mmap else Access.OWNED, tensors, device)
    value = read_any(src, reading)
    if not typed:
        return value
    from ivalue.formats.type_tags import typed_value

    return typed_value(value, reading.type_tags)


def torch_load(
    f: Readable,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    allow_foreign: bool = False,
    encoding: str = "utf-8",
    errors: str = "strict",
    fix_imports: bool = True,
) -> Any:
    """Stand in for `torch.load`: torch tensors, on their saved devices or by `map_location`.

    A class or function that is neither harmless nor registered raises ForeignError, or with
    `allow_foreign` comes back as an inert Foreign. `weights_only`, `pickle_module`, `errors` and
    `fix_imports` are taken so that calls need no change, and have no effect.
    """
    if encoding != "bytes":
        try:
            "".encode(encoding)
        except (LookupError, TypeError):
            raise UsageError(
                f"expected the name of an encoding, got {describe(encoding)}"
            ) from None
    access = Access.MAPPED if mmap or str(map_location) == "meta" else Access.OWNED
    reading = Reading(access, "torch", place=_placement(map_location), encoding=encoding)
    value = read_any(f, reading)
    if reading.foreign_names and not allow_foreign:
        names = ", ".join(map(brief, list(reading.foreign_names)[:20]))
        raise ForeignError(
            f"the file holds foreign objects: {names}; "
            "pass allow_foreign=True to get inert stand-ins, or register their classes"
        )
    return value


def _placement(map_location: Any) -> Callable[[Any, str], Any]:
    if map_location is None:
        return move_storage
    if isinstance(map_location, Mapping):
        return lambda storage, saved: move_storage(storage, str(map_location.get(saved, saved)))
    if callable(map_location):

        def place(storage: Any, saved: str) -> Any:
            try:
                moved = map_location(storage, saved)
            except Exception as error:  # it would otherwise be reported as damage to the file
                raise UsageError(f"map_location failed for {brief(saved)}: {error}") from error
            return move_storage(storage, saved) if moved is None else moved

        return place
    target = map_location.decode() if isinstance(map_location, bytes) else str(map_location)
    return lambda storage, saved: move_storage(storage, target)


def _load_module(archive: Archive, reading: Reading) -> Any:
    from ivalue.script.loading import load_module

    return load_module(archive, reading)


def read_any(src: Readable, reading: Reading, read_script: ScriptReader = _load_module) -> Any:
    """Return the value of one file, of an index of shards, or of a folder of them."""
    path = src if isinstance(src, str | os.PathLike) else None
    try:
        source = open_source(src)
    except (FormatError, PermissionError):  # the latter is how Windows refuses to open a folder
        if path is None or not os.path.isdir(path):
            raise
    else:
        with source:
            head = source.peek(0, HEAD_BYTES)
            if not head.lstrip(_BEFORE_JSON).startswith(b"{") or format_of(head):
                return read_source(source, reading, read_script)
            if path is None:
                raise FormatError("the file is JSON; an index of shards must be given by its path")
    from pathlib import Path

    from ivalue.formats.sharded import load_sharded

    return load_sharded(Path(os.fsdecode(path)), reading)
