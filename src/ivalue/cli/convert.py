"""`ivalue convert`: write a file as safetensors, or as a .pt of plain data."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import suppress
from functools import partial

from ivalue.api.converting import convert
from ivalue.api.saving import FORMATS
from ivalue.cli.inputs import INPUT_HELP, add_member_option, as_input
from ivalue.cli.progress import byte_progress
from ivalue.errors import UsageError
from ivalue.tensors.casting import CAST_TARGETS

EPILOG = """\
--select, --drop, --strip-prefix and --rename may be repeated, and apply in
that order.

examples:
  ivalue convert last.ckpt model.safetensors --select state_dict
  ivalue convert model-folder out.safetensors --dtype bfloat16 --drop head"""


def _rule(text: str) -> tuple[str, str]:
    pattern, _, replacement = text.rpartition("=")  # a lookahead has one of its own
    if not pattern:
        raise argparse.ArgumentTypeError(f"expected REGEX=TEXT, got {text!r}")
    return pattern, replacement


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    repeated = partial(add, action="append", default=[])
    flag = partial(add, action="store_true")
    add("source", metavar="IN", help=INPUT_HELP)
    add("destination", metavar="OUT", help="the file to write, or - for standard output")
    add("--format", choices=FORMATS, help="by default, what the suffix of OUT says")
    repeated(
        "--select",
        metavar="NAME",
        help="convert only this part; with several or a pattern, the names stay whole",
    )
    repeated("--drop", metavar="PATTERN", help="leave out what matches, such as 'head.*'")
    repeated("--strip-prefix", metavar="PREFIX", help="remove this from the start of names")
    repeated(
        "--rename", metavar="REGEX=TEXT", type=_rule, help="replace each match in a name by TEXT"
    )
    add("--dtype", choices=CAST_TARGETS, metavar="DTYPE", help="cast floats to one of %(choices)s")
    flag("--tied-once", help="write tied weights under one name, as transformers does")
    add("--max-shard-size", metavar="SIZE", help="write shards of at most SIZE, such as 500MB")
    flag("--salvage", help="write the tensors that are whole in a cut-off or damaged file")
    flag("--left-out-json", help="list what is left out in OUT.left-out.json")
    flag("-f", "--force", help="replace files that exist")
    add_member_option(parser)


def run(options: argparse.Namespace) -> int:
    is_piped = _is_standard_output(options.destination)
    if is_piped and sys.stdout.isatty():
        raise UsageError("standard output is a terminal; redirect it, or name a file")
    left_out = convert(
        as_input(options.source),
        sys.stdout.buffer if is_piped else options.destination,
        format=options.format,
        member=options.member,
        select=options.select,
        drop=options.drop,
        strip_prefix=options.strip_prefix,
        rename=options.rename,
        dtype=options.dtype,
        tied_once=options.tied_once,
        max_shard_size=options.max_shard_size,
        salvage=options.salvage,
        left_out_json=options.left_out_json,
        force=options.force,
        progress=partial(byte_progress, os.path.basename(options.destination)),
    )
    if report := str(left_out):
        print(report, file=sys.stderr if is_piped else sys.stdout)
    return 0


def _is_standard_output(destination: str) -> bool:
    if destination == "-":
        return True
    with suppress(OSError):
        is_same = os.path.samestat(os.stat(destination), os.fstat(sys.stdout.fileno()))
        return is_same and destination != os.devnull
    return False
