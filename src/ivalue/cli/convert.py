"""`ivalue convert`: write a file as safetensors or as a clean .pt."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ivalue.api.conversion.left_out import Omission, TensorFinder
from ivalue.api.converting import Conversion, Settings, other_shards, refuse_existing, write_all
from ivalue.api.loading import read_any
from ivalue.api.saving import FORMATS, choose_format
from ivalue.cli.progress import byte_progress
from ivalue.errors import UsageError, printable
from ivalue.formats.reading import Access, Reading
from ivalue.types.dtypes import DType

_FLOATS = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", re.IGNORECASE | re.ASCII)
_MOST_LISTED = 20
_REPLACES_MAPPED_FILES = sys.platform != "win32"


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if match is not None:
        unit = (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper())
        if size := int(float(match[1]) * unit):
            return size
    raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB, got {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="IN", help="any file or folder that ivalue reads")
    add("destination", metavar="OUT", type=Path, help="the file to write")
    add("--format", choices=FORMATS, help="by default safetensors for that suffix, else torch")
    add("--select", metavar="NAME", help="convert only this part, such as state_dict.encoder")
    add(
        "--strip-prefix",
        metavar="PREFIX",
        action="append",
        default=[],
        help="remove this from the start of names, such as 'module.'; may be repeated",
    )
    add("--dtype", choices=_FLOATS, help="cast float tensors; an overflow is refused")
    add("--max-shard-size", metavar="SIZE", type=_size, help="write shards and OUT.index.json")
    add("--left-out-json", action="store_true", help="put what is left out in OUT.left-out.json")
    add("-f", "--force", action="store_true", help="replace files that exist")


def run(options: argparse.Namespace) -> int:
    destination: Path = options.destination
    if destination.is_dir() or not destination.name:
        raise UsageError(f"{destination} is a folder; name the file to write")
    if destination.name.endswith(".index.json"):
        whole = destination.name.removesuffix(".index.json")
        raise UsageError(f"name {whole} as the output; --max-shard-size adds its index")
    if not options.force:
        refuse_existing([destination])
    reading = Reading(Access.MAPPED_CHECKED)
    if not _REPLACES_MAPPED_FILES:
        outputs = [destination, *other_shards({}, destination)]
        reading.unmapped += [path for path in outputs if path.exists()]
    value = read_any(options.source, reading)
    settings = Settings(
        choose_format(destination, options.format),
        options.select,
        options.strip_prefix,
        options.dtype and DType[options.dtype],
        options.max_shard_size,
        options.left_out_json,
        {**reading.metadata, "format": "pt"},
    )
    conversion = Conversion(value, settings)
    with conversion.planned(destination) as plans:
        total = sum(plan.nbytes for plan in plans.values())
        with byte_progress(destination.name, total) as advance:
            write_all(plans, destination, advance, options.force)
    for line in (*_omission_lines(conversion.omissions), *conversion.notes):
        print(printable(line))
    for path in plans:
        print(printable(f"wrote {path} ({path.stat().st_size:,} bytes)"))
    for path in other_shards(plans, destination):
        print(printable(f"kept {path}, which is no part of the new output"))
    return 0


def _omission_lines(omissions: list[Omission]) -> Iterator[str]:
    """Name all that holds a tensor, and the first few of the rest."""
    finder, plain = TensorFinder(), 0
    for omission in omissions:
        holds_tensors = finder.run(omission.value)
        plain += not holds_tensors
        if holds_tensors or plain <= _MOST_LISTED:
            mark = ", with tensors" if holds_tensors else ""
            yield f"left out {omission.name or 'the top level'}{mark}: {omission.reason}"
    if plain > _MOST_LISTED:
        yield f"left out {plain - _MOST_LISTED} more with no tensors; --left-out-json lists all"
