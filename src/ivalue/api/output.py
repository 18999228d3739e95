"""The files of one save or conversion: all are checked first, and then written or none is."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, BinaryIO, Literal, NamedTuple, Self

import numpy as np

from ivalue.errors import UnsupportedValueError, UsageError, describe
from ivalue.formats.array_bytes import FloatCast
from ivalue.formats.safetensors.writer import SafetensorsFile
from ivalue.formats.zip.writer import Sink, ZipWriter
from ivalue.storage.replacement import AnyPath, Replacement, is_stream
from ivalue.values.cells import Cell
from ivalue.values.objects import Box, Object, payload_of

Format = Literal["torch", "libtorch", "safetensors"]


class _Plan(NamedTuple):
    """A file whose contents have been checked, and can now be written."""

    nbytes: int
    """About how large it is."""
    write: Callable[[Sink], object]


class _Counted(NamedTuple):
    sink: Sink
    advance: Callable[[int], object]

    def write(self, data: Any) -> None:
        self.sink.write(data)
        self.advance(len(data))


class Output:
    """Use it in a `with` block: cells stay borrowed until that ends."""

    def __init__(
        self,
        dst: AnyPath | BinaryIO,
        format: Format,
        *,
        keep_foreign: bool = False,
        cast: FloatCast | None = None,
        adapt: bool = False,
    ) -> None:
        """With `adapt`, what the format's safe readers cannot take is given its nearest form.

        Sparse and quantized tensors are then made dense, and the widest integers text.
        """
        self._format = format
        self._keep_foreign, self._cast, self._adapt = keep_foreign, cast, adapt
        self._borrows = ExitStack()
        self._plans: dict[str, _Plan] = {}
        """By path, in the order in which the files take their names. A stream's is empty."""
        self._whole, self._stream = "", None
        if isinstance(dst, str | os.PathLike):
            self._whole = os.fsdecode(dst)
        else:
            self._stream = dst

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._borrows.close()

    @property
    def paths(self) -> list[str]:
        return list(self._plans)

    @property
    def nbytes(self) -> int:
        return sum(plan.nbytes for plan in self._plans.values())

    def add(
        self, value: Any, metadata: Mapping[str, str] | None, shard_size: int | str | None
    ) -> None:
        """Check `value`, and plan its file or its shards."""
        if metadata and self._format != "safetensors":
            raise UsageError(f"only safetensors has metadata; the format here is {self._format}")
        if shard_size is None:
            self._plans[self._whole] = self._plan(value, metadata)
            return
        from ivalue.api.shards import index_path, shard_bytes, split

        whole, largest = self._ordinary_file(), shard_bytes(shard_size)
        shards, index = split(self._named_tensors(value), whole, largest, self._cast)
        self._plans |= {path: self._plan(shard, metadata) for path, shard in shards.items()}
        self._plans[index_path(whole)] = _text(index)

    def add_beside(self, ending: str, data: bytes) -> None:
        """Plan a file named after the destination. It comes first, so that an index stays last."""
        self._plans = {self._ordinary_file() + ending: _text(data), **self._plans}

    def _ordinary_file(self) -> str:
        if not self._whole or is_stream(self._whole):
            raise UsageError("several files cannot be written to a stream; give a path")
        return self._whole

    def write(
        self,
        advance: Callable[[int], object] | None = None,
        replace: bool = True,
        when_written: Callable[[], object] = lambda: None,
    ) -> None:
        """Write every file, or leave everything as it was.

        `advance` hears of each piece, and `when_written` comes before the files take their names.
        """
        if (stream := self._stream) is not None:
            is_raw = isinstance(stream, io.RawIOBase)
            with _buffered(stream) if is_raw else nullcontext(stream) as sink:
                self._plans[""].write(_Counted(sink, advance) if advance else sink)
            return
        guarded = () if replace else (self._whole, *self._plans)
        refuse_existing(guarded)
        with Replacement(self._retiring()) as files:
            for path, plan in self._plans.items():
                with files.create(path) as sink:
                    plan.write(_Counted(sink, advance) if advance else sink)
            when_written()
            refuse_existing(guarded)  # another run may have finished meanwhile

    def _retiring(self) -> list[str]:
        """Return the files that new shards replace. An index over old and new would look whole."""
        if self._whole in self._plans:
            return []
        # The index goes first. transformers would read an old whole file in place of the shards.
        paths = [*map(os.path.realpath, reversed(self._plans)), self._whole]
        return list(filter(os.path.isfile, paths))

    def _plan(self, value: Any, metadata: Mapping[str, str] | None) -> _Plan:
        if self._format == "safetensors":
            file = SafetensorsFile(self._named_tensors(value), metadata, self._cast, self._adapt)
            return _Plan(file.nbytes, file.write)
        if is_script_module(content := self._content(value)) or exported_programs(content):
            return _Plan(0, partial(_write_module, content, self._keep_foreign))
        options = self._borrows, self._keep_foreign, self._cast
        if self._format == "torch":
            from ivalue.formats.picklers.torch_pickler import TorchPickler

            pickled = TorchPickler(*options, self._adapt).dump(value)
        else:
            from ivalue.formats.picklers.libtorch_pickler import LibtorchPickler

            pickled = LibtorchPickler(*options).dump(value)
        return _Plan(pickled.nbytes, pickled.write_archive)

    def _content(self, value: Any) -> Any:
        if isinstance(value, Cell):
            value = self._borrows.enter_context(value.borrow_content())
        return payload_of(value)

    def _named_tensors(self, value: Any) -> dict[Any, Any]:
        if not isinstance(value := self._content(value), Mapping):
            raise UnsupportedValueError(
                f"safetensors and shards hold a flat dict of tensors, got {describe(value)}; "
                "ivalue.state_dict(value) gives one"
            )
        named = dict(value.items())
        if any(issubclass(cls, np.generic | Cell | Box) for cls in set(map(type, named.values()))):
            for name, tensor in named.items():
                is_scalar = isinstance(tensor, np.generic)
                named[name] = np.asarray(tensor) if is_scalar else self._content(tensor)
        return named


def refuse_existing(paths: Iterable[AnyPath]) -> None:
    for path in paths:
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists; pass --force or force=True to replace it")


def _text(data: bytes) -> _Plan:
    return _Plan(len(data), lambda sink: sink.write(data))


@contextmanager
def _buffered(stream: Any) -> Iterator[Any]:
    """Wrap a raw stream, whose `write` may take only a part of what it is given."""
    buffered = io.BufferedWriter(stream)
    try:
        yield buffered
    finally:
        buffered.detach()


def is_script_module(value: object) -> bool:
    """Whether `value` is a ScriptModule. Only a subclass of Object costs the import."""
    if not isinstance(value, Object) or type(value) is Object:
        return False
    from ivalue.runtime.module import ScriptModule

    return isinstance(value, ScriptModule)


def exported_programs(value: Any) -> dict[str, Any] | None:
    """Return by name the models from torch.export that `value` is, or is a dict of."""
    named = value if type(value) is dict else {"model": value}
    if (
        not named
        or not all(map(is_script_module, named.values()))
        or set(map(type, named)) != {str}
    ):
        return None
    from ivalue.exported.module import ExportedModule

    return named if all(isinstance(it, ExportedModule) for it in named.values()) else None


def _write_module(module: Any, keep_foreign: bool, sink: Sink) -> None:
    archive = ZipWriter(sink)
    if programs := exported_programs(module):
        from ivalue.exported.saving import write_programs

        write_programs(programs, archive, keep_foreign)
    else:
        from ivalue.script.saving import write_module

        write_module(module, archive, keep_foreign)
    archive.finish()
