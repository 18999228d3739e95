"""`ivalue inspect`: show what files hold, and what takes the space."""

from __future__ import annotations

import argparse
import sys
from functools import partial

from ivalue.api.input_facts import shown_name
from ivalue.api.inspecting import inspect
from ivalue.cli.inputs import INPUT_HELP, add_member_option, as_input
from ivalue.cli.progress import byte_progress
from ivalue.errors import Error, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help=INPUT_HELP)
    add_member_option(parser)
    add("--depth", type=int, metavar="N", help="show N steps of the dotted names")
    add("--select", action="append", default=[], metavar="PATTERN", help="show only these names")
    add("--sort", choices=["size"], help="list the largest parts first")
    add("--stats", action="store_true", help="read the data: min, max, mean and NaN count")
    add("--all", action="store_true", help="fold nothing, and leave nothing out")
    add("--json", action="store_true", help="print JSON, unfolded")


def run(options: argparse.Namespace) -> int:
    names = "depth", "select", "sort", "stats", "all", "member"
    settings = {name: getattr(options, name) for name in names}
    progress, is_alone = partial(byte_progress, "statistics"), len(options.files) == 1
    reports, status, gap = [], 0, ""
    for file in options.files:
        try:
            summary = inspect(as_input(file), progress=progress, **settings)
        except (Error, OSError) as error:
            if is_alone:
                raise
            status = 1
            print(f"ivalue inspect: {_message(error, file)}", file=sys.stderr)
        else:
            if options.json:
                reports.append(summary.as_dict())
            else:
                print(f"{gap}{summary}")
                gap = "\n"
    if options.json:
        import json

        print(json.dumps(reports[0] if is_alone else reports))
    return status


def _message(error: Exception, file: str) -> str:
    if not isinstance(error, Error):
        return printable(str(error))
    return str(error if error.source else error.within(shown_name(file)))
