"""Folders of torch.distributed.checkpoint: put each tensor together from its ranks' chunks."""

from __future__ import annotations

from typing import Any

from ivalue.errors import Error, FormatError, brief, describe
from ivalue.formats.checkpoint import read_source
from ivalue.formats.file_kinds import CHUNKS_SUFFIX
from ivalue.formats.opened_folder import OpenedFolder
from ivalue.formats.reading import Access, Reading
from ivalue.formats.sharded.distributed_metadata import (
    OWN_CLASSES,
    Contents,
    Piece,
    SavedChunk,
    Shape,
    SplitTensor,
    parse_metadata,
)
from ivalue.formats.sharded.nested_state import merged, nested
from ivalue.formats.unread import ViewRef
from ivalue.formats.whole_tensors import read_joined
from ivalue.formats.zip.lone_tensors import LoneTensor, lone_tensor
from ivalue.storage.source import Source
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.bridge import Array
from ivalue.tensors.joining import Chunk, JoinedRef
from ivalue.tensors.refs import Box, TensorRef
from ivalue.tensors.tensor_record import TensorRecord
from ivalue.types.dtypes import DType
from ivalue.values.foreign import Foreign

_METADATA = ".metadata"
_SHORT_PIECE = 256 << 10
_SIDE_FILES = ("common.pt", "meta.pt")  # of Megatron and Lightning: all that is not sharded


def is_distributed(folder: OpenedFolder) -> bool:
    has_data = any(name.endswith(CHUNKS_SUFFIX) for name in folder.files)
    return has_data or (_METADATA in folder.files and folder.head(_METADATA)[:1] == b"\x80")


def read_distributed(folder: OpenedFolder) -> dict[str, Any]:
    """Return the state that was saved, nested as it was, with every tensor whole."""
    if _METADATA not in folder.files:
        raise FormatError(
            f"the distributed checkpoint has no {_METADATA}: its saving did not finish, "
            "the hidden file was not copied, or each rank saved on its own"
        )
    reading, own = folder.reading, Reading(audit=folder.reading.audit)
    own.nesting = reading.nesting
    folder.why_not_used = "the distributed checkpoint does not refer to it"
    folder.allow_links_beside(_METADATA)
    with folder.open(_METADATA) as source:
        try:
            table = read_source(source, own)
        finally:
            reading.foreign_names |= {n: None for n in own.foreign_names if n not in OWN_CLASSES}
    reading.formats["distributed"] = None
    state = read_contents(parse_metadata(table), folder)
    for name in filter(folder.files.__contains__, _SIDE_FILES):
        extra = folder.read(name)
        try:
            state = merged(state, extra)
        except Error as error:
            raise error.within(name) from None
    return state


def read_contents(contents: Contents, folder: OpenedFolder) -> dict[str, Any]:
    """Read all that a table of contents lists."""
    reading, values, layouts = folder.reading, dict[str, Any](), _Layouts()
    with folder.keeping_open(_checked_files(contents, folder)):
        for name, entry in contents.entries.items():
            try:
                values[name] = _entry(entry, folder, layouts)
            except Error as error:
                raise error.at(name) from None
        for piece in contents.spare if reading.audit is not None else ():
            _read_piece(piece, folder)
        if reading.access is not Access.SKIPPED:
            refs = {name: each for name, each in values.items() if isinstance(each, JoinedRef)}
            values |= read_joined(refs, reading)
    return nested(values, contents.paths)


def _bytes_of(piece: Piece, source: Source) -> Source:
    if piece.length <= _SHORT_PIECE:  # one request, in place of one for each of its tables
        source.prefetch([(piece.offset, piece.length)])
    return source.part(piece.offset, piece.length)


def _read_piece(piece: Piece, folder: OpenedFolder) -> Any:
    with folder.borrow(folder.normal_name(piece.file)) as source:
        return read_source(_bytes_of(piece, source), folder.reading)


