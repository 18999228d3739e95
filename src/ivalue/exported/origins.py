"""Where a node came from in the model that was exported."""

from __future__ import annotations

import re
from typing import NamedTuple

_FRAME = re.compile(r'File "([^"\n]*)", line (\d+)[^\n]*(?:\n +(?!File ")(\S[^\n]*))?')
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


def modules_in(module_stack: str) -> list[tuple[str, str]]:
    entries = (entry.rsplit(",", 2) for entry in module_stack.split(";"))
    return [(entry[1], entry[2]) for entry in entries if len(entry) == 3]
