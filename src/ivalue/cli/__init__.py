"""The `ivalue` command.

Each command is a module of this package with `add_arguments(parser)`, `run(options) -> int` and the
`EPILOG` of its help. One whose exit status for an error is not 1 says so in `ERROR_STATUS`. Only
the command that is asked for is imported.
"""

from __future__ import annotations

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ivalue import __version__, limits
from ivalue.cli.failures import report_failure
from ivalue.errors import Error, UsageError
from ivalue.values.collector import collector_paused

_COMMANDS = {
    "inspect": "show what a file holds",
    "verify": "check files for dangerous code and damage",
    "convert": "write a file as safetensors, or as a .pt of plain data",
    "diff": "compare two files",
    "export": "write a TorchScript or .pt2 model as ONNX",
    "graph": "print or draw the code of a TorchScript or .pt2 model",
    "run": "call a TorchScript or .pt2 model",
}
_USAGE_STATUS, _INTERRUPTED_STATUS, _BROKEN_PIPE_STATUS = 2, 130, 141


def _limit(text: str) -> tuple[str, int]:
    name, _, bound = text.partition("=")
    try:
        return name, int(bound)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=N, got {text!r}") from None


def _import_and_freeze(names: Sequence[str]) -> None:
    """Import a command that has the process to itself. The collector need never scan modules."""
    with collector_paused():
        for name in _COMMANDS.keys() & names:
            import_module(f"ivalue.cli.{name}")
        gc.freeze()


def _parser(chosen: Sequence[str]) -> argparse.ArgumentParser:
    """Return a parser that lists every command, and has the options of those `chosen`."""
    parser = argparse.ArgumentParser(
        prog="ivalue",
        description="Open what PyTorch saved, without PyTorch and without running its Python code.",
        epilog="ivalue COMMAND --help gives the options of a command, with examples.",
    )
    parser.add_argument("--version", action="version", version=f"ivalue {__version__}")
    commands = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND"
    )
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name in chosen:
            command = import_module(f"ivalue.cli.{name}")
            command.add_arguments(subparser)
            subparser.epilog = command.EPILOG
            subparser.add_argument(
                "--limit",
                type=_limit,
                action="append",
                default=[],
                metavar="NAME=N",
                help="change a limit on input; an error names the limit that it met",
            )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
        _import_and_freeze(arguments[:1])
    arguments = list(arguments)
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # it was closed before Python started
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115
    parser = _parser(arguments[:1])
    if not arguments:
        parser.print_help(sys.stderr)
        return _USAGE_STATUS
    options = parser.parse_args(arguments)
    command = import_module(f"ivalue.cli.{options.command}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may be in any script
    try:
        with limits.override(**dict(options.limit)):
            status: int = command.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python would complain again while it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE_STATUS
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except (Error, OSError, MemoryError) as error:
        report_failure(options.command, error)
        is_usage = isinstance(error, UsageError)
        return _USAGE_STATUS if is_usage else getattr(command, "ERROR_STATUS", 1)
    return status
