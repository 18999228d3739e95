"""What `graph` and `run` share: reading the model, finding the method, guarding inputs."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ivalue.api.input_facts import shown_name, unused_lines
from ivalue.api.loading import read_any
from ivalue.cli.inputs import as_input
from ivalue.errors import FormatError, UsageError, brief
from ivalue.formats.reading import Reading
from ivalue.runtime.module import ScriptModule
from ivalue.script.loading import load_module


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


def keep_inputs(output: Path | None, inputs: list[str]) -> None:
    """Refuse an output that is one of the files read."""
    for name in inputs:
        with suppress(OSError):
            if output is not None and output.samefile(name):
                raise UsageError(f"the output would replace the input {brief(name)}")
