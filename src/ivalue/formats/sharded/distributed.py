"""Folders of torch.distributed.checkpoint: put each tensor together from its ranks' chunks."""

from __future__ import annotations

import copy
import mmap
import os
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ivalue import limits
from ivalue.errors import Error, FormatError, brief, describe
from ivalue.formats.checkpoint import read_file, read_source
from ivalue.formats.reading import Access, Reading
from ivalue.formats.sharded.distributed_metadata import (
    OWN_CLASSES,
    Chunk,
    Contents,
    Piece,
    SplitTensor,
    check_filled,
    parse_metadata,
)
from ivalue.formats.sharded.folder import Folder
from ivalue.storage.source import open_source
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.bridge import Array

METADATA = ".metadata"
_ALIGNMENT, _MOST_IN_MEMORY = 64, 128 << 20
_Wanted = tuple[Any, Piece, Chunk | None]
"""The name of an entry (None for a spare piece), where a piece lies, and which chunk it is."""


def load_distributed(path: Path, reading: Reading) -> dict[str, Any]:
    """Return the state that was saved, nested as it was, with every tensor whole."""
    folder, own = Folder(path / METADATA), Reading(audit=reading.audit)
    contents = parse_metadata(read_file(folder.find(METADATA), own))
    reading.foreign_names |= dict.fromkeys(n for n in own.foreign_names if n not in OWN_CLASSES)
    reading.formats["distributed"] = None
    return read_contents(contents, folder, reading)


def read_contents(contents: Contents, folder: Folder, reading: Reading) -> dict[str, Any]:
    """Read all that a table of contents lists."""
    # Chunks are put together as arrays, whatever the caller asked for.
    as_arrays = copy.copy(reading)
    as_arrays.tensors, as_arrays.torch, as_arrays.place = "numpy", None, None

    values: dict[str, Any] = {}
    by_file = _pieces_by_file(contents, folder, reading)
    wholes = _room_for_split_tensors(contents, reading)
    for file, wanted in by_file.items():
        # One file is open at a time: a checkpoint may have thousands.
        with open_source(file) as source:
            for name, piece, chunk in wanted:
                try:
                    part = source.part(piece.offset, piece.length)
                    if chunk is None:
                        values[name] = read_source(part, reading)
                    else:
                        tensor: Any = contents.entries[name]
                        _place(wholes, name, tensor, chunk, read_source(part, as_arrays), reading)
                except Error as error:
                    raise error.at(name) from None
    for name, entry in contents.entries.items():
        if isinstance(entry, SplitTensor):
            values[name] = reading.adopt(wholes.pop(name))
    return _nested({name: values[name] for name in contents.entries}, contents.paths)


def _pieces_by_file(
    contents: Contents, folder: Folder, reading: Reading
) -> dict[Path, list[_Wanted]]:
    """Check that all the data is there before any is read, and say where it lies."""
    by_file: dict[Path, list[_Wanted]] = {}
    for name, entry in contents.entries.items():
        held = [(entry, None)] if isinstance(entry, Piece) else [(c.piece, c) for c in entry.chunks]
        for piece, chunk in held:
            by_file.setdefault(folder.find(piece.file), []).append((name, piece, chunk))
    for piece in contents.spare if reading.audit is not None else ():
        by_file.setdefault(folder.find(piece.file), []).append((None, piece, None))
    stored = 0
    for file, wanted in by_file.items():
        wanted.sort(key=lambda entry: entry[1].offset)
        size, reached = file.stat().st_size, 0
        for name, piece, _ in wanted:
            if piece.offset < reached or piece.offset + piece.length > size:
                problem = "shares bytes with another" if piece.offset < reached else "is cut off"
                raise FormatError(f"a piece in {brief(file.name)} {problem}").at(name)
            reached = piece.offset + piece.length
        stored += (used := sum(piece.length for _, piece, _ in wanted))
        if reading.audit is not None:
            reading.audit.note_unexplained(f"between the pieces of {file.name}", size - used)
    tensors = {name: e for name, e in contents.entries.items() if isinstance(e, SplitTensor)}
    claimed = sum(tensor.nbytes for tensor in tensors.values())
    limits.current().check_inflation(stored, claimed, "the size of the tensors")
    for name, tensor in tensors.items():
        try:
            check_filled(tensor)
        except Error as error:
            raise error.at(name) from None
    return by_file


