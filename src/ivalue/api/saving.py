"""`save`, and the plans of the files that it writes."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, BinaryIO, Literal, NamedTuple, get_args

from ivalue.errors import UnsupportedValueError, UsageError, brief, describe
from ivalue.formats.picklers.libtorch_pickler import LibtorchPickler
from ivalue.formats.picklers.pickler import Pickled
from ivalue.formats.picklers.torch_pickler import TorchPickler
from ivalue.formats.safetensors.writer import SafetensorsFile
from ivalue.formats.zip.writer import Sink, ZipWriter
from ivalue.storage.replacement import AnyPath, Replacement
from ivalue.types.dtypes import DType
from ivalue.values.cells import Cell
from ivalue.values.objects import Object, payload_of

Format = Literal["torch", "libtorch", "safetensors"]
FORMATS: tuple[Format, ...] = get_args(Format)


class Plan(NamedTuple):
    """A file whose contents have been checked, and can now be written."""

    nbytes: int
    """About how large it is."""
    write: Callable[[Sink], object]


def save(
    obj: Any,
    dst: AnyPath | BinaryIO,
    *,
    format: Format | None = None,
    keep_foreign: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `obj` to a path or a binary file.

    `format` is "torch", "libtorch" (typed, for C++) or "safetensors"; by default it is
    "safetensors" for that suffix and "torch" for any other. Only the bytes that the saved tensors
    reach are written, and equal values give equal files. A file at `dst` is replaced only once the
    new one is complete.

    `keep_foreign` writes back the classes and calls that a loaded file named, which the next
    reader may run. `metadata` goes into the header of a safetensors file.
    """
    is_path = isinstance(dst, str | os.PathLike)
    if not is_path and (isinstance(dst, io.TextIOBase) or not hasattr(dst, "write")):
        raise UsageError(f"expected a path or a binary file to save to, got {describe(dst)}")
    format = choose_format(dst if is_path else getattr(dst, "name", None), format)
    with planned(obj, format, keep_foreign=keep_foreign, metadata=metadata) as plan:
        if isinstance(dst, str | os.PathLike):
            if os.fsdecode(dst).endswith(".ptl") and is_script_module(obj) and os.path.exists(dst):
                raise UsageError(f"{dst} would lose its mobile bytecode; save under another name")
            with Replacement() as files, files.create(dst) as stream:
                plan.write(stream)
        else:
            with _buffered(dst) as stream:
                plan.write(stream)


def choose_format(name: object, format: Format | None) -> Format:
    """Return `format`, or else the one that the suffix of a file's name stands for."""
    if format is None:
        text = os.fspath(name) if isinstance(name, str | os.PathLike) else ""
        return "safetensors" if text.lower().endswith(".safetensors") else "torch"
    if format not in FORMATS:
        raise UsageError(f"unknown format {brief(format)}; the formats are {', '.join(FORMATS)}")
    return format


@contextmanager
def _buffered(stream: BinaryIO) -> Iterator[Any]:
    """Wrap a raw stream, whose `write` may take only a part of what it is given."""
    if not isinstance(stream, io.RawIOBase):
        yield stream
        return
    buffered = io.BufferedWriter(stream)
    try:
        yield buffered
    finally:
        buffered.detach()


@contextmanager
def planned(
    value: Any,
    format: Format,
    *,
    keep_foreign: bool = False,
    metadata: Mapping[str, str] | None = None,
    floats: DType | None = None,
    adapt: bool = False,
) -> Iterator[Plan]:
    """Check `value` and give the plan of its file. Cells stay borrowed until the block ends.

    Floats are cast to `floats`. With `adapt`, what the format's safe readers cannot take is given
    its nearest form: sparse and quantized tensors dense, and the widest integers text.
    """
    if metadata and format != "safetensors":
        raise UsageError(f"only safetensors has metadata; the format here is {format}")
    with ExitStack() as borrows:
        content = _content(value, borrows)
        if format == "safetensors":
            tensors = _named_tensors(content, borrows)
            file = SafetensorsFile(tensors, metadata, floats, dense=adapt)
            yield Plan(file.nbytes, file.write)
        elif is_script_module(content):
            yield Plan(0, partial(_write_module, content, keep_foreign))
        else:
            dialect = partial(TorchPickler, adapt=adapt) if format == "torch" else LibtorchPickler
            with dialect(keep_foreign=keep_foreign, floats=floats) as pickler:
                pickled = pickler.dump(value)
                yield Plan(pickled.nbytes, partial(_write_archive, pickled))


def _content(value: Any, borrows: ExitStack) -> Any:
    if isinstance(value, Cell):
        value = borrows.enter_context(value.borrow_content())
    return payload_of(value)


def _named_tensors(value: Any, borrows: ExitStack) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise UnsupportedValueError(
            f"safetensors holds a flat dict of tensors, got {describe(value)}; "
            "ivalue.state_dict(value) gives one"
        )
    return {name: _content(tensor, borrows) for name, tensor in value.items()}


def is_script_module(value: object) -> bool:
    """Whether `value` is a ScriptModule. Only a subclass of Object costs the import."""
    if not isinstance(value, Object) or type(value) is Object:
        return False
    from ivalue.script.module import ScriptModule

    return isinstance(value, ScriptModule)


def _write_module(module: Any, keep_foreign: bool, sink: Sink) -> None:
    from ivalue.script.saving import write_module

    archive = ZipWriter(sink)
    write_module(module, archive, keep_foreign)
    archive.finish()


def _write_archive(pickled: Pickled, sink: Sink) -> None:
    # There is no .format_version: it tells torch to compute offsets instead of reading them.
    archive = ZipWriter(sink)
    pickled.write(archive)
    archive.add("byteorder", sys.byteorder.encode())
    archive.add("version", b"3\n")
    archive.finish()
