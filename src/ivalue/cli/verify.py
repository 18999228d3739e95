"""`ivalue verify`: a gate for files that are about to be passed on."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from ivalue.api.inputs import shown_name, size_on_disk, unused_lines
from ivalue.api.loading import read_any
from ivalue.api.nested import with_nested
from ivalue.cli.inputs import INPUT_HELP, add_member_option, as_input
from ivalue.cli.progress import byte_progress
from ivalue.display.sizes import byte_text, counted
from ivalue.errors import Error, MissingFileError, UsageError, printable, some_of
from ivalue.formats.account import Account
from ivalue.formats.reading import Access, Audit, Reading
from ivalue.formats.zip.audit import read_script_as_data
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.tensor_record import parts_of

_STATUSES = {"missing": 2, "damaged": 1, "flagged": 3, "clean": 0}  # the gravest first
_CODE, _EXTRA = "code", "extra"
_MOST_LISTED = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 0 for clean, 1 for damaged, 2 for wrong usage, and 3 for foreign names, model code "
        "or unexplained bytes that --allow does not cover, or for what could not be read."
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help=INPUT_HELP)
    add_member_option(parser)
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="WHAT",
        help=f"accept names like 'torch.nn.*', model '{_CODE}' or '{_EXTRA}' bytes; "
        "repeat it or use commas",
    )
    parser.add_argument(
        "--safe-mode",
        action="store_true",
        help="also say whether torch.load(weights_only=True) would accept the file",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON array")


def run(options: argparse.Namespace) -> int:
    allowed = [pattern.strip() for given in options.allow for pattern in given.split(",")]
    reports = []
    for path in options.files:
        account = Account()
        reports.append(_report(path, options.member, allowed, options.safe_mode, account))
        if not options.json:
            passed = ("  " + line for line in unused_lines(account, "no part of the value"))
            print("\n".join([*map(printable, _lines(reports[-1])), *passed]), flush=True)
    if options.json:
        print(json.dumps(reports, indent=2))
    found = {report["status"] for report in reports}
    return next(code for status, code in _STATUSES.items() if status in found)


def _report(
    path: str, member: str | None, allowed: list[str], safe_mode: bool, account: Account
) -> dict[str, Any]:
    audit, name, value, is_missing = Audit(safe_mode=safe_mode), shown_name(path), None, False
    with byte_progress(name, size_on_disk(path)) as progress:
        reading = Reading(Access.SKIPPED, audit=audit, progress=progress, account=account)
        try:
            value = read_any(as_input(path), reading, read_script_as_data, member=member)
            value = with_nested(value, reading, read_script_as_data)
            with_nested(audit.unused_values, reading, read_script_as_data)
        except UsageError:
            raise
        except (Error, OSError, MemoryError) as error:
            is_missing = isinstance(error, MissingFileError) and not os.path.exists(path)
            is_missing = is_missing and not account.parts
            audit.note_error(error, name, is_part=False)
    damage = _damage(value, audit)
    names = [
        name for name in reading.foreign_names if not any(fnmatchcase(name, p) for p in allowed)
    ]
    not_allowed = {
        "foreign_names": names,
        "model_code": bool(audit.model_code) and _CODE not in allowed,
        "unexplained": bool(audit.unexplained) and _EXTRA not in allowed,
    }
    is_flagged = any(not_allowed.values()) or audit.unread
    status = "damaged" if damage else "flagged" if is_flagged else "clean"
    report = {
        "file": name,
        "status": "missing" if is_missing else status,
        "formats": list(reading.formats),
        "damage": damage,
        "crcs": {"checked": audit.checked_records, "absent": audit.unchecked_records},
        "foreign_names": list(reading.foreign_names),
        "model_code": list(dict.fromkeys(audit.model_code)),
        "unexplained": [{"where": where, "bytes": count} for where, count in audit.unexplained],
        "not_allowed": not_allowed,
        "not_read": audit.unread,
        "not_used": [part._asdict() for part in account.unused],
        "notes": account.notes,
    }
    if safe_mode and not damage and not audit.unread:
        reason = audit.safe_mode_refusal
        report["safe_mode"] = {"accepted": reason is None, "reason": reason}
    return report


def _damage(value: Any, audit: Audit) -> list[dict[str, Any]]:
    """Return each problem with the names of the tensors that it touches."""
    if not audit.damaged:
        return []
    from ivalue.values.flattening import state_dict

    names: dict[Any, list[str]] = {}
    with contextlib.suppress(Error):  # the damage is reported even where its tensors have no names
        for name, tensor in state_dict(value).items():
            for part in parts_of(tensor):
                if isinstance(part, TensorRef):
                    names.setdefault(id(part.storage), []).append(name)
    return [
        {"problem": problem, "tensors": names.get(id(root), [])} for problem, root in audit.damaged
    ]


def _listed(texts: list[str]) -> str:
    return some_of([text[:200] for text in texts], _MOST_LISTED)


def _crc_text(checked: int, absent: int) -> str:
    if not checked:
        return "it has no CRCs, so damage to its data cannot be seen"
    return f"{counted(checked, 'CRC')} checked" + f", {absent} absent" * (absent > 0)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    facts = [*report["formats"], _crc_text(**report["crcs"])]
    yield f"{report['file']}: {report['status']}" + f" ({'; '.join(facts)})" * (
        not report["damage"] and bool(report["formats"])
    )
    for damage in report["damage"]:
        tensors = _listed(damage["tensors"])
        yield f"  {damage['problem']}" + f"; it holds {tensors}" * bool(tensors)
    yield from (f"  not read: {problem}" for problem in report["not_read"][:_MOST_LISTED])
    not_allowed = report["not_allowed"]
    if not_allowed["foreign_names"]:
        yield f"  foreign names (--allow NAME): {_listed(not_allowed['foreign_names'])}"
    if not_allowed["model_code"]:
        yield f"  model code (--allow {_CODE}): {_listed(report['model_code'])}"
    if not_allowed["unexplained"]:
        places = [f"{byte_text(part['bytes'])} {part['where']}" for part in report["unexplained"]]
        yield f"  unexplained bytes (--allow {_EXTRA}): {_listed(places)}"
    if "safe_mode" in report:
        reason = report["safe_mode"]["reason"]
        yield f"  torch's safe mode {'accepts it' if reason is None else f'refuses it: {reason}'}"
