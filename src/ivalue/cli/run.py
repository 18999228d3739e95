"""`ivalue run`: call a method of a script module, and print or save the result."""

from __future__ import annotations

import argparse
from pathlib import Path

from ivalue.cli.call_arguments import add_call_options, files_among, names_file, parse_call
from ivalue.cli.inputs import add_member_option
from ivalue.cli.models import find_owner, keep_inputs, read_model
from ivalue.cli.results import print_result, save_result
from ivalue.errors import UsageError
from ivalue.exported.module import ExportedModule
from ivalue.formats.reading import Reading
from ivalue.runtime.engine.settings import chosen_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a TorchScript archive or a .pt2 program")
    add_member_option(parser)
    add_call_options(parser)
    parser.add_argument(
        "--tensors", choices=("numpy", "torch"), default="numpy", help="the kernels"
    )
    parser.add_argument(
        "--engine", choices=("numpy", "onnxruntime"), default="numpy", help="what runs the model"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="how many ONNX Runtime may use")
    parser.add_argument(
        "--provider",
        "--providers",
        action="append",
        dest="providers",
        metavar="NAME",
        help="an execution provider of ONNX Runtime; repeat it for several",
    )
    parser.add_argument("--eval", action="store_true", help="turn training off first")
    parser.add_argument(
        "-o", "--output", type=Path, help="save the result as .npy, .npz, .pt or .safetensors"
    )


def run(options: argparse.Namespace) -> int:
    keep_inputs(options.output, [options.file, *files_among(options.arguments)])
    if options.output and not names_file(options.output.name):
        raise UsageError("expected an output that ends in .npy, .npz, .pt, .pth or .safetensors")
    engine = chosen_engine(options.engine, options.threads, options.providers, options.tensors)
    module = read_model(options, Reading(tensors=options.tensors), run_code=True)
    owner, name = find_owner(module, options.file, options.method)
    if engine is not None:
        engine.take_over(module)
    if options.eval:
        module.eval()
    method = owner.get_method(name)
    args, kwargs = parse_call(method, options.arguments, options.tensors)
    if not options.arguments and isinstance(owner, ExportedModule):
        args, kwargs = owner.example_inputs or ((), {})
    result = (owner if name == "forward" else method)(*args, **kwargs)
    if options.output is not None:
        save_result(result, options.output)
    elif result is not None:
        print_result(result)
    return 0
