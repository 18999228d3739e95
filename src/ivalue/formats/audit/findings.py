"""What an audit finds, and in which file."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from ivalue.errors import Error, LimitError, RemoteError
from ivalue.formats.audit.danger import danger_of
from ivalue.formats.reading import Audit, Reading, UnreadFormatError

Kind = Literal["dangerous", "name", "code", "extra", "damage", "unread"]
STATUSES: dict[Kind, str] = {
    "dangerous": "dangerous",
    "name": "flagged",
    "code": "flagged",
    "extra": "flagged",
    "damage": "damaged",
    "unread": "unreadable",
}
"""The status that each kind of finding leads to, the gravest first."""
_LONGEST_TEXT = 400


@dataclass
class Finding:
    """One reason why an input is not clean."""

    kind: Kind
    file: str
    """The input, followed by the path below it if it is a folder or an archive."""
    message: str
    name: str | None = None
    """The class or function that a pickle names."""
    path: str | None = None
    """Where in the value that is: "" at its top, and None if the value does not keep it."""
    arguments: str | None = None
    """What it is called with, as shortened text. None if it is not called."""
    tensors: tuple[str, ...] = ()
    """The tensors that damage touches."""
    size: int | None = None
    """How many bytes are unexplained."""

    @property
    def status(self) -> str:
        return STATUSES[self.kind]


class AuditLog(Audit):
    """Keeps the findings. `of_part` makes some of `damaged`, `unread` and `model_code`."""

    def __init__(
        self, *, safe_mode: bool = False, is_allowed: Callable[[str], bool] = lambda name: False
    ) -> None:
        self.asks_safe_mode, self.is_allowed = safe_mode, is_allowed
        self.processes = 1
        """How many may share the files of a local folder."""
        self.findings: list[Finding] = []
        """Each has the path of its file below the input."""
        self.damaged, self.unread, self.model_code = [], [], []
        self.checked_records = self.unchecked_records = 0
        self.safe_mode_refusal: str | None = None
        """The first reason for which `torch.load(weights_only=True)` would refuse the file."""
        self.part, self.path = "", ""
        """The file that is being read, and the path to the bytes that are being looked into."""
        self._damaged_storages: list[tuple[Finding, Any]] = []
        self._failure: tuple[BaseException | None, str] = None, ""
        self._seen: set[tuple[str | None, ...]] = set()

    @abstractmethod
    def examine_bytes(self, data: bytes, path: str | None, reading: Reading) -> None:
        """Look into bytes that the value keeps at `path`."""

    def path_to(self, inner: str | None) -> str:
        """Return the whole path of a place in the bytes that are being looked into."""
        needs_dot = self.path and inner and not inner.startswith(("[", "."))
        return self.path + "." * bool(needs_dot) + (inner or "")

    def note_name(self, name: str, path: str | None = None, arguments: str | None = None) -> None:
        """Note a class or function that a file names, unless it is allowed."""
        path = self.path_to(path) if self.path else path
        if self.is_allowed(name) or (key := (self.part, name, path, arguments)) in self._seen:
            return
        self._seen.add(key)
        reason = danger_of(name)
        message = name[:_LONGEST_TEXT] + (arguments or "") + f" at {path}" * bool(path)
        message += f", which {reason}" * bool(reason)
        kind: Kind = "dangerous" if reason else "name"
        self.findings.append(Finding(kind, self.part, message, name, path, arguments))

    def note_dangerous(self, what: str, text: str) -> None:
        text = text[:_LONGEST_TEXT]
        self.findings.append(Finding("dangerous", self.part, f"{what}: {text}", arguments=text))

    def note_unexplained(self, where: str, count: int) -> None:
        if count > 0:
            self.findings.append(Finding("extra", self.part, where, size=count))

    def note_error(self, error: BaseException) -> str:
        """Note what stopped the reading of a file or a folder, and return which that was."""
        is_unread = not isinstance(error, Error) or isinstance(
            error, UnreadFormatError | RemoteError | LimitError
        )
        if isinstance(error, Error):
            error.source = None  # the finding names the file
        part = self._failure[1] if self._failure[0] is error else self.part
        problem = " ".join(str(error).split()) or "out of memory"
        finding = Finding("unread" if is_unread else "damage", part, problem)
        if (key := (part, problem)) not in self._seen:
            self._seen.add(key)
            self.findings.append(finding)
        return part

    def note_refusal(self, reason: str | None) -> None:
        self.safe_mode_refusal = self.safe_mode_refusal or reason

    @contextmanager
    def of_part(self, part: str, reading: Reading) -> Iterator[None]:
        self._collect()
        outer, outer_names, start = self.part, reading.foreign_names, len(self.findings)
        self.part, reading.foreign_names = part, {}
        try:
            yield
        except (Error, OSError) as error:
            if self._failure[0] is not error:
                self._failure = error, part
            raise
        finally:
            self._collect()
            # A reader takes back the names that belong to its format, and may add others.
            names = reading.foreign_names
            found = [f for f in self.findings[start:] if f.kind != "name" or f.name in names]
            self.findings[start:] = found
            placed = {finding.name for finding in found}
            for name in names:
                if name not in placed:
                    self.note_name(name)
            outer_names |= names
            self.part, reading.foreign_names = outer, outer_names

    def _collect(self) -> None:
        for problem, storage in self.damaged:
            self.findings.append(finding := Finding("damage", self.part, problem))
            if storage is not None:
                self._damaged_storages.append((finding, storage))
        self.findings += [Finding("unread", self.part, what) for what in self.unread]
        self.findings += [Finding("code", self.part, it) for it in dict.fromkeys(self.model_code)]
        self.damaged, self.unread, self.model_code = [], [], []

    def name_damaged_tensors(self, value: Any) -> None:
        """Give each damaged storage so far the names that its tensors have in `value`."""
        self._collect()
        if not self._damaged_storages:
            return
        from ivalue.tensors.refs import TensorRef
        from ivalue.tensors.tensor_record import parts_of
        from ivalue.values.plain_forms import state_dict

        names: dict[int, list[str]] = {}
        with suppress(Error):  # the damage is reported even where its tensors have no names
            for name, tensor in state_dict(value).items():
                for part in parts_of(tensor):
                    if isinstance(part, TensorRef):
                        names.setdefault(id(part.storage), []).append(name)
        for finding, storage in self._damaged_storages:
            finding.tensors = tuple(names.get(id(storage), ()))
        self._damaged_storages = [pair for pair in self._damaged_storages if not pair[0].tensors]
