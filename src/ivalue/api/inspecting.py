"""`inspect`: what an input holds, and what takes the space."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from ivalue.api.inputs import shown_name, size_on_disk
from ivalue.api.loading import read_any
from ivalue.api.nested import with_nested
from ivalue.api.opening import Checkpoint
from ivalue.api.summary.parts import Part, parts_of_value
from ivalue.api.summary.report import Options, Origin, Summaries, Summary
from ivalue.api.summary.rows import unmangled
from ivalue.api.summary.sizes import add_up, measure_tensors, unlisted_tensors
from ivalue.errors import UsageError, describe
from ivalue.formats.reading import Access, Reading
from ivalue.formats.zip.archive import Archive
from ivalue.values.collector import collector_paused
from ivalue.values.objects import Object

if TYPE_CHECKING:
    from pathlib import Path

    from ivalue.api.converting import Progress

_PATHS = (str, os.PathLike)


class _Settings(TypedDict, total=False):
    depth: int | None
    select: str | Iterable[str]
    sort: Literal["size"] | None
    stats: bool
    all: bool
    member: str | None
    storage_options: Mapping[str, Any] | None
    progress: Progress


@overload
def inspect(  # type: ignore[overload-overlap]
    src: list[str] | list[Path], **settings: Unpack[_Settings]
) -> Summaries: ...
@overload
def inspect(src: object, **settings: Unpack[_Settings]) -> Summary: ...
def inspect(
    src: Any,
    *,
    depth: int | None = None,
    select: str | Iterable[str] = (),
    sort: Literal["size"] | None = None,
    stats: bool = False,
    all: bool = False,
    member: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = lambda total: nullcontext(lambda count: None),
) -> Summary | Summaries:
    """Return the `Summary` of whatever `open` takes, of an open checkpoint, or of a loaded value.

    A list of paths gives a list of summaries. `depth` stops at that many steps of the dotted names,
    `select` keeps the names that match a pattern, and `all` folds nothing. Only `stats` reads the
    data of tensors, and none of a model's code runs.
    """
    if depth is not None and not (isinstance(depth, int) and depth >= 0):
        raise UsageError(f"depth must be a whole number, got {describe(depth)}")
    if sort not in (None, "size"):
        raise UsageError(f"sort must be 'size' or None, got {describe(sort)}")
    patterns = (
        list(select) if isinstance(select, Iterable) and type(select) is not str else [select]
    )
    if any(not isinstance(pattern, str) for pattern in patterns):
        raise UsageError(f"select must be patterns of names, got {describe(select)}")
    options = Options(depth, sort is not None, stats, not all)

    def summary_of(source: Any) -> Summary:
        inspection = _Inspection(options, patterns, progress)
        if isinstance(source, (*_PATHS, bytes, bytearray, memoryview)) or _is_stream(source):
            return inspection.of_input(source, member, storage_options)
        if member is not None:
            raise UsageError("member= picks a file of a folder or archive; a value takes select=")
        return inspection.of_value(source)

    is_list = isinstance(src, list | tuple) and src
    if is_list and not any(not isinstance(each, _PATHS) for each in src):
        return Summaries(map(summary_of, src))
    return summary_of(src)


def _is_stream(source: Any) -> bool:
    # By its class, since a loaded object may have an attribute of any name.
    return hasattr(type(source), "read") and not hasattr(type(source), "read_box")


class _Inspection:
    def __init__(self, options: Options, patterns: list[str], progress: Progress) -> None:
        self._options, self._patterns, self._progress = options, patterns, progress
        self._archives: list[tuple[Any, int, dict[Any, Any]]] = []
        """Each model that was read, with its version and the examples that it was traced with."""

    def of_input(self, src: Any, member: str | None, storage_options: Any) -> Summary:
        reading = Reading(Access.SKIPPED)
        # A folder may have more files than can be open at once.
        reading.files.are_kept = reading.checks_all = self._options.stats
        try:
            options = {"member": member, "storage_options": storage_options}
            value = with_nested(read_any(src, reading, self._read_script, **options), reading)
            path = os.fsdecode(src) if isinstance(src, _PATHS) else None
            nbytes = (size_on_disk(path) if path else 0) or reading.nesting.stored
            name = "-" if src is getattr(sys.stdin, "buffer", None) else path and shown_name(path)
            return self._summary(value, Origin(name, nbytes, reading))
        finally:
            reading.files.close()

    def of_value(self, value: Any) -> Summary:
        if isinstance(value, Checkpoint):
            return self._summary(value.value, Origin(None, None, value._reading))
        reading = Reading(Access.SKIPPED)
        return self._summary(with_nested(value, reading), Origin(None, None, reading))

    def _read_script(self, archive: Archive, reading: Reading) -> Any:
        from ivalue.api.summary.models import traced_inputs
        from ivalue.script.loading import load_module

        module = load_module(archive, reading, run_code=False)
        self._archives.append((module, archive.version, traced_inputs(archive, reading)))
        return module

    @collector_paused()
    def _summary(self, value: Any, origin: Origin) -> Summary:
        parts = parts_of_value(value, self._patterns)
        tensors = [part for part in parts if part.tensor is not None]
        tensors += [] if self._patterns else unlisted_tensors(value, parts)
        measure_tensors(tensors, counts_gaps=not self._patterns)
        if self._options.stats:
            from ivalue.api.summary.statistics import statistics_of

            found = statistics_of([part.tensor for part in tensors], self._progress)
            for part, figures in zip(tensors, found, strict=True):
                part.figures, part.is_notable = figures, bool(figures and not figures.is_finite)
        add_up(parts)
        return Summary(parts, tensors, origin, self._options, *self._models(parts))

    def _models(self, parts: list[Part]) -> tuple[dict[str, Any] | None, dict[Part, str]]:
        """Return the facts of the only model, or else the signature of each."""
        objects = [part for part in parts if isinstance(part.content, Object) and not part.same_as]
        if not objects:
            return None, {}
        from ivalue.api.summary.models import facts_of, signature_of
        from ivalue.runtime.module import ScriptModule

        inner = {child for part in objects for child in part.children or ()}
        models = [p for p in objects if p not in inner and isinstance(p.content, ScriptModule)]
        if len(models) != 1:
            callable_ones = [part for part in models if "forward" in part.content.method_names()]
            return None, {p: unmangled(signature_of(p.content, "forward")) for p in callable_ones}
        _, version, examples = self._archives[0] if len(self._archives) == 1 else (None, None, {})
        return {"version": version, **facts_of(models[0].content, examples)}, {}
