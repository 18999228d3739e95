"""`Summary`: what `inspect` returns, as text, as JSON and as HTML."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from ivalue.api.input_facts import unused_lines
from ivalue.api.summary.outline import Fold, Group, Layout, Plan
from ivalue.api.summary.parts import Part
from ivalue.api.summary.rows import Row, RowMaker, kind_text, remarks, statistics_texts, unmangled
from ivalue.display.quantities import byte_text, counted
from ivalue.errors import printable, some_of
from ivalue.formats.reading import Reading
from ivalue.tensors.basics import dtype_of
from ivalue.values.collector import collector_paused

_SCREEN, _LEAST_ROOM, _ROOM_ON_REQUEST, _ROOM_IN_HTML = 48, 16, 400, 1200
_UNFOLDED_TREE, _OPEN_IN_HTML = 24, 24
_WIDEST_LABEL, _DEEPEST_INDENT, _LONGEST_KIND, _LONGEST_LEAF, _LONGEST_NOTE = 68, 40, 56, 130, 200
_MOST_NAMES, _MOST_METADATA, _MOST_UNUSED, _MOST_NOT_FINITE = 8, 3, 4, 5


class Options(NamedTuple):
    depth: int | None
    by_size: bool
    stats: bool
    is_brief: bool


class Origin(NamedTuple):
    """Where a value came from. One that was loaded already has no name and no size."""

    name: str | None
    nbytes: int | None
    reading: Reading


class _Cells(NamedTuple):
    """One line of the tree."""

    kind: str
    elements: str = ""
    size: str = ""
    remarks: tuple[str, ...] = ()


class Summary:
    """What an input holds. It prints as `ivalue inspect` does, and shows in a notebook."""

    def __init__(
        self,
        parts: list[Part],
        tensors: list[Part],
        origin: Origin,
        options: Options,
        script: dict[str, Any] | None,
        signatures: dict[Part, str],
    ) -> None:
        self._root, self._tensors = parts[0], tensors
        self._origin, self._options = origin, options
        self._is_long = len(parts) > _UNFOLDED_TREE
        self._signatures = signatures
        self.script = script
        """For a model: its `methods`, what is known of its `inputs`, and what it needs to run."""
        self.totals = _totals(tensors, options.stats)
        """The counts of `tensors`, `elements` and `storage_bytes`. What is shared counts once."""
        self.foreign_names = list(origin.reading.foreign_names)
        """The classes and functions that the input names, and that are not known as harmless."""

    @collector_paused()
    def as_dict(self) -> dict[str, Any]:
        """Return what `ivalue inspect --json` prints. Nothing is folded."""
        (name, nbytes, reading), (depth, by_size, _, _) = self._origin, self._options
        groups = depth is not None
        layout = Layout(self._root, depth, by_size=by_size, is_brief=False, groups=groups)
        maker = RowMaker(is_brief=False)
        return {
            "file": name,
            "bytes": nbytes,
            **({} if self.script is None else {"script": self.script}),
            "formats": list(reading.formats),
            "metadata": reading.metadata,
            "entries": [_row(maker, part, at) for at, part in layout.lines(None)],
            "totals": self.totals,
            "foreign_names": self.foreign_names,
            "not_used": [part._asdict() for part in reading.account.unused],
            "notes": reading.account.notes,
        }

    @collector_paused()
    def __repr__(self) -> str:
        head = ["  " * depth + text for depth, text in self._model_lines()]
        head = [*filter(None, [self._title()]), *head, *[""] * bool(head)]
        foot = ["", *self._notes()]
        layout, maker = self._layout(), RowMaker(is_brief=self._options.is_brief)
        lines = layout.lines(self._plan(layout, len(head) + len(foot)))
        return "\n".join(map(printable, [*head, *self._table(lines, layout, maker), *foot]))

    def _table(
        self, lines: Iterator[tuple[int, Part]], layout: Layout, maker: RowMaker
    ) -> Iterator[str]:
        table = []
        for depth, part in lines:
            row = _row(maker, part, depth)
            label = "  " * min(depth, _DEEPEST_INDENT) + row["key"]
            cells = self._cells(part, row, layout, maker)
            others = (*statistics_texts(row, is_short=False), *cells.remarks)
            table.append((part, label, cells._replace(remarks=others)))
        # The root has no label, and neither has a fold, so their text starts in that column.
        labelled = [line for line in table[1:] if not isinstance(line[0], Fold)]
        labels = _width([label for _, label, _ in labelled], _WIDEST_LABEL)
        kinds = _width([cells.kind for _, _, cells in labelled if cells.size], _LONGEST_KIND)
        counts = _width([cells.elements for _, _, cells in table], _LONGEST_KIND)
        for part, label, (kind, elements, size, others) in table:
            is_labelled = not (part is self._root or isinstance(part, Fold))
            text = f"{label:{labels}}  {kind}" if is_labelled else label + kind
            if size:
                text = f"{text:{labels + 2 + kinds}}  {elements:>{counts}}  {size:>7}"
            if size and part.children is not None and part is not self._root:
                text += f"  {self._share(part):4.0%}"
            yield "  ".join([text, *others])

    def _repr_html_(self) -> str:
        from ivalue.display.html import Line, tree_html

        layout, maker = self._layout(), RowMaker(is_brief=self._options.is_brief)
        screen = self._plan(layout, 0)
        plan = None if screen is None else layout.plan(_ROOM_IN_HTML, unfolds_repeats=True)
        lines = [Line(depth, "", text) for depth, text in self._model_lines()]
        for depth, part in layout.lines(plan):
            row = _row(maker, part, depth)
            kind, elements, size, others = self._cells(part, row, layout, maker)
            details = [
                kind,
                elements,
                *([] if part.tied_to else statistics_texts(row, is_short=True)),
                *others,
            ]
            is_short = not depth or len(layout.items(part)) <= _OPEN_IN_HTML
            line = Line(
                depth,
                row["key"],
                " \N{MIDDLE DOT} ".join(filter(None, details)),
                size,
                self._share(part) if size and self._root.nbytes else None,
                row.get("histogram", ()),
                "bad" if part.has_non_finite else "muted" if isinstance(part, Fold) else "plain",
                is_open=screen is None or (part in screen and is_short),
            )
            lines.append(line)
        title = self._title() or type(self._root.value).__name__
        return tree_html(title, lines, self._notes())

    def _layout(self) -> Layout:
        depth, by_size, _, is_brief = self._options
        folds = is_brief and self._is_long
        return Layout(self._root, depth, by_size=by_size, is_brief=is_brief, folds_blocks=folds)

    def _plan(self, layout: Layout, other_lines: int) -> Plan | None:
        depth, _, stats, is_brief = self._options
        if not is_brief:
            return None
        fits_a_screen = depth is None and not stats
        room = max(_SCREEN - other_lines, _LEAST_ROOM) if fits_a_screen else _ROOM_ON_REQUEST
        return layout.plan(room)

    def _share(self, part: Part) -> float:
        return part.nbytes / self._root.nbytes

    def _cells(self, part: Part, row: Row, layout: Layout, maker: RowMaker) -> _Cells:
        size = byte_text(part.nbytes) if part.nbytes else ""
        elements = counted(part.elements, "element") if part.elements else ""
        if isinstance(part, Fold):
            return _Cells(_fold_text(part), elements, size)
        if isinstance(part, Group):
            kind = counted(part.length, "tensor" if part.length == part.tensors else "item")
        elif (settings := layout.settings(part)) is not None and "length" not in row:
            kind = maker.call_text(row, settings)
        elif settings:
            kind = f"{maker.call_text(row, settings)} of {row['length']:,}"
        else:
            kind = kind_text(row)
        if self._options.is_brief:
            kind = unmangled(kind) if "same_as" in row else kind
            kind = _clipped(kind, _LONGEST_KIND if part.nbytes and part.children else _LONGEST_LEAF)
        if part.children is None:
            size = byte_text(row["bytes"]) if "bytes" in row else size
            return _Cells(kind, "", size, tuple(remarks(row)))
        others = [f"{part.shared:,} shared" * bool(part.shared), self._signatures.get(part, "")]
        return _Cells(kind, elements, size, tuple(filter(None, others)))

    def _title(self) -> str:
        name, nbytes, reading = self._origin
        facts = [*reading.formats, *([] if nbytes is None else [byte_text(nbytes)])]
        return ": ".join(
            filter(None, [name or ("a checkpoint" if facts else ""), ", ".join(facts)])
        )

    def _model_lines(self) -> Iterator[tuple[int, str]]:
        if self.script is not None:
            from ivalue.api.summary.model_facts import model_lines

            yield from model_lines(self.script, is_brief=self._options.is_brief)

    def _notes(self) -> Iterator[str]:
        reading, totals = self._origin.reading, self.totals
        metadata = [f"metadata {name[:100]}: {text}" for name, text in reading.metadata.items()]
        yield from self._few(metadata, _MOST_METADATA)
        dtypes = totals["elements_by_dtype"]
        by_dtype = [f"{name} {n:,}" if len(dtypes) > 1 else name for name, n in dtypes.items()]
        yield (
            f"{counted(totals['tensors'], 'tensor')}, {counted(totals['elements'], 'element')}"
            + f" ({'; '.join(by_dtype)})" * bool(dtypes)
            + f", {byte_text(totals['storage_bytes'])} of storage"
        )
        if shared := [part for part in self._tensors if part.shared and part.path]:
            first = shared[0].tied_to or shared[0].view_of or shared[0]
            relation = "tied to" if shared[0].tied_to else "a view of"
            more = f", and {len(shared) - 1:,} more" * (len(shared) > 1)
            yield f"counted once: {shared[0].path} is {relation} {first.path}{more}"
        if "not_finite" in totals:
            paths = [part.path for part in self._tensors if part.has_non_finite]
            named = f": {some_of(paths, _MOST_NOT_FINITE)}" * any(paths)
            yield f"{counted(totals['not_finite'], 'tensor')} with NaN or infinity{named}"
        if names := self.foreign_names:
            yield f"{counted(len(names), 'foreign name')}:"
            yield from (f"  {name}" for name in self._few(names, _MOST_NAMES))
        elif reading.formats:
            yield "no foreign names"
        yield from self._few(list(unused_lines(reading.account)), _MOST_UNUSED)

    def _few(self, lines: list[str], most: int) -> list[str]:
        if not self._options.is_brief:
            return lines
        if len(lines) > most + 1:
            lines = [*lines[:most], f"... {len(lines) - most:,} more"]
        return [_clipped(line, _LONGEST_NOTE) for line in lines]


class Summaries(list[Summary]):
    """The summaries of several inputs, which show one below the other."""

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self))

    def _repr_html_(self) -> str:
        return "<br>".join(each._repr_html_() for each in self)


def _row(maker: RowMaker, part: Part, depth: int) -> Row:
    row = maker.row(part, depth)
    return row | {"type": "group", "length": part.length} if isinstance(part, Group) else row


def _totals(tensors: list[Part], with_stats: bool) -> dict[str, Any]:
    elements: dict[str, int] = {}
    for part in tensors:
        if not part.shared:
            name = dtype_of(part.tensor).name
            elements[name] = elements.get(name, 0) + part.elements
    totals = {
        "tensors": len({id(part.content) for part in tensors}),
        "elements": sum(elements.values()),
        "elements_by_dtype": elements,
        "storage_bytes": sum(part.nbytes for part in tensors),
    }
    not_finite = {id(part.content) for part in tensors if part.has_non_finite}
    return totals | {"not_finite": len(not_finite)} if with_stats else totals


def _fold_text(fold: Fold) -> str:
    members = fold.children or []
    text = f"... {len(members):,} more"
    if not fold.are_alike:
        return text
    names = [each.key.removesuffix(".*")[-_LONGEST_KIND:] for each in members]
    steps = [name.rpartition(".")[2] for name in names]
    if all(step.isascii() and step.isdecimal() for step in steps):
        numbers = sorted(map(int, steps))
        if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
            return f"{text} like it: {numbers[0]} to {numbers[-1]}"
        names = list(map(str, numbers))
    listed = ", ".join([*names[:4], *["..."] * (len(names) > 4)])
    return f"{text} like it: {_clipped(listed, _LONGEST_KIND)}"


def _width(texts: list[str], widest: int) -> int:
    return max((len(text) for text in texts if len(text) <= widest), default=0)


def _clipped(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."
