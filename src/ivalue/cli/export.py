"""`ivalue export`: write a TorchScript or `.pt2` model as ONNX."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ivalue.api.exporting import export
from ivalue.cli.call_arguments import add_call_options, files_among, parse_call
from ivalue.cli.inputs import add_member_option
from ivalue.cli.models import find_owner, keep_inputs, read_model
from ivalue.errors import UsageError, brief
from ivalue.formats.reading import Reading
from ivalue.runtime.methods import ScriptMethod


def _dynamic(text: str) -> tuple[str, int, str]:
    place, _, name = text.partition("=")
    argument, _, dim = place.rpartition(":")
    return argument, int(dim), name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="IN", help="a TorchScript archive or a .pt2 program")
    parser.add_argument("output", metavar="OUT", type=Path, help="the .onnx file to write")
    add_member_option(parser)
    add_call_options(parser)
    parser.add_argument(
        "--call",
        metavar="ARGUMENT",
        nargs="+",
        action="append",
        default=[],
        help="one more example call; sizes that differ between the calls are dynamic",
    )
    parser.add_argument(
        "--dynamic",
        metavar="ARGUMENT:DIM[=NAME]",
        type=_dynamic,
        action="append",
        default=[],
        help="make a size dynamic, as in x:0=batch",
    )
    parser.add_argument("--eval", action="store_true", help="turn training off first")
    parser.add_argument(
        "--tolerance", type=float, help="what the check allows, as a share of the largest element"
    )


def run(options: argparse.Namespace) -> int:
    calls = list(filter(None, [options.arguments, *options.call]))
    keep_inputs(options.output, [options.file, *(it for call in calls for it in files_among(call))])
    if options.output.suffix.lower() != ".onnx":
        raise UsageError(f"expected an output that ends in .onnx, got {brief(str(options.output))}")
    module = read_model(options, Reading(), run_code=True)
    owner, name = find_owner(module, options.file, options.method)
    if options.eval:
        module.eval()
    method = owner.get_method(name)
    dynamic: dict[str, dict[int, str]] = {}
    for at, (argument, dim, size) in enumerate(options.dynamic):
        dynamic.setdefault(argument, {})[dim] = size or f"d{at}"
    examples = [_by_name(method, *parse_call(method, call, "numpy")) for call in calls]
    model = owner if name == "forward" else method
    with redirect_stdout(sys.stderr):  # what the model prints while it is checked
        done = export(model, options.output, examples, dynamic=dynamic, tolerance=options.tolerance)
    print(done)
    return 0


def _by_name(method: ScriptMethod, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [it.name for it in method.schema.arguments[1:]]
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        raise UsageError(f"expected the arguments of {method.signature}, each once")
    return dict(zip(names, args, strict=False)) | kwargs
