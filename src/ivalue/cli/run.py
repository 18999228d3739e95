"""`ivalue run`: call a method of a script module, and print or save the result."""

from __future__ import annotations

import argparse
import ast
from pathlib import Path
from typing import Any

import numpy as np

from ivalue.api.loading import load
from ivalue.cli.results import print_result, save_result
from ivalue.cli.script_methods import find_owner, keep_inputs
from ivalue.errors import FormatError, UsageError, brief
from ivalue.types import model
from ivalue.types.model import DictType, ListType, TupleType, Type
from ivalue.types.schema import without_optional

_SAVED_SUFFIXES = (".pt", ".pth", ".safetensors")
_TORCH_DEFAULTS = {"f": np.float32, "c": np.complex64, "i": np.int64, "b": np.bool_}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a TorchScript archive")
    # With nargs="*", argparse would take no arguments after an option.
    parser.add_argument(
        "arguments",
        metavar="ARGUMENT",
        nargs="+",
        default=[],
        help="a .npy, .pt or .safetensors file or a Python literal, alone or as NAME=...",
    ).required = False
    parser.add_argument(
        "-m", "--method", default="forward", help="a method, such as encoder.forward (forward)"
    )
    parser.add_argument(
        "--tensors", choices=("numpy", "torch"), default="numpy", help="the kernels"
    )
    parser.add_argument("--eval", action="store_true", help="turn training off first")
    parser.add_argument(
        "-o", "--output", type=Path, help="save the result as .npy, .pt or .safetensors"
    )


def run(options: argparse.Namespace) -> int:
    given = [*options.arguments, *(text.partition("=")[2] for text in options.arguments)]
    keep_inputs(options.output, [options.file, *filter(_names_file, given)])
    if options.output and not _names_file(options.output.name):
        raise UsageError("expected an output that ends in .npy, .pt, .pth or .safetensors")
    module = load(options.file, tensors=options.tensors)
    owner, name = find_owner(module, options.file, options.method)
    if options.eval:
        module.eval()
    method = owner.get_method(name)
    types = {argument.name: argument.type for argument in method.schema.arguments[1:]}
    by_position = iter(types.values())
    args, kwargs = [], {}
    for text in options.arguments:
        keyword, equals, rest = text.partition("=")
        if equals and keyword in types:
            kwargs[keyword] = _argument(rest, types[keyword], options.tensors)
        else:
            args.append(_argument(text, next(by_position, model.ANY), options.tensors))
    result = (owner if name == "forward" else method)(*args, **kwargs)
    if options.output is not None:
        save_result(result, options.output)
    elif result is not None:
        print_result(result)
    return 0


def _argument(text: str, declared: Type, tensors: str) -> Any:
    is_literal = text == "None" or (len(text) > 1 and text[0] == text[-1] and text[0] in "'\"")
    if not is_literal and without_optional(declared) in (model.STR, model.DEVICE):
        return text
    if _names_file(text):
        return _read(text, tensors)
    if without_optional(declared) is model.FLOAT and text.lstrip("+-") in ("inf", "nan"):
        return float(text)
    try:
        literal = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UsageError(
            f"expected a .npy, .pt or .safetensors file or a Python literal, got {brief(text)}"
        ) from None
    return _with_tensors(literal, declared, tensors)


def _names_file(text: str) -> bool:
    return text.lower().endswith((".npy", *_SAVED_SUFFIXES))


def _read(path: str, tensors: Any) -> Any:
    if not path.lower().endswith(".npy"):
        return load(path, tensors=tensors)
    try:
        # Mapping checks the size that the header claims before anything is allocated.
        return np.array(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, EOFError, SyntaxError, OverflowError, TypeError) as error:
        raise FormatError(f"expected an array of numbers: {error}").within(path) from None


def _with_tensors(literal: Any, declared: Type, tensors: str) -> Any:
    """Make a tensor of each part that is declared as one: numbers, or the name of a file."""
    match without_optional(declared), literal:
        case model.TENSOR, str() if _names_file(literal):
            return _read(literal, tensors)
        case model.TENSOR, int() | float() | complex() | list() | tuple():
            try:
                array = np.array(literal)
                return array.astype(_TORCH_DEFAULTS[array.dtype.kind])
            except (ValueError, KeyError):
                raise UsageError(
                    f"expected the numbers of a tensor, got {brief(literal)}"
                ) from None
        case ListType(item), list() | tuple():
            return [_with_tensors(each, item, tensors) for each in literal]
        case TupleType(items), list() | tuple() if len(items) == len(literal):
            return tuple(map(_with_tensors, literal, items, [tensors] * len(items)))
        case DictType(_, item), dict():
            return {key: _with_tensors(each, item, tensors) for key, each in literal.items()}
    return literal
