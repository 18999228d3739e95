"""What `diff` returns: the differences, and the totals that sum them up."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ivalue.errors import format_path, printable
from ivalue.stored import stable_name
from ivalue.tensors.basics import is_tensor
from ivalue.values.foreign import MODULE_TABLES
from ivalue.values.leaves import python_number
from ivalue.values.plain_forms import step_text

if TYPE_CHECKING:
    from ivalue.display.html import Line, Tone

Path = tuple[object, ...]

_TONES: dict[str, Tone] = {"added": "good", "removed": "bad", "renamed": "warning"}
_MOST_OPEN = 12
_COUNTER = re.compile(
    r"_?((global|current|num|n|last)_)?(steps?|epochs?|iters?|iterations?|updates)(_count)?"
    r"|num_batches_tracked|n_averaged"
)


def dotted_name(path: Path) -> str:
    """Format a path as a state dict would: without the tables in which modules keep their parts."""
    steps = (step for step in path if not (type(step) is str and step in MODULE_TABLES))
    return ".".join(step_text(step, 0)[:200] for step in steps)


def is_counter(path: Path, value: Any) -> bool:
    """Whether this is one number under a name such as `step` or `num_batches_tracked`."""
    is_single = set(value.shape) <= {1} if is_tensor(value) else python_number(value) is not None
    return is_single and bool(_COUNTER.fullmatch(dotted_name(path[-1:]).rpartition(".")[2]))


@stable_name("ivalue")
class Difference(NamedTuple):
    """One place where two values differ. The side that lacks the entry holds None."""

    path: Path
    kind: Literal["added", "removed", "changed", "renamed"]
    left: Any
    right: Any
    detail: str
    error: float | None = None
    """The largest absolute error, where numbers or tensors of one shape differ."""
    relative: float | None = None
    """For tensors of one shape, the L2 norm of the change over that of `left`."""
    cosine: float | None = None
    """For tensors of one shape, the cosine of the angle between them. Zeros have none."""
    new_path: Path | None = None
    """Where the right side has what was renamed."""

    @property
    def name(self) -> str:
        """The path as a dotted name."""
        return dotted_name(self.path)

    @property
    def is_counter(self) -> bool:
        """Whether this only says that training went on."""
        return self.kind == "changed" and all(
            is_counter(self.path, side) for side in (self.left, self.right)
        )

    def __str__(self) -> str:
        return f"{self.kind} {_place(self)}: {self.detail}"

    def __repr__(self) -> str:
        return f"<Difference {self}>"


@stable_name()
class Total(NamedTuple):
    """The tensors of both sides whose names start with `name`, taken as one vector."""

    name: str
    changed: int
    unchanged: int
    relative: float | None
    cosine: float | None


@stable_name()
class Differences(list[Difference]):
    """A list of differences, which prints as `ivalue diff` does."""

    def __init__(
        self, found: Iterable[Difference] = (), unchanged: int = 0, totals: Iterable[Total] = ()
    ) -> None:
        super().__init__(found)
        self.unchanged = unchanged
        """How many tensors are the same on both sides, under the same name."""
        self.totals = list(totals)
        """One for each group of tensors, if a `depth` was given."""

    def __str__(self) -> str:
        return "\n".join(self._lines()) if self else "no differences"

    def _repr_html_(self) -> str:
        from ivalue.display.html import tree_html

        *notes, headline = self.summary() or [""]
        if not self:
            return tree_html("no differences", [], filter(None, [headline]), "good")
        return tree_html(headline, _tree(self), notes)

    def _lines(self) -> Iterator[str]:
        for each in self:
            if not self.totals or not (each.relative is not None or each.is_counter):
                yield str(each) + ("" if each.is_counter else _figures(each))
        for total in self.totals:
            count = f"{total.changed} of {total.changed + total.unchanged} tensors changed"
            figures = _figures(total) if total.changed else ""
            yield f"{printable(total.name) or 'all'}: {count}{figures}"
        yield from self.summary()

    def summary(self) -> list[str]:
        """Return the lines that end the report. Step counters are only counted."""
        rest = [each for each in self if not each.is_counter]
        notes = [_counted(self.unchanged, "tensor", "unchanged")]
        notes += [_counted(len(self) - len(rest), "step counter", "changed")]
        if (
            moved := max(rest, key=lambda each: each.relative or 0, default=None)
        ) and moved.relative:
            notes.append(f"largest relative change {moved.relative:.3g} at {_place(moved)}")
        counts = sorted(Counter(each.kind for each in rest).items())
        headline = ", ".join(f"{count} {kind}" for kind, count in counts)
        # A loss or a learning rate is not on the scale of the weights.
        tensors = [each for each in rest if each.relative is not None]
        worst = max(tensors or rest, key=lambda each: each.error or 0, default=None)
        if worst and worst.error:
            headline += f"; largest error {worst.error:.6g} at {_place(worst)}"
        return list(filter(None, ["; ".join(filter(None, notes)), headline]))


def _counted(count: int, noun: str, verb: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)} {verb}" if count else ""


def _place(difference: Difference) -> str:
    return format_path(difference.path) or "the value"


def _figures(change: Difference | Total) -> str:
    relative = "" if change.relative is None else f", relative {change.relative:.3g}"
    return relative + ("" if change.cosine is None else f", cosine {change.cosine:.6f}")


def _tree(differences: Differences) -> list[Line]:
    """List the tensors that moved under their totals, if there are any, and all else by kind.

    A bar is a tensor's relative change beside the largest one.
    """
    from ivalue.display.html import Line

    moves = [each.relative for each in differences if each.relative and not each.is_counter]
    largest = max(filter(math.isfinite, moves), default=1.0)

    def line(depth: int, name: str, detail: str, change: Difference | Total) -> Line:
        detail += "" if change.cosine is None else f", cosine {change.cosine:.6f}"
        relative = change.relative or 0
        figure = f"relative {relative:.3g}" if relative else ""
        return Line(depth, name or "all", detail, figure, relative / largest)

    totals = {total.name: total for total in differences.totals}
    steps = max((name.count(".") + 1 if name else 0 for name in totals), default=0)
    under_totals: dict[str, list[Difference]] = {name: [] for name in totals}
    by_kind: dict[str, list[Difference]] = {}
    for each in differences:
        start = ".".join(each.name.split(".")[:steps])
        if each.is_counter:
            by_kind.setdefault("step counters", []).append(each)
        elif each.relative is not None and start in totals:
            under_totals[start].append(each)
        else:
            by_kind.setdefault(each.kind, []).append(each)
    lines = []
    for name, members in under_totals.items():
        total = totals[name]
        count = f"{total.changed} of {total.changed + total.unchanged} tensors changed"
        lines.append(line(0, name, count, total)._replace(is_open=len(moves) <= _MOST_OPEN))
        lines += [line(1, each.name, each.detail, each) for each in members]
    for kind, members in by_kind.items():
        is_open = kind == "changed" or (kind in _TONES and len(members) <= _MOST_OPEN)
        tone = _TONES.get(kind, "plain")
        lines.append(Line(0, kind, f"{len(members):,}", tone=tone, is_open=is_open))
        lines += [
            Line(1, each.name or "the value", each.detail)
            if each.relative is None or each.is_counter
            else line(1, each.name, each.detail, each)
            for each in members
        ]
    return lines
