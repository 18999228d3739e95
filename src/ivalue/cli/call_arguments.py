"""The arguments of a model's method, as `run` and `export` take them on the command line."""

from __future__ import annotations

import argparse
import ast
from collections.abc import Sequence
from typing import Any

import numpy as np

from ivalue.api.loading import load
from ivalue.cli.numpy_files import read_npy, read_npz
from ivalue.errors import UsageError, brief
from ivalue.runtime.methods import ScriptMethod
from ivalue.types import model
from ivalue.types.model import DictType, ListType, TupleType, Type
from ivalue.types.schema import without_optional

_SAVED_SUFFIXES = (".pt", ".pth", ".safetensors")
_TORCH_DEFAULTS = {"f": np.float32, "c": np.complex64, "i": np.int64, "b": np.bool_}


def add_call_options(parser: argparse.ArgumentParser) -> None:
    # With nargs="*", argparse would take no arguments after an option.
    parser.add_argument(
        "arguments",
        metavar="ARGUMENT",
        nargs="+",
        default=[],
        help="an argument of the call, alone or as NAME=VALUE: a Python literal, or a .npy, .npz, "
        ".pt or .safetensors file; a .pt2 program needs none",
    ).required = False
    parser.add_argument("--eval", action="store_true", help="call the model's eval() first")


def files_among(texts: Sequence[str]) -> list[str]:
    return list(filter(names_file, [*texts, *(text.partition("=")[2] for text in texts)]))


def parse_call(
    method: ScriptMethod, texts: Sequence[str], tensors: str
) -> tuple[Any, dict[str, Any]]:
    """Return the positional and the keyword arguments."""
    types = {argument.name: argument.type for argument in method.schema.arguments[1:]}
    by_position = iter(types.values())
    args: Any = []
    kwargs: dict[str, Any] = {}
    for text in texts:
        keyword, equals, rest = text.partition("=")
        if equals and keyword in types:
            kwargs[keyword] = _argument(rest, types[keyword], tensors)
        elif _is_npz(text) and types.keys() >= (arrays := read_npz(text)).keys():
            kwargs |= {name: _from_array(array, types[name]) for name, array in arrays.items()}
        elif _is_npz(text) and list(arrays) == [f"arr_{at}" for at in range(len(arrays))]:
            args += [_from_array(each, next(by_position, model.ANY)) for each in arrays.values()]
        else:
            args.append(_argument(text, next(by_position, model.ANY), tensors))
    return args, kwargs


def _argument(text: str, declared: Type, tensors: str) -> Any:
    is_literal = text == "None" or (len(text) > 1 and text[0] == text[-1] and text[0] in "'\"")
    if not is_literal and without_optional(declared) in (model.STR, model.DEVICE):
        return text
    if names_file(text):
        return _read(text, declared, tensors)
    if without_optional(declared) is model.FLOAT and text.lstrip("+-") in ("inf", "nan"):
        return float(text)
    try:
        literal = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UsageError(
            "expected a .npy, .npz, .pt or .safetensors file or a Python literal, "
            f"got {brief(text)}"
        ) from None
    return _with_tensors(literal, declared, tensors)


def names_file(text: str) -> bool:
    return text.lower().endswith((".npy", ".npz", *_SAVED_SUFFIXES))


def _is_npz(text: str) -> bool:
    return text.lower().endswith(".npz")


def _read(path: str, declared: Type, tensors: Any) -> Any:
    if path.lower().endswith(_SAVED_SUFFIXES):
        return load(path, tensors=tensors)
    if not _is_npz(path):
        return _from_array(read_npy(path), declared)
    arrays = read_npz(path)
    match without_optional(declared):
        case ListType():
            return list(arrays.values())
        case TupleType():
            return tuple(arrays.values())
        case DictType():
            return arrays
    if len(arrays) == 1:
        return _from_array(arrays.popitem()[1], declared)
    raise UsageError(
        f"expected one array, or arrays named as the method's arguments, got {brief(list(arrays))}"
    ).within(path)


def _from_array(array: Any, declared: Type) -> Any:
    """NumPy's files hold numbers and strings as arrays too."""
    match without_optional(declared):
        case ListType(item) | item if item in (model.INT, model.FLOAT, model.BOOL, model.STR):
            return array.tolist()
    return array


def _with_tensors(literal: Any, declared: Type, tensors: str) -> Any:
    """Make a tensor of each part that is declared as one: numbers, or the name of a file."""
    match without_optional(declared), literal:
        case model.TENSOR, str() if names_file(literal):
            return _read(literal, declared, tensors)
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
