"""Read an input without its data, and measure its parts."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

from ivalue.api.input_facts import Progress, no_progress, shown_name, size_on_disk
from ivalue.api.loading import read_any
from ivalue.api.nested_files import with_nested
from ivalue.api.summary.parts import Part, parts_of_value
from ivalue.api.summary.report import Options, Origin, Summary
from ivalue.api.summary.rows import unmangled
from ivalue.api.summary.totals import add_up, measure_tensors, unlisted_tensors
from ivalue.formats.reading import Access, Reading
from ivalue.formats.zip.archive import Archive
from ivalue.values.collector import collector_paused
from ivalue.values.objects import Object

PATHS = (str, os.PathLike)
_DEFAULTS = Options(depth=None, by_size=False, stats=False, is_brief=True)


class Inspection:
    """Makes the summary of one input."""

    def __init__(
        self,
        options: Options = _DEFAULTS,
        patterns: Sequence[str] = (),
        progress: Progress = no_progress,
    ) -> None:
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
            path = os.fsdecode(src) if isinstance(src, PATHS) else None
            nbytes = (size_on_disk(path) if path else 0) or reading.nesting.stored
            name = "-" if src is getattr(sys.stdin, "buffer", None) else path and shown_name(path)
            return self._summary(value, Origin(name, nbytes, reading))
        finally:
            reading.files.close()

    def of_value(self, value: Any, reading: Reading | None = None) -> Summary:
        """Summarize a loaded value, or that of an open checkpoint with its `reading`."""
        if reading is None:
            value = with_nested(value, reading := Reading(Access.SKIPPED))
        return self._summary(value, Origin(None, None, reading))

    def _read_script(self, archive: Archive, reading: Reading) -> Any:
        from ivalue.api.summary.model_facts import traced_inputs
        from ivalue.script.loading import load_module

        module = load_module(archive, reading, run_code=False)
        self._archives.append((module, archive.version, traced_inputs(archive, reading)))
        return module

    def _summary(self, value: Any, origin: Origin) -> Summary:
        with collector_paused():
            parts = parts_of_value(value, self._patterns)
            tensors = [part for part in parts if part.tensor is not None]
            tensors += [] if self._patterns else unlisted_tensors(value, parts)
            measure_tensors(tensors, counts_gaps=not self._patterns)
        if self._options.stats:
            from ivalue.api.summary.statistics import statistics_of

            found = statistics_of([part.tensor for part in tensors], self._progress)
            for part, statistics in zip(tensors, found, strict=True):
                part.statistics, part.has_non_finite = (
                    statistics,
                    bool(statistics and not statistics.is_finite),
                )
        add_up(parts)
        return Summary(parts, tensors, origin, self._options, *self._models(parts))

    def _models(self, parts: list[Part]) -> tuple[dict[str, Any] | None, dict[Part, str]]:
        """Return the facts of the only model, or else the signature of each."""
        objects = [part for part in parts if isinstance(part.content, Object) and not part.same_as]
        if not objects:
            return None, {}
        from ivalue.api.summary.model_facts import facts_of, signature_of
        from ivalue.runtime.module import ScriptModule

        inner = {child for part in objects for child in part.children or ()}
        models = [p for p in objects if p not in inner and isinstance(p.content, ScriptModule)]
        if len(models) != 1:
            callable_ones = [part for part in models if "forward" in part.content.method_names()]
            return None, {p: unmangled(signature_of(p.content, "forward")) for p in callable_ones}
        _, version, examples = self._archives[0] if len(self._archives) == 1 else (None, None, {})
        return {"version": version, **facts_of(models[0].content, examples)}, {}