def _room_for_split_tensors(contents: Contents, reading: Reading) -> dict[str, Array]:
    """Return an array to fill for each tensor that is not stored in one piece."""
    split = {
        name: entry
        for name, entry in contents.entries.items()
        if isinstance(entry, SplitTensor) and len(entry.chunks) != 1
    }
    starts = [0, *accumulate(each.nbytes + -each.nbytes % _ALIGNMENT for each in split.values())]
    # The commands ask for this access, and promise that their memory does not grow with the input.
    is_spilled = reading.access is Access.MAPPED_CHECKED and starts[-1] > _MOST_IN_MEMORY
    scratch = _mapped_scratch(starts[-1]) if is_spilled else None
    wholes = {}
    for (name, (dtype, shape, _)), start in zip(split.items(), starts, strict=False):
        try:
            if reading.access is Access.SKIPPED:
                wholes[name] = np.broadcast_to(np.zeros((), dtype.numpy), shape)
            elif scratch is None:
                wholes[name] = np.zeros(shape, dtype.numpy)
            else:
                root = np.frombuffer(scratch, np.uint8, split[name].nbytes, start)
                wholes[name] = root.view(dtype.numpy).reshape(shape)
        except ValueError:
            raise FormatError(f"no array can have the shape {list(shape)}").at(name) from None
    return wholes


def _mapped_scratch(size: int) -> mmap.mmap:
    """Map a temporary file that has no name, and so goes with the process."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        try:
            if hasattr(os, "posix_fallocate"):  # a full disk is an error here, and a crash later
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
        except OSError as error:
            need = f"joining the chunks takes {size:,} bytes in TMPDIR"
            raise OSError(error.errno, f"{error.strerror}; {need}", tempfile.gettempdir()) from None
        return mmap.mmap(file.fileno(), size)


def _place(
    wholes: dict[str, Array], name: str, tensor: SplitTensor, chunk: Chunk, data: Any, how: Reading
) -> None:
    is_dense = type(data) is np.ndarray and is_tensor(data)
    if not is_dense or dtype_of(data) is not tensor.dtype or data.shape != chunk.shape:
        got = f"{dtype_of(data)} {list(data.shape)}" if is_dense else describe(data)
        raise FormatError(f"expected a chunk of {tensor.dtype} {list(chunk.shape)}, got {got}")
    if len(tensor.chunks) == 1:
        wholes[name] = data
    elif how.access is not Access.SKIPPED:
        box = zip(chunk.start, chunk.shape, strict=True)
        wholes[name][tuple(slice(start, start + size) for start, size in box)] = data


class _Branch(dict[str | int, Any]):
    """A container that is being rebuilt, unlike a dict that was saved as one value."""


def _nested(values: Mapping[str, Any], paths: Mapping[str, Any]) -> dict[Any, Any]:
    root = _Branch()
    branches: list[tuple[_Branch, str | int]] = []
    for name, value in values.items():
        path = paths.get(name, (name,))
        if not (isinstance(path, tuple | list) and path and all(map(_is_step, path))):
            raise FormatError(f"expected a path in the metadata, got {brief(path)}").at(name)
        limits.current().check("depth", len(path), "the nesting of the value")
        branch = root
        for step in path[:-1]:
            if step not in branch:
                branch[step] = _Branch()
                branches.append((branch, step))
            if not isinstance(branch := branch[step], _Branch):
                break
        if not isinstance(branch, _Branch) or path[-1] in branch:
            raise FormatError("two entries have one place in the saved state").at(name)
        branch[path[-1]] = value
    gaps = 0
    for parent, step in reversed(branches):
        branch = parent[step]
        numbers = [key for key in branch if isinstance(key, int)]
        if len(numbers) < len(branch):
            parent[step] = dict(branch)
            continue
        gaps += max(numbers) + 1 - len(numbers)  # torch leaves out the empty dicts in a list
        limits.current().check("repeats", gaps, "the number of gaps in lists")
        parent[step] = [branch.get(at) for at in range(max(numbers) + 1)]
    return dict(root)


def _is_step(step: object) -> bool:
    return type(step) is str or (type(step) is int and step >= 0)
