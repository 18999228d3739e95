"""Archives as folders, and compressed files as their content."""

from __future__ import annotations

import copy
import posixpath
from collections.abc import Callable, Generator, Iterator
from importlib import import_module
from typing import Any

from ivalue.errors import Error, FormatError, MissingFileError, brief
from ivalue.storage.folders import Entry, Folder, steps_of
from ivalue.storage.scratch import spooled_source
from ivalue.storage.source import Source, SourceFile, joined_archives

Expand = Callable[[int, str], object]
"""Is told of bytes that are not stored, before they are made. It raises to refuse them."""

_STEP = 1 << 20
LONGEST_NAME, _MOST_STEPS, MOST_LINKS = 4096, 64, 8
_DECOMPRESSORS = {"gzip": "isal.igzip", "bzip2": "bz2", "xz": "lzma", "lzma": "lzma"}


def decompressed(source: Source, kind: str) -> Generator[bytes]:
    """Yield the content of a gzip, bzip2, xz or LZMA file in pieces."""
    module = import_module(_DECOMPRESSORS[kind])
    with source.sequential(0, source.size) as ordered, module.open(SourceFile(ordered)) as file:
        while True:
            try:
                piece = file.read(_STEP)
            except (Error, MemoryError):
                raise
            except Exception as error:  # each library has its own, and some are OSErrors
                raise FormatError(f"the {kind} file is cut off or damaged: {error}") from None
            if not piece:
                return
            yield piece


class ArchiveFolder(Folder):
    """The members of an archive. Nothing is written under their names, which lead nowhere else."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._tree: dict[str, Any] = {}
        """Each name with the tree of its folder, or with its size and the member."""

    def add(self, path: str, size: int | None, member: Any) -> None:
        """Enter a member. One with no `size` is not a file."""
        steps = [step for step in path.replace("\\", "/").split("/") if step not in ("", ".")]
        if not steps or len(path) > LONGEST_NAME or len(steps) > _MOST_STEPS:
            raise FormatError(f"the archive has a member with the name {brief(path)}")
        tree = self._tree
        for step in steps[:-1]:
            if type(tree := tree.setdefault(step, {})) is not dict:
                break
        if type(tree) is not dict or steps[-1] in tree:
            raise FormatError(f"the archive holds {brief(path)} twice, so readers may disagree")
        tree[steps[-1]] = size, member

    def entries(self) -> list[Entry]:
        return [
            Entry(name, "folder")
            if type(held) is dict
            else Entry(name, "other" if held[0] is None else "file", held[0])
            for name, held in sorted(self._tree.items())
        ]

    def _find(self, name: str) -> Any:
        held: Any = self._tree
        for step in (name,) if name in held else steps_of(name):
            if type(held) is not dict or step not in held:
                raise MissingFileError(f"{brief(name)} is missing")
            held = held[step]
        return held

    def _member(self, name: str) -> Any:
        if type(held := self._find(name)) is dict or held[0] is None:
            is_link = type(held) is not dict and held[1] is None
            why = ", but a link to one that the archive lacks" * is_link
            raise FormatError(f"{brief(name)} is not a regular file{why}")
        return held[1]

    def child(self, name: str) -> Folder:
        other = copy.copy(self)
        other._tree = self._find(name)
        return other

    def open(self, name: str) -> Source:
        source = self.open_member(self._member(name))
        source.name = name
        return source

    def head(self, name: str, count: int) -> bytes:
        """Return the first bytes of a file, without unpacking the rest."""
        return self.head_of_member(self._member(name), count)

    def check_names(self) -> None:
        """Raise if a name in the whole archive is damaged, unless listing it has shown that."""

    def open_member(self, member: Any) -> Source:
        raise NotImplementedError

    def head_of_member(self, member: Any, count: int) -> bytes:
        raise NotImplementedError


class TarFolder(ArchiveFolder):
    """The files of a tar archive, read in place. Links count where they lead to one of them."""

    def __init__(self, source: Source, expand: Expand, count: Callable[[int], object]) -> None:
        super().__init__(source.name)
        self._source, self._expand = source, expand
        headers, self.end = _tar_headers(source, count)
        by_path = {posixpath.normpath(header.name): header for header in headers}
        for header in headers:
            if not header.isdir():
                target = _link_target(header, by_path)
                is_file = target is not None and target.isreg()
                self.add(header.name, target.size if is_file else None, target)
        self._opened: set[int] = set()

    def open_member(self, member: Any) -> Source:
        # Through links and holes, few bytes could stand for many.
        if member.offset in self._opened or member.issparse():
            self._expand(member.size, "the content of the archive")
        self._opened.add(member.offset)
        if member.issparse():
            return spooled_source(self._with_holes(member), "")
        return self._source.part(member.offset_data, member.size)

    def head_of_member(self, member: Any, count: int) -> bytes:
        if not member.issparse():
            return self._source.read(member.offset_data, min(count, member.size))
        head = b""
        for piece in self._with_holes(member):
            if len(head := head + piece[:count]) >= count:
                break
        return head[:count]

    def _with_holes(self, member: Any) -> Iterator[bytes]:
        """Yield the content of a sparse file, whose runs of zeros `tar -S` and bsdtar leave out."""
        at, filled = member.offset_data, 0
        runs = [run for run in member.sparse if run[1]]
        for start, size in [*runs, (member.size, 0)]:
            if not filled <= start <= start + size <= member.size:
                raise FormatError(f"the map of the sparse file {brief(member.name)} is damaged")
            for offset in range(filled, start, _STEP):
                yield bytes(min(_STEP, start - offset))
            for offset in range(0, size, _STEP):
                yield self._source.read(at + offset, min(_STEP, size - offset))
            at, filled = at + size, start + size


def _link_target(header: Any, by_path: dict[str, Any]) -> Any:
    for _ in range(MOST_LINKS):
        if header is None or not (header.issym() or header.islnk()):
            break
        base = posixpath.dirname(header.name) if header.issym() else ""
        header = by_path.get(posixpath.normpath(posixpath.join(base, header.linkname)))
    return header


def _tar_headers(source: Source, count: Callable[[int], object]) -> tuple[list[Any], int]:
    """Return the header of each member, and where the last one ends."""
    import tarfile

    class Bounded(SourceFile):
        def read(self, count: int = -1) -> bytes:
            # Only headers are read. Some releases of Python take quadratic time on long ones.
            if not 0 <= count <= 4 * LONGEST_NAME:
                raise tarfile.ReadError("an extended header is too long")
            return super().read(count) or b""

    headers, end = [], 0
    try:
        with tarfile.TarFile(fileobj=Bounded(source), mode="r") as archive:
            while (header := archive.next()) is not None:
                count(1)
                if (
                    header.size < 0
                    or archive.offset <= end
                    or archive.pax_headers.keys() - {"comment"}
                ):
                    raise tarfile.ReadError("a header makes no sense")
                if header.isreg() and not header.issparse():
                    source.require(header.offset_data, header.size, brief(header.name))
                headers.append(header)
                end = archive.offset
    except Error:
        raise
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise FormatError(f"the tar file is cut off or damaged at byte {end}: {error}") from None
    # TarFile takes a damaged header, or the end of a cut-off file, for the end of the archive.
    if source.peek(min(end, source.size), tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise FormatError(f"the tar file is cut off or damaged at byte {end}")
    if b"ustar" in source.peek(end, tarfile.RECORDSIZE + 3 * tarfile.BLOCKSIZE):
        raise joined_archives()
    return headers, end
