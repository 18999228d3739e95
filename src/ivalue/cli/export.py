"""`ivalue export`: write a TorchScript or `.pt2` model as ONNX."""

from __future__ import annotations

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ivalue.api.exporting import export
from ivalue.cli.call_arguments import add_call_options, files_among, parse_call
from ivalue.cli.models import add_model_arguments, find_owner, read_model, refuse_replacing_inputs
from ivalue.errors import UsageError, brief
from ivalue.formats.reading import Reading
from ivalue.runtime.methods import ScriptMethod

EPILOG = """\
The arguments are an example call. OUT is written only if it gives the model's
results on ONNX Runtime.

examples:
  ivalue export resnet.pt resnet.onnx image.npy --dynamic x:0=batch
  ivalue export model.pt2 model.onnx"""


def _dynamic(text: str) -> tuple[str, int, str]:
    place, _, name = text.partition("=")
    argument, _, dim = place.rpartition(":")
    if not (argument and dim.removeprefix("-").isdecimal()):
        raise argparse.ArgumentTypeError(f"expected a form such as x:0 or x:0=batch, got {text!r}")
    return argument, int(dim), name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("output", metavar="OUT", type=Path, help="the .onnx file to write")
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
        help="let one dimension of an argument take any size, as in x:0=batch",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="SHARE",
        help="the error that the check allows, as a share of a result's largest element",
    )


def run(options: argparse.Namespace) -> int:
    calls = list(filter(None, [options.arguments, *options.call]))
    refuse_replacing_inputs(
        options.output, [options.file, *(it for call in calls for it in files_among(call))]
    )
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
