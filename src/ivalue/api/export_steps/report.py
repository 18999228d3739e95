"""`Export`: what `export` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ivalue.display.quantities import counted
from ivalue.errors import brief, printable


@dataclass(frozen=True, repr=False)
class Export:
    """What was written, and how it was checked. It prints as `ivalue export` does."""

    files: list[str]
    """The model, and then its weights and its first state where they have files."""
    inputs: dict[str, str]
    outputs: dict[str, str]
    """The dtype and shape of each by name, in the file's order."""
    fixed: dict[str, Any]
    """The arguments that are no inputs, with the values that the file has built in."""
    calls: int
    """How many calls were compared."""
    sizes: dict[str, list[int]]
    """The values that each dynamic size had in them."""
    difference: float
    """The largest that they showed, as a share of a result's largest element."""
    unchecked: list[str]
    """The outputs that depend on random draws, of which only dtype and shape were compared."""

    def __repr__(self) -> str:
        rows = [("input", *it) for it in self.inputs.items()]
        rows += [("output", *it) for it in self.outputs.items()]
        rows += [("fixed", name, brief(value)) for name, value in self.fixed.items()]
        width = min(max((len(row[1]) for row in rows), default=0), 48)
        lines = [f"wrote {' and '.join(self.files)}"]
        lines += [f"  {kind:6}  {name:{width}}  {text}" for kind, name, text in rows]
        sizes = "".join(f"; {it} = {', '.join(map(str, all))}" for it, all in self.sizes.items())
        lines.append(f"checked {counted(self.calls, 'call')} on ONNX Runtime{sizes}")
        if self.unchecked:
            lines.append(f"values not compared, being random: {', '.join(self.unchecked)}")
        return "\n".join(map(printable, lines))
