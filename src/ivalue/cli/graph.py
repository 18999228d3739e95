"""`ivalue graph`: print or draw a method of a model. None of its code runs."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ivalue.cli.models import add_model_arguments, find_owner, read_model, refuse_replacing_inputs
from ivalue.errors import DependencyError, UsageError, printable
from ivalue.formats.reading import Access, Reading
from ivalue.ir.drawing import to_dot
from ivalue.storage.replacement import Replacement
from ivalue.values.collector import collector_paused

EPILOG = """\
examples:
  ivalue graph model.pt --code
  ivalue graph model.pt --method encoder.forward --inline -o encoder.svg"""

_DOT_SUFFIXES = (".dot", ".gv")
_PICTURE_SUFFIXES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--inline", action="store_true", help="replace each call by the called graph"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--dot", action="store_true", help="print a drawing for Graphviz")
    form.add_argument("--code", action="store_true", help="print the source code, not the graph")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write to a file; .dot is a drawing, and Graphviz renders .svg, .png and .pdf",
    )


@collector_paused()
def run(options: argparse.Namespace) -> int:
    suffix = "" if options.output is None else options.output.suffix.lower()
    is_drawing = options.dot or suffix in _DOT_SUFFIXES + _PICTURE_SUFFIXES
    if options.code and (is_drawing or options.inline):
        raise UsageError("--code prints source, which can be neither drawn nor inlined")
    refuse_replacing_inputs(options.output, [options.file])
    # Graphs show the values of small constants. Mapping reads those and leaves the weights.
    loaded = read_model(options, Reading(Access.MAPPED), run_code=False)
    owner, name = find_owner(loaded, options.file, options.method)
    method = owner.get_method(name)
    if options.code:
        text = method.code
    else:
        graph = method.inlined_graph if options.inline else method.graph
        text = to_dot(graph) if is_drawing else str(graph)
    text = "".join(printable(line) + "\n" for line in text.rstrip("\n").split("\n"))
    if options.output is None:
        sys.stdout.write(text)
        return 0
    content = _rendered(text, suffix[1:]) if suffix in _PICTURE_SUFFIXES else text.encode()
    with Replacement() as replacement, replacement.create(options.output) as file:
        file.write(content)
    return 0


def _rendered(drawing: str, format: str) -> bytes:
    import subprocess

    try:
        done = subprocess.run(["dot", f"-T{format}"], input=drawing.encode(), capture_output=True)
    except FileNotFoundError:
        raise DependencyError(
            f"a .{format} picture needs the program dot, of Graphviz; a .dot file does not"
        ) from None
    if done.returncode:
        raise DependencyError(f"Graphviz failed: {done.stderr.decode(errors='replace')[:500]}")
    return done.stdout
