"""The `ivalue` command.

Each command is a module of this package with `add_arguments(parser)` and `run(options) -> int`.
One whose exit code for an error is not 1 says so in `ERROR_STATUS`. Only the one asked for loads.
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
from ivalue.errors import Error, UsageError, printable
from ivalue.values.collector import collector_paused

_COMMANDS = {
    "inspect": "show what a file holds",
    "verify": "check files before passing them on",
    "convert": "write a file as safetensors or as a clean .pt",
    "diff": "compare two files",
    "export": "write a model as ONNX",
    "graph": "print or draw a method of a script module",
    "run": "call a method of a script module",
}
_USAGE_STATUS, _INTERRUPTED_STATUS, _BROKEN_PIPE_STATUS = 2, 130, 141


def _limit(text: str) -> tuple[str, int]:
    name, _, bound = text.partition("=")
    return name, int(bound)


def _import_for_good(names: Sequence[str]) -> None:
    """Import a command that has the process to itself. The collector need never scan modules."""
    with collector_paused():
        for name in _COMMANDS.keys() & names:
            import_module(f"ivalue.cli.{name}")
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
        _import_for_good(arguments[:1])
    arguments = list(arguments)
    for stream in ("stdout", "stderr"):
        if getattr(sys, stream) is None:  # it was closed before Python started
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115
    parser = argparse.ArgumentParser(
        prog="ivalue", description="Open what PyTorch saved, without PyTorch or the file's code."
    )
    parser.add_argument("--version", action="version", version=f"ivalue {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        if [name] == arguments[:1]:
            import_module(f"ivalue.cli.{name}").add_arguments(subparser)
            subparser.add_argument(
                "--limit",
                type=_limit,
                action="append",
                default=[],
                metavar="NAME=N",
                help=f"change a bound on input: {', '.join(limits.Limits._fields)}",
            )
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
        message = str(error) if isinstance(error, Error) else printable(str(error))
        print(f"ivalue {options.command}: {message or 'out of memory'}", file=sys.stderr)
        is_usage = isinstance(error, UsageError)
        return _USAGE_STATUS if is_usage else getattr(command, "ERROR_STATUS", 1)
    return status
