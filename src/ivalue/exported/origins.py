"""Where a node came from in the model that was exported."""

from __future__ import annotations

import re
from typing import NamedTuple

_FRAME = re.compile(r'File "([^"\n]*)", line (\d+)[^\n]*(?:\n +(?!File ")(\S[^\n]*))?')
_ENTRY = re.compile(r"([^,:]*)(?:,|:\()(.*),([^,)]*)\)?")
_MOST_FRAMES = 10


class Origin(NamedTuple):
    """The `Location` of a node. Its texts are taken apart only when asked for."""

    name: str
    stack_trace: str
    module_stack: str

    def describe(self) -> str:
        frames = _FRAME.findall(self.stack_trace)[-_MOST_FRAMES:]
        lines = [
            f'File "{file[-200:]}", line {line}' + f"\n  {text[:200]}" * bool(text)
            for file, line, text in frames
        ]
        return "\n".join(lines) or f"the node {self.name[:200]}"

    @property
    def modules(self) -> list[tuple[str, str]]:
        """The dotted name and the class of each module that was being called, outermost first."""
        return modules_in(self.module_stack)


class ModuleCall(NamedTuple):
    key: str
    """Tells one call of a module from the next."""
    path: tuple[str, ...]
    class_name: str


def calls_in(module_stack: str) -> list[ModuleCall]:
    """Return the calls of modules that a node lies in, outermost first."""
    entries = map(_ENTRY.fullmatch, module_stack.split(";"))
    return [ModuleCall(it[1], _path(it[2]), it[3]) for it in entries if it]


def _path(text: str) -> tuple[str, ...]:
    if not text.startswith(("L[", "getattr(")):
        return tuple(filter(None, text.split(".")))
    # Before torch 2.8 it could be an expression, such as getattr(L['self'].layers, '0').
    words = [it for it in re.findall(r"[\w-]+", text) if it not in ("getattr", "_modules")]
    return tuple(words[2:])


def modules_in(module_stack: str) -> list[tuple[str, str]]:
    return [(".".join(it.path), it.class_name) for it in calls_in(module_stack)]
