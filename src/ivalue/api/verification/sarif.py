"""Verdicts in SARIF 2.1.0, which code-scanning services read."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ivalue import __version__
from ivalue.api.verification.verdict import LABELS, Verdict, detail_of
from ivalue.errors import printable
from ivalue.formats.audit.findings import Finding, Kind
from ivalue.storage.urls import is_url

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_RULES: dict[Kind, tuple[str, str]] = {
    "dangerous": ("error", "A name that runs code, or reaches files, processes or the network"),
    "name": ("warning", "A class or function that is not known to be harmless"),
    "code": ("warning", "Code that comes with the model"),
    "extra": ("warning", "Bytes that are no part of the value"),
    "damage": ("error", "A file that is damaged, or is not the checkpoint that it should be"),
    "unread": ("warning", "A file that could not be looked into"),
}


def to_sarif(verdicts: Sequence[Verdict]) -> dict[str, Any]:
    rules = [
        {"id": kind, "shortDescription": {"text": text}, "defaultConfiguration": {"level": level}}
        for kind, (level, text) in _RULES.items()
    ]
    passed_over = [
        {"level": "note", "message": _message(f"{verdict.file}: passed over {part.name}")}
        for verdict in verdicts
        for part in verdict.passed_over
    ]
    run = {
        "tool": {"driver": {"name": "ivalue", "version": __version__, "rules": rules}},
        "invocations": [
            {
                "executionSuccessful": all(verdict.status != "missing" for verdict in verdicts),
                "toolExecutionNotifications": passed_over,
            }
        ],
        "results": [_result(finding) for verdict in verdicts for finding in verdict.findings],
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _message(text: str) -> dict[str, str]:
    """Brackets would let text from a file make a link, and braces a placeholder."""
    escapes = {"\\": "\\\\", "[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}
    return {"text": printable(text).translate(str.maketrans(escapes))}


def _result(finding: Finding) -> dict[str, Any]:
    location: dict[str, Any] = {
        "physicalLocation": {"artifactLocation": {"uri": _uri(finding.file)}}
    }
    if finding.path:
        location["logicalLocations"] = [{"fullyQualifiedName": finding.path}]
    facts = ("status", "file", "name", "path", "arguments")
    return {
        "ruleId": finding.kind,
        "level": _RULES[finding.kind][0],
        "message": _message(f"{LABELS[finding.kind]}: {finding.file}: {detail_of(finding)}"),
        "locations": [location],
        "properties": {fact: getattr(finding, fact) for fact in facts},
    }


def _uri(file: str) -> str:
    """Locate a member of an archive by the archive, since that is what a service can show."""
    if is_url(file):
        return quote(file, safe=":/%", errors="replace")
    path = Path(file)
    path = next(filter(os.path.isfile, reversed(path.parents)), path)
    return path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
