"""`load` and `torch_load`: open whatever torch saved."""

from __future__ import annotations

import mmap as mapping
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from ivalue.errors import Error, ForeignError, UsageError, brief, describe, printable, some_of
from ivalue.formats.account import Account
from ivalue.formats.checkpoint import ScriptReader
from ivalue.formats.file_kinds import HEAD_BYTES, format_of, is_named_as_weights
from ivalue.formats.opening import read_input
from ivalue.formats.reading import Access, Reading, move_storage
from ivalue.formats.zip.archive import Archive
from ivalue.storage.locating import locate
from ivalue.storage.source import Readable
from ivalue.tensors.bridge import Array, require_torch

if TYPE_CHECKING:
    from ivalue.runtime.engine.settings import Provider
    from ivalue.values.box import IValue

_Tensors = Literal["numpy", "torch"]
_Engine = Literal["numpy", "onnxruntime"]


@overload
def load(
    src: Readable,
    *,
    tensors: _Tensors = "numpy",
    device: object = None,
    mmap: bool = False,
    member: str | None = None,
    dtype: object = None,
    storage_options: Mapping[str, Any] | None = None,
    engine: _Engine = "numpy",
    threads: int | None = None,
    providers: Sequence[Provider] | None = None,
    typed: Literal[True],
) -> IValue: ...
@overload
def load(
    src: Readable,
    *,
    tensors: _Tensors = "numpy",
    device: object = None,
    mmap: bool = False,
    member: str | None = None,
    dtype: object = None,
    storage_options: Mapping[str, Any] | None = None,
    engine: _Engine = "numpy",
    threads: int | None = None,
    providers: Sequence[Provider] | None = None,
    typed: bool = False,
) -> Any: ...
def load(
    src: Readable,
    *,
    tensors: _Tensors = "numpy",
    device: object = None,
    mmap: bool = False,
    member: str | None = None,
    dtype: object = None,
    storage_options: Mapping[str, Any] | None = None,
    engine: _Engine = "numpy",
    threads: int | None = None,
    providers: Sequence[Provider] | None = None,
    typed: bool = False,
) -> Any:
    """Return the value of a file, folder, archive, URL, bytes or stream. Nothing in it is run.

    Tensors are NumPy arrays, or with `tensors="torch"` torch's own, on the CPU unless `device`
    says otherwise. They own their memory and have passed the file's CRCs; with `mmap` they are
    mapped lazily, copy-on-write and unchecked. `typed` returns an IValue with the recorded types.
    `member` picks one file or folder of several, and `dtype` casts the floats. With
    `engine="onnxruntime"` a model runs on ONNX Runtime, which takes `threads` and `providers`.
    """
    chosen = None
    if engine != "numpy" or threads is not None or providers is not None:
        from ivalue.runtime.engine.settings import chosen_engine

        chosen = chosen_engine(engine, threads, providers, tensors)
    access = Access.MAPPED if mmap else Access.OWNED
    reading = Reading(access, tensors, device, account=Account(complete=False))
    if dtype is None:
        value = read_any(src, reading, member=member, storage_options=storage_options)
    else:
        from ivalue.api.dtype_option import read_cast, refuse_script
        from ivalue.tensors.casting import cast_target

        target = cast_target(dtype)
        if reading.access is Access.OWNED:  # only the names tell what to cast, so they come first
            reading = Reading(Access.SKIPPED, tensors, device, account=reading.account)
            reading.checks_all = True
        value = read_any(
            src, reading, refuse_script, member=member, storage_options=storage_options
        )
        value = read_cast(value, target, reading)
    _log_unused(reading, member)
    if chosen is not None:
        chosen.take_over(value)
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
    member: str | None = None,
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
    settings = _load_settings()
    mmap = getattr(settings, "mmap", False) if mmap is None else mmap
    access = Access.MAPPED if mmap or str(map_location) == "meta" else Access.OWNED
    place, account = _placement(map_location), Account(complete=False)
    reading = Reading(access, "torch", place=place, encoding=encoding, account=account)
    order = getattr(getattr(settings, "endianness", None), "name", "LITTLE")
    reading.default_byteorder = sys.byteorder if order == "NATIVE" else order.lower()
    if mmap and getattr(settings, "mmap_flags", None) == getattr(mapping, "MAP_SHARED", object()):
        reading.shared_mapping = _shared_mapping(f)
    value = read_any(f, reading, member=member, urls=False)
    _log_unused(reading, member)
    if reading.foreign_names and not allow_foreign:
        names = ", ".join(map(brief, list(reading.foreign_names)[:20]))
        raise ForeignError(
            f"the file holds foreign objects: {names}; "
            "pass allow_foreign=True to get inert stand-ins, or register their classes"
        )
    return value


@cache
def _load_settings() -> Any:
    """Return what `torch.serialization` has set for the whole process, kept there since 2.6."""
    require_torch()
    try:
        return import_module("torch.utils.serialization.config").load
    except ImportError:
        return None


def _shared_mapping(f: Readable) -> Array:
    if isinstance(f, str | os.PathLike) and os.path.isfile(f):
        with open(f, "r+b") as file:
            if format_of(file.read(HEAD_BYTES)) == "zip":
                return np.frombuffer(mapping.mmap(file.fileno(), 0), np.uint8)
    raise UsageError("MAP_SHARED needs the path of one file in the zip format of torch.save")


def _log_unused(reading: Reading, member: str | None) -> None:
    """Name what looks like weights and is not in the value, unless the caller chose a member."""
    if not reading.account.parts:
        return
    names = [part.name for part in reading.account.unused if is_named_as_weights(part.name)]
    notes = list(reading.account.notes)
    if names and member is None:
        notes.append(f"not loaded: {some_of(names, 5)}; member= picks one")
    for note in notes:
        import logging

        logging.getLogger("ivalue").warning(printable(note))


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


def read_exported(saved: Any, reading: Reading) -> Any:
    from ivalue.exported.loading import load_program

    return load_program(saved, reading)


def read_any(
    src: Readable,
    reading: Reading,
    read_script: ScriptReader = _load_module,
    *,
    member: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    urls: bool = True,
) -> Any:
    """Return the value of any input, and leave the account of its parts in `reading`.

    Refs can be read until `reading.files` is closed, which it is here if it keeps no files.
    """
    if member is not None and not isinstance(member, str):
        raise UsageError(f"member must be a name, got {describe(member)}")
    reading.read_script, reading.read_exported = read_script, read_exported
    try:
        value = read_input(locate(src, storage_options, urls=urls), reading, member)
    except BaseException:
        with suppress(Error):
            reading.files.close()
        raise
    if not reading.files.are_kept:
        reading.files.close()
    return value
