"""What `export`, `graph` and `run` share: reading the model and finding its method."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ivalue.api.input_facts import shown_name, unused_lines
from ivalue.api.loading import read_any
from ivalue.cli.inputs import add_member_option, as_input
from ivalue.errors import FormatError, UsageError, brief
from ivalue.formats.reading import Reading
from ivalue.runtime.module import ScriptModule
from ivalue.script.loading import load_module


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="MODEL", help="a TorchScript archive or a .pt2 program")
    parser.add_argument(
        "-m",
        "--method",
        default="forward",
        metavar="NAME",
        help="a method other than forward, or a submodule's, such as encoder.forward",
    )
    add_member_option(parser)


def read_model(options: argparse.Namespace, reading: Reading, *, run_code: bool) -> Any:
    """Return the value of the input. What else it holds is named on standard error."""
    read_script = partial(load_module, run_code=run_code)
    loaded = read_any(as_input(options.file), reading, read_script, member=options.member)
    for line in unused_lines(reading.account):
        print(line, file=sys.stderr)
    return loaded


def find_owner(loaded: Any, path: str, dotted: str) -> tuple[ScriptModule, str]:
    """Return the module that has the method `dotted`, such as `encoder.forward`, and its name."""
    if not isinstance(loaded, ScriptModule):
        problem = "expected a TorchScript archive or a .pt2 program, got a file with no code"
        if isinstance(loaded, dict) and any(isinstance(v, ScriptModule) for v in loaded.values()):
            problem = f"there are several checkpoints; give --member one of {brief(list(loaded))}"
        raise FormatError(problem).within(shown_name(path))
    owner, _, name = dotted.rpartition(".")
    modules = dict(loaded.named_modules())
    if dotted in modules:
        return modules[dotted], "forward"
    return (modules[owner], name) if owner in modules else (loaded, dotted)


def refuse_replacing_inputs(output: Path | None, inputs: list[str]) -> None:
    for name in inputs:
        with suppress(OSError):
            if output is not None and output.samefile(name):
                raise UsageError(f"the output would replace the input {brief(name)}")
