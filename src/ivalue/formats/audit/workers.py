"""Share the files of a large local folder between processes, since pickles are read in Python."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import NamedTuple

from ivalue.formats.account import Part
from ivalue.formats.audit.findings import AuditLog, Finding
from ivalue.formats.reading import Reading
from ivalue.storage.threads import share_cores

Work = Callable[[Sequence[str]], object]

_TASKS_PER_PROCESS = 8
_job: tuple[Work, Reading, AuditLog]
"""Is set in each worker, which inherits it by the fork."""


class _Result(NamedTuple):
    findings: list[Finding]
    parts: dict[str, Part]
    notes: list[str]
    formats: dict[str, None]
    foreign_names: dict[str, None]
    checked_records: int
    unchecked_records: int
    safe_mode_refusal: str | None
    checked_bytes: int


def run_in_processes(work: Work, names: Sequence[str], reading: Reading, audit: AuditLog) -> None:
    """Do `work` on runs of the names, and take over what it finds, in the order of the names."""
    step = -(-len(names) // (audit.processes * _TASKS_PER_PROCESS))
    tasks = [names[at : at + step] for at in range(0, len(names), step)]
    context, done = multiprocessing.get_context("fork"), 0
    try:
        with ProcessPoolExecutor(audit.processes, context, _start, (work, reading, audit)) as pool:
            for result in pool.map(_run, tasks):
                _merge(result, reading, audit)
                done += step
    except (BrokenExecutor, OSError, NotImplementedError):  # killed, or the system has no pools
        work(names[done:])


def _start(work: Work, reading: Reading, audit: AuditLog) -> None:
    global _job
    share_cores(audit.processes)
    _job, audit.processes = (work, reading, audit), 1


def _run(names: Sequence[str]) -> _Result:
    work, reading, audit = _job
    account, counts = reading.account, list[int]()
    known = set(account.parts)
    audit.findings, audit.checked_records, audit.unchecked_records = [], 0, 0
    account.notes, reading.progress = [], counts.append
    work(names)
    return _Result(
        audit.findings,
        {name: account.parts.pop(name) for name in list(account.parts) if name not in known},
        account.notes,
        reading.formats,
        reading.foreign_names,
        audit.checked_records,
        audit.unchecked_records,
        audit.safe_mode_refusal,
        sum(counts),
    )


def _merge(result: _Result, reading: Reading, audit: AuditLog) -> None:
    audit.findings += result.findings
    audit.checked_records += result.checked_records
    audit.unchecked_records += result.unchecked_records
    audit.note_refusal(result.safe_mode_refusal)
    reading.account.parts |= result.parts
    reading.account.notes += result.notes
    reading.formats |= result.formats
    reading.foreign_names |= result.foreign_names
    reading.progress(result.checked_bytes)
