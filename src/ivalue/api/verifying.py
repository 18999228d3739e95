"""`ivalue.verify`: is this input safe to pass on?"""

from __future__ import annotations

import os
import posixpath
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ivalue.api.loading import read_exported
from ivalue.api.verification.allowed import Allowed
from ivalue.api.verification.verdict import Verdict
from ivalue.errors import MissingFileError, UsageError, describe
from ivalue.formats.account import Account
from ivalue.formats.audit.archives import read_script_as_data
from ivalue.formats.audit.auditor import Auditor
from ivalue.formats.audit.files import FAILURES, examine
from ivalue.formats.audit.findings import STATUSES
from ivalue.formats.file_kinds import HEAD_BYTES, kind_of
from ivalue.formats.opening import read_input
from ivalue.formats.reading import Access, Reading
from ivalue.formats.sharded import index
from ivalue.storage.folders import Folder
from ivalue.storage.locating import locate
from ivalue.storage.source import Readable, Source
from ivalue.storage.urls import is_url, redacted

_OTHER_NAME = re.compile(
    r"(?i)(\.(md|rst|txt|jsonl?|ya?ml|toml|cfg|ini|csv|log|html?|xml|svg|png|jpe?g|gif|webp|pdf)"
    r"|^\.git\w+|^(tokenizer|spiece|.*\.bpe)\.model)$"
)


def verify(
    src: Readable,
    *,
    allow: str | Iterable[str] = (),
    member: str | None = None,
    safe_mode: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    processes: int = 1,
    progress: Callable[[int], object] = lambda count: None,
) -> Verdict:
    """Check all that a file, folder, archive, URL or buffer holds. Nothing in it is run.

    `allow` takes names, patterns such as "mylib.*", the set "torch.nn", "code" and "extra". A bad
    input gives a verdict, and only one that does not exist raises. `safe_mode` adds whether
    `torch.load(weights_only=True)` would accept it. `progress` gets each count of bytes checked.
    On Linux, up to `processes` forked processes share the files of a large local folder.
    """
    if member is not None and not isinstance(member, str):
        raise UsageError(f"member must be a name, got {describe(member)}")
    allowed = Allowed(allow)
    audit = Auditor(safe_mode=safe_mode, is_allowed=allowed.has_name)
    audit.processes = processes if sys.platform == "linux" else 1
    reading = Reading(Access.SKIPPED, audit=audit, progress=progress, account=Account(False))
    reading.read_script, reading.read_exported = read_script_as_data, read_exported
    name = os.fsdecode(src) if isinstance(src, str | os.PathLike) else ""
    name, found = redacted(name) if is_url(name) else name, None
    is_index = False
    with audit.of_part("", reading):
        try:
            try:
                found = locate(src, storage_options)
                name = name or found.name
                is_index = member is None and _is_index(found)
                _read(found, member, is_index, reading, audit)
            finally:
                reading.files.close()
        except FAILURES as error:
            is_missing = isinstance(error, MissingFileError) and (found is None or member)
            if is_missing or isinstance(error, UsageError):
                raise
            audit.note_error(error)
    name = name.rstrip("/") or name
    base = posixpath.dirname(name) if is_index else name
    for finding in audit.findings:
        finding.file = f"{base}/{finding.file}" if base and finding.file else finding.file or name
    return _verdict(name, reading, audit, allowed)


def _is_index(found: Source | Folder) -> bool:
    if isinstance(found, Folder) or kind_of(found.peek(0, HEAD_BYTES)) != "json":
        return False
    return index.is_index(found)


def _read(
    found: Source | Folder, member: str | None, is_index: bool, reading: Reading, audit: Auditor
) -> None:
    if isinstance(found, Folder) or member is not None or is_index:
        audit.name_damaged_tensors(read_input(found, reading, member))
        return
    with found as source:
        reading.nesting.store(source.size)
        name, kind = os.path.basename(source.name), kind_of(source.peek(0, HEAD_BYTES))
        # Only a name can say that this is meant to be something else, as LICENSE or logo.png is.
        is_local_text = kind == "text" and source.parent is not None and not source.is_remote
        is_other = is_local_text or _OTHER_NAME.search(name) is not None
        examine(source, name, reading, audit, is_expected=not is_other)


def _verdict(name: str, reading: Reading, audit: Auditor, allowed: Allowed) -> Verdict:
    order = list(STATUSES)
    found = sorted(audit.findings, key=lambda finding: order.index(finding.kind))
    findings = [finding for finding in found if finding.kind not in allowed.kinds]
    safe_mode = None
    if audit.asks_safe_mode and not any(each.kind in ("damage", "unread") for each in findings):
        reason = audit.safe_mode_refusal or (None if reading.formats else "it is no checkpoint")
        safe_mode = {"accepted": reason is None, "reason": reason}
    return Verdict(
        file=name,
        status=findings[0].status if findings else "clean",
        findings=findings,
        allowed=[finding for finding in found if finding.kind in allowed.kinds],
        passed_over=reading.account.unused,
        formats=list(reading.formats),
        foreign_names=list(reading.foreign_names),
        crcs={"checked": audit.checked_records, "absent": audit.unchecked_records},
        notes=reading.account.notes,
        safe_mode=safe_mode,
    )
