"""`ivalue inspect`: show what a file holds."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Iterator
from typing import Any

from ivalue.api.inputs import shown_name, size_on_disk, unused_lines
from ivalue.api.loading import read_any
from ivalue.api.nested import with_nested
from ivalue.cli.folding import Folder
from ivalue.cli.inputs import INPUT_HELP, add_member_option, as_input
from ivalue.cli.outline import Outline, Row, Spelled
from ivalue.cli.progress import byte_progress
from ivalue.display.sizes import byte_text, counted
from ivalue.errors import printable, some_of
from ivalue.formats.reading import Access, Reading
from ivalue.formats.zip.archive import Archive
from ivalue.tensors.basics import dtype_of, is_tensor
from ivalue.tensors.nested import NestedTensor
from ivalue.tensors.refs import TensorRef
from ivalue.tensors.storage import storage_root
from ivalue.tensors.tensor_record import UNDEFINED, parts_of
from ivalue.tensors.ties import view_key
from ivalue.values.tree.structure import reachable

_WIDEST_ALIGNED, _DEEPEST_INDENT, _MOST_NAMES, _MOST_NOT_FINITE = 56, 40, 50, 5
_TORCH_LAYERS = re.compile(r"^torch\.nn\.modules\.\w+\.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=INPUT_HELP)
    add_member_option(parser)
    parser.add_argument(
        "--stats", action="store_true", help="read the data: min, max, mean and NaN count"
    )
    parser.add_argument("--all", action="store_true", help="fold nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON object, unfolded")


def run(options: argparse.Namespace) -> int:
    reading = Reading(Access.MAPPED_CHECKED if options.stats else Access.SKIPPED)
    reading.files.are_kept = False  # a folder may have more files than can be open at once
    report = _report(options.file, options.member, reading, not (options.all or options.json))
    if options.json:
        import json

        print(json.dumps(report))
    else:
        print("\n".join([*map(printable, _lines(report)), *unused_lines(reading.account)]))
    return 0


def _report(path: str, member: str | None, reading: Reading, folds: bool) -> dict[str, Any]:
    with_stats = reading.access is not Access.SKIPPED
    report: dict[str, Any] = {"file": shown_name(path), "bytes": size_on_disk(path)}
    scripts: list[dict[str, Any]] = []

    def read_script(archive: Archive, reading: Reading) -> Any:
        from ivalue.cli.script_summary import summarize

        value, facts = summarize(archive, reading)
        scripts.append(facts)
        return value

    with byte_progress(report["file"], report["bytes"] * with_stats) as reading.progress:
        value = with_nested(read_any(as_input(path), reading, read_script, member=member), reading)
    report["bytes"] = report["bytes"] or reading.nesting.stored
    if len(scripts) == 1:
        report["script"] = scripts[0]
    tensors = [node for node in reachable(value) if is_tensor(node) and node is not UNDEFINED]
    figures = _statistics(tensors) if with_stats else {}
    not_finite = {identity for identity, found in figures.items() if not _is_finite(found)}
    outline = Outline(Folder(not_finite) if folds else None)
    rows = outline.of(value)
    for row, tensor in outline.tensors:
        if id(tensor) in figures:
            row["stats"] = {
                name: figure if math.isfinite(figure) else Spelled(figure)
                for name, figure in figures[id(tensor)].items()
            }
    return report | {
        "formats": list(reading.formats),
        "metadata": reading.metadata,
        "entries": rows,
        "totals": _totals(tensors) | ({"not_finite": len(not_finite)} if with_stats else {}),
        "foreign_names": list(reading.foreign_names),
        "not_used": [part._asdict() for part in reading.account.unused],
        "notes": reading.account.notes,
    }


def _statistics(tensors: list[Any]) -> dict[int, dict[str, Any]]:
    """Return the figures of each tensor that has elements, by its id."""
    from ivalue.cli.statistics import statistics_of

    found = zip(map(id, tensors), statistics_of(tensors), strict=True)
    return {identity: figures for identity, figures in found if figures is not None}


def _is_finite(figures: dict[str, Any]) -> bool:
    ends = float(figures["min"]), float(figures["max"])  # they may be spelled out already
    return not figures["nan_count"] and all(map(math.isfinite, ends))


def _totals(tensors: list[Any]) -> dict[str, Any]:
    """Count the elements of tied tensors once, and likewise each storage."""
    elements: dict[str, int] = {}
    roots: dict[int, Any] = {}
    for tensor in {view_key(tensor): tensor for tensor in tensors}.values():
        name = dtype_of(tensor).name
        shape = tensor.parts[-1].shape if isinstance(tensor, NestedTensor) else tensor.shape
        elements[name] = elements.get(name, 0) + math.prod(shape)
        for part in parts_of(tensor):
            root = part.storage if isinstance(part, TensorRef) else storage_root(part)
            roots[id(root)] = root
    return {
        "tensors": len(tensors),
        "elements": sum(elements.values()),
        "elements_by_dtype": elements,
        "storage_bytes": sum(root.nbytes for root in roots.values()),
    }


def _spell(value: Any) -> str:
    return value if isinstance(value, Spelled) else repr(value)


def _details(row: Row) -> str:
    if "same_as" in row:
        return f"{row['type']}, the same as {row['same_as'] or 'the whole'}"
    if "bytes" in row:
        kind = [] if row["type"] == "Tensor" else [row["type"], row.get("layout")]
        layout = f"{row['dtype']}{row.get('shape', '')}"
        facts = [*filter(None, [*kind, layout, row.get("device")]), byte_text(row["bytes"])]
        for name, figure in row.get("stats", {}).items():
            text = f"{figure:.5g}" if isinstance(figure, float) else figure
            facts.append(f"{'NaNs' if name == 'nan_count' else name} {text}")
        return "  ".join(facts)
    if "settings" in row:
        settings = (f"{name}={_spell(value)}" for name, value in row["settings"].items())
        return f"{_TORCH_LAYERS.sub('nn.', row['type'])}({', '.join(settings)})"
    if "items" in row:
        is_cut = len(row["items"]) < row["length"]
        items = ", ".join([*map(_spell, row["items"]), *["..."] * is_cut])
        return (
            f"{row['type']} of {row['length']:,} [{items}]"
            if is_cut
            else f"{row['type']} [{items}]"
        )
    if "length" in row:
        return f"{row['type']} of {row['length']:,}"
    if row["type"] == "None" or not row.keys() & {"text", "value"}:
        return str(row["type"])
    return f"{row['type']} {row['text'] if 'text' in row else _spell(row['value'])}"


def _tree_lines(rows: list[Row]) -> Iterator[str]:
    labels = ["  " * min(row["depth"], _DEEPEST_INDENT) + row.get("key", "") for row in rows]
    width = max(length for label in labels if (length := len(label)) <= _WIDEST_ALIGNED)
    for label, row in zip(labels, rows, strict=True):
        if "folded" in row:
            size = f" ({byte_text(row['bytes'])})" * bool(row["bytes"])
            yield f"{label}... {row['folded']:,} more{size}"
        else:
            yield f"{label:{width}}  {_details(row)}" if row["depth"] else _details(row)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['file']}: {', '.join(report['formats'])}, {byte_text(report['bytes'])}"
    yield from _tree_lines(report["entries"])
    yield ""
    if "script" in report:
        from ivalue.cli.script_summary import lines

        yield from lines(report["script"])
    for name, text in list(report["metadata"].items())[:_MOST_NAMES]:
        yield f"metadata {name[:100]}: {text[:100]}{'...' * (len(text) > 100)}"
    totals, names = report["totals"], report["foreign_names"]
    dtypes = totals["elements_by_dtype"]
    by_dtype = [f"{name} {count:,}" if len(dtypes) > 1 else name for name, count in dtypes.items()]
    yield (
        f"{counted(totals['tensors'], 'tensor')}, {counted(totals['elements'], 'element')}"
        + f" ({'; '.join(by_dtype)})" * bool(dtypes)
        + f", {byte_text(totals['storage_bytes'])} of storage"
    )
    if "not_finite" in totals:
        measured = (row for row in report["entries"] if "stats" in row)
        paths = [row["path"] for row in measured if not _is_finite(row["stats"])]
        named = f": {some_of(paths, _MOST_NOT_FINITE)}" * any(paths)
        yield f"{counted(totals['not_finite'], 'tensor')} with NaN or infinity{named}"
    yield f"{counted(len(names), 'foreign name')}:" if names else "no foreign names"
    yield from (f"  {name[:200]}" for name in names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        yield f"  ... {len(names) - _MOST_NAMES:,} more"
