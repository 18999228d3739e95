"""`ivalue run`: call a method of a model, and print or save the result."""

from __future__ import annotations

import argparse
from pathlib import Path

from ivalue.cli.call_arguments import add_call_options, files_among, names_file, parse_call
from ivalue.cli.models import add_model_arguments, find_owner, read_model, refuse_replacing_inputs
from ivalue.cli.results import print_result, save_result
from ivalue.errors import UsageError
from ivalue.exported.module import ExportedModule
from ivalue.formats.reading import Reading
from ivalue.runtime.engine.settings import chosen_engine

EPILOG = """\
examples:
  ivalue run classifier.pt "[[1., 2., 3., 4.]]"
  ivalue run silero_vad.jit chunk.npy sr=16000 -o speech.npy"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_call_options(parser)
    parser.add_argument(
        "--tensors",
        choices=("numpy", "torch"),
        default="numpy",
        help="compute with NumPy (the default) or with torch",
    )
    parser.add_argument(
        "--engine",
        choices=("numpy", "onnxruntime"),
        default="numpy",
        help="run on NumPy (the default) or on ONNX Runtime",
    )
    parser.add_argument("--threads", type=int, metavar="N", help="the threads of ONNX Runtime")
    parser.add_argument(
        "--provider",
        "--providers",
        action="append",
        dest="providers",
        metavar="NAME",
        help="an execution provider of ONNX Runtime; repeat it for several",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="save the result as .npy, .npz, .pt or .safetensors",
    )


def run(options: argparse.Namespace) -> int:
    refuse_replacing_inputs(options.output, [options.file, *files_among(options.arguments)])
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