class _Layouts:
    """The layouts of the chunks that have been parsed, by their length, dtype and shape."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, DType, Shape]] = set()
        self._known: dict[tuple[int, DType, Shape], LoneTensor | None] = {}

    def find(self, source: Source, dtype: DType, shape: Shape, reading: Reading) -> ViewRef | None:
        """Return a ref to the chunk in `source`, or None if that has to be parsed."""
        key = source.size, dtype, shape
        if key not in self._seen:  # many kinds have only one chunk
            self._seen.add(key)
            return None
        if key not in self._known:
            listing = reading.aside(Access.SKIPPED)
            listing.budget = reading.budget
            self._known[key] = lone_tensor(source, listing)
        layout = self._known[key]
        return None if layout is None else layout.find_in(source, reading)


def _read_only_chunk(
    chunk: SavedChunk, dtype: DType, folder: OpenedFolder, layouts: _Layouts
) -> Any:
    reading = folder.reading
    with folder.borrow(folder.normal_name(chunk.piece.file)) as file:
        source = _bytes_of(chunk.piece, file)
        is_ordinary = reading.audit is None and not reading.maps(source)
        ref = layouts.find(source, dtype, chunk.shape, reading) if is_ordinary else None
        if ref is None:
            return read_source(source, reading)
        return ref if reading.access is Access.SKIPPED else reading.adopt(ref.read())


def _entry(entry: SplitTensor | Piece, folder: OpenedFolder, layouts: _Layouts) -> Any:
    """Return one saved value, or a ref to it if it is a tensor that is to be joined or left."""
    reading = folder.reading
    is_lazy = reading.access is Access.SKIPPED and reading.audit is None
    if isinstance(entry, Piece):
        return _read_with_data(entry, folder) if is_lazy else _read_piece(entry, folder)
    refs = [_ChunkRef(folder, layouts, entry.dtype, each) for each in entry.chunks]
    joined = JoinedRef(entry.dtype, entry.shape, [Chunk(ref.chunk.start, ref) for ref in refs])
    if len(refs) != 1:
        for chunk in entry.chunks if reading.audit is not None else ():
            _require_chunk(_read_piece(chunk.piece, folder), entry.dtype, chunk)
        return joined
    (only,) = entry.chunks
    value = _read_only_chunk(only, entry.dtype, folder, layouts)
    # A quantized tensor, or a subclass that wraps others, is saved as it is.
    if isinstance(value, Foreign) or (isinstance(value, TensorRecord) and not value.is_dense):
        return _read_with_data(only.piece, folder) if is_lazy else value
    _require_chunk(value, entry.dtype, only)
    return joined if is_lazy and isinstance(value, TensorRef) else value


def _read_with_data(piece: Piece, folder: OpenedFolder) -> Any:
    """Read a piece for a value of refs. Its file does not stay open, so it can have none."""
    folder.reading.access = Access.MAPPED_CHECKED
    try:
        return _read_piece(piece, folder)
    finally:
        folder.reading.access = Access.SKIPPED


def _require_chunk(data: Any, dtype: DType, chunk: SavedChunk) -> None:
    if not is_tensor(data) or dtype_of(data) is not dtype or tuple(data.shape) != chunk.shape:
        got = f"{dtype_of(data)} {list(data.shape)}" if is_tensor(data) else describe(data)
        got = brief(data.name) if isinstance(data, Foreign) else got
        raise FormatError(f"expected a chunk of {dtype} {list(chunk.shape)}, got {got}")


class _ChunkRef(TensorRef):
    """A chunk whose file is opened for each read: a checkpoint may have thousands of files."""

    __slots__ = ("_folder", "_is_checked", "_layouts", "chunk")

    def __init__(
        self, folder: OpenedFolder, layouts: _Layouts, dtype: DType, chunk: SavedChunk
    ) -> None:
        super().__init__(dtype, chunk.shape)
        self._folder, self._layouts, self.chunk, self._is_checked = folder, layouts, chunk, False

    def _read(self, box: Box | None) -> Any:
        """Return the elements in `box`, or for None only check them all."""
        folder, piece, reading = self._folder, self.chunk.piece, self._folder.reading
        reading.files.require_open()
        with folder.borrow(folder.normal_name(piece.file)) as file:
            source = _bytes_of(piece, file)
            data: Any = self._layouts.find(source, self.dtype, self.shape, reading)
            if data is None:
                data = read_source(source, reading.aside(Access.SKIPPED))
            _require_chunk(data, self.dtype, self.chunk)
            if not isinstance(data, TensorRef):
                raise FormatError(f"expected a dense chunk, got {describe(data)}")
            array = None if box is None else data.read_box(box)
            if array is None or array.shape == self.shape:
                data.check()
                self._is_checked = True
            return array

    def read_box(self, box: Box) -> Array:
        array: Array = self._read(box)
        return array

    def check(self) -> None:
        if not self._is_checked:
            self._read(None)


def _checked_files(contents: Contents, folder: OpenedFolder) -> list[str]:
    """Check that all the data is there before any is read, and return the files it is in."""
    reading, by_file = folder.reading, dict[str, list[tuple[Any, Piece]]]()
    for name, entry in contents.entries.items():
        for piece in [entry] if isinstance(entry, Piece) else [c.piece for c in entry.chunks]:
            by_file.setdefault(folder.normal_name(piece.file), []).append((name, piece))
    for piece in contents.spare:
        by_file.setdefault(folder.normal_name(piece.file), []).append((None, piece))
    stored = 0
    for file, wanted in by_file.items():
        size, reached = folder.size_of(file), 0
        reading.account.add(folder.prefix + file, "chunks", size)
        for name, piece in sorted(wanted, key=lambda entry: entry[1].offset):
            if piece.offset < reached or piece.offset + piece.length > size:
                problem = "shares bytes with another" if piece.offset < reached else "is cut off"
                raise FormatError(f"a piece in {brief(file)} {problem}").at(name)
            reached = piece.offset + piece.length
        stored += (used := sum(piece.length for _, piece in wanted))
        if reading.audit is not None:
            reading.audit.note_unexplained(f"between the pieces of {file}", size - used)
    claimed = sum(e.nbytes for e in contents.entries.values() if isinstance(e, SplitTensor))
    if claimed > stored:
        reading.nesting.expand(claimed, "the size of the tensors")
    return list(by_file)
