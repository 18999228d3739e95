"""`ivalue inspect`: show what files hold, and what takes the space."""

from __future__ import annotations

import argparse
from functools import partial

from ivalue.api.input_facts import shown_name
from ivalue.api.inspecting import inspect
from ivalue.cli.failures import report_failure
from ivalue.cli.inputs import INPUT_HELP, add_member_option, as_input
from ivalue.cli.progress import byte_progress
from ivalue.errors import Error, MissingFileError

EPILOG = """\
examples:
  ivalue inspect last.ckpt --depth 2 --sort size
  ivalue inspect model-folder --select '*.bias' --stats"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help=INPUT_HELP)
    add("--depth", type=int, metavar="N", help="show only the first N parts of dotted names")
    add(
        "--select",
        action="append",
        default=[],
        metavar="PATTERN",
        help="show only the names that match",
    )
    add("--sort", choices=["size"], help="list the largest parts first")
    add("--stats", action="store_true", help="read the tensors: min, max, mean and count of NaNs")
    add("--all", action="store_true", help="show every entry, not a summary of one screen")
    add("--json", action="store_true", help="print every entry as JSON")
    add_member_option(parser)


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
            report_failure("inspect", _with_file(error, file))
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


def _with_file(error: Exception, file: str) -> Exception:
    """Say which of several inputs failed, unless the error does."""
    if not isinstance(error, Error) or error.source or isinstance(error, MissingFileError):
        return error
    return error.within(shown_name(file))
