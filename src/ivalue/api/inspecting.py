"""`inspect`: what an input holds, and what takes the space."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, overload

from ivalue.api.input_facts import Progress, no_progress
from ivalue.api.name_patterns import listed
from ivalue.api.summary.inspection import PATHS, Inspection
from ivalue.api.summary.report import Options, Summaries, Summary
from ivalue.errors import UsageError, describe
from ivalue.tensors.basics import is_tensor

if TYPE_CHECKING:
    from pathlib import Path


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
    progress: Progress = no_progress,
) -> Summary | Summaries:
    """Return the `Summary` of whatever `open` takes, of an open checkpoint, or of a loaded value.

    A list of paths gives a list of summaries. `depth` stops at that many steps of the dotted names,
    `select` keeps the names that match a pattern, and `all` folds nothing. Only `stats` reads the
    data of tensors, and none of a model's code runs.
    """
    if depth is not None and not (isinstance(depth, int) and depth >= 0):
        raise UsageError(f"depth must be a whole number from 0 up, got {describe(depth)}")
    if sort not in (None, "size"):
        raise UsageError(f"sort must be 'size' or None, got {describe(sort)}")
    patterns = listed("select", select)
    options = Options(depth, sort is not None, stats, not all)

    def summary_of(source: Any) -> Summary:
        inspection = Inspection(options, patterns, progress)
        if isinstance(source, (*PATHS, bytes, bytearray, memoryview)) or _is_stream(source):
            return inspection.of_input(source, member, storage_options)
        if member is not None:
            raise UsageError("member= picks a file of a folder or archive; a value takes select=")
        from ivalue.api.opening import Checkpoint

        if isinstance(source, Checkpoint):
            return inspection.of_value(source.value, source._reading)
        return inspection.of_value(source)

    is_list = isinstance(src, list | tuple) and src
    if is_list and not any(not isinstance(each, PATHS) for each in src):
        return Summaries(map(summary_of, src))
    return summary_of(src)


def _is_stream(source: Any) -> bool:
    # By its class, since a loaded object may have an attribute of any name.
    return hasattr(type(source), "read") and not is_tensor(source)
