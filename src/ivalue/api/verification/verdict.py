"""The result of `verify`, as text, as HTML and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from ivalue.display.quantities import byte_text, counted
from ivalue.errors import printable, some_of
from ivalue.formats.account import Part
from ivalue.formats.audit.findings import STATUSES, Finding, Kind

if TYPE_CHECKING:
    from ivalue.display.html import Tone

GRAVEST_FIRST = ("dangerous", "missing", "flagged", "damaged", "unreadable", "clean")
LABELS: dict[Kind, str] = {
    "dangerous": "dangerous",
    "name": "unknown name",
    "code": "model code",
    "extra": "unexplained bytes",
    "damage": "damaged",
    "unread": "not read",
}
_MOST_LISTED = 20


def detail_of(finding: Finding) -> str:
    """Say all that a finding says, apart from its kind and its file."""
    size = "" if finding.size is None else byte_text(finding.size) + " "
    tensors = some_of([name[:200] for name in finding.tensors], _MOST_LISTED)
    return size + finding.message + f"; it holds {tensors}" * bool(tensors)


@dataclass(frozen=True, repr=False)
class Verdict:
    """What `ivalue.verify` found in one input. It prints as the command does."""

    file: str
    status: str
    """One of dangerous, flagged, damaged, unreadable and clean."""
    findings: list[Finding]
    """All that is not allowed, the gravest first."""
    allowed: list[Finding] = field(default_factory=list)
    """The model code and unexplained bytes that were allowed."""
    passed_over: list[Part] = field(default_factory=list)
    """The files that are no checkpoint, pickle, archive or code, or that were not asked for."""
    formats: list[str] = field(default_factory=list)
    foreign_names: list[str] = field(default_factory=list)
    """Also those that were allowed."""
    crcs: dict[str, int] = field(default_factory=lambda: {"checked": 0, "absent": 0})
    """How many were `checked`, and how many records have none and so are `absent`."""
    notes: list[str] = field(default_factory=list)
    safe_mode: dict[str, Any] | None = None
    """Whether torch's safe mode has `accepted` the file, and the `reason` if not."""

    def __bool__(self) -> bool:
        """True if the input is clean, so that `if verify(path):` cannot pass a bad one."""
        return self.status == "clean"

    def __str__(self) -> str:
        lines = [self._title()]
        for kind, findings in self._groups():
            for finding in findings[:_MOST_LISTED]:
                lines.append(f"  {LABELS[kind]}: {self._placed(finding, detail_of(finding))}")
            if rest := findings[_MOST_LISTED:]:
                names = some_of([*dict.fromkeys(f.name[:200] for f in rest if f.name)], 60)
                lines.append(f"  {LABELS[kind]}: {len(rest):,} more" + f": {names}" * bool(names))
        return "\n".join(map(printable, [*lines, *(f"  {note}" for note in self._remarks())]))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from ivalue.display.html import Line, tree_html

        tones: dict[str, Tone] = {"clean": "good", "dangerous": "bad"}
        lines = []
        for kind, findings in self._groups():
            tone = tones.get(STATUSES[kind], "warning")
            is_open = len(findings) <= _MOST_LISTED or kind == "dangerous"
            lines.append(
                Line(0, LABELS[kind], "", f"{len(findings):,}", tone=tone, is_open=is_open)
            )
            lines += [Line(1, self._part(each), detail_of(each)) for each in findings]
        return tree_html(self._title(), lines, self._remarks(), tones.get(self.status, "warning"))

    def as_dict(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        found = {kind: [f for f in self.findings if f.kind == kind] for kind in LABELS}
        code, extra = (
            [f for f in (*self.findings, *self.allowed) if f.kind == kind]
            for kind in ("code", "extra")
        )
        names = [f.name for f in (*found["dangerous"], *found["name"]) if f.name]
        return {
            "file": self.file,
            "status": self.status,
            "findings": [{"status": f.status, **asdict(f)} for f in self.findings],
            "passed_over": [
                {"name": part.name, "kind": part.kind, "reason": part.reason}
                for part in self.passed_over
            ],
            "formats": self.formats,
            "damage": [
                {"problem": self._placed(f, f.message), "tensors": list(f.tensors)}
                for f in found["damage"]
            ],
            "crcs": self.crcs,
            "foreign_names": self.foreign_names,
            "model_code": [self._placed(f, f.message) for f in code],
            "unexplained": [{"where": self._placed(f, f.message), "bytes": f.size} for f in extra],
            "not_allowed": {
                "foreign_names": list(dict.fromkeys(names)),
                "model_code": bool(found["code"]),
                "unexplained": bool(found["extra"]),
            },
            "notes": self.notes,
        } | ({} if self.safe_mode is None else {"safe_mode": self.safe_mode})

    def _groups(self) -> Iterator[tuple[Kind, list[Finding]]]:
        for kind in LABELS:
            if findings := [finding for finding in self.findings if finding.kind == kind]:
                yield kind, findings

    def _part(self, finding: Finding) -> str:
        return "" if finding.file == self.file else finding.file.removeprefix(self.file + "/")

    def _placed(self, finding: Finding, text: str) -> str:
        return f"{part}: {text}" if (part := self._part(finding)) else text

    def _title(self) -> str:
        checked, absent = self.crcs["checked"], self.crcs["absent"]
        crcs = f"{counted(checked, 'CRC')} checked" + f", {absent} absent" * (absent > 0)
        if not checked:
            crcs = "it has no CRCs, so damage to its data cannot be seen"
        if not self.formats:
            return f"{self.file}: {self.status}" + " (it holds no checkpoint)" * bool(self)
        is_damaged = any(finding.kind == "damage" for finding in self.findings)
        facts = f" ({', '.join(self.formats)}; {crcs})"
        return f"{self.file}: {self.status}" + facts * (not is_damaged)

    def _remarks(self) -> Iterator[str]:
        groups: dict[str, list[str]] = {}
        for part in self.passed_over:
            groups.setdefault(part.reason, []).append(part.name[:200])
        for reason, names in groups.items():
            yield f"passed over ({reason}): {some_of(names, _MOST_LISTED)}"
        yield from self.notes
        if self.status == "flagged":
            yield f"if you trust what is flagged, accept it with --allow {self._allowance()}"
        if self.safe_mode is not None:
            reason = self.safe_mode["reason"]
            yield f"torch's safe mode {'accepts it' if reason is None else f'refuses it: {reason}'}"

    def _allowance(self) -> str:
        from ivalue.api.verification.allowed import TORCH_NN, torch_nn_names

        # No name from the file goes into text that will be pasted into a shell.
        words = (
            f.kind if f.name is None else TORCH_NN if f.name in torch_nn_names() else "NAME"
            for f in self.findings
            if f.status == "flagged"
        )
        return ",".join(dict.fromkeys(words))
