"""What `graph` and `run` share: finding the method, and guarding their inputs."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from ivalue.cli.inputs import shown_name
from ivalue.errors import FormatError, UsageError, brief
from ivalue.script.module import ScriptModule


def find_owner(loaded: Any, path: str, dotted: str) -> tuple[ScriptModule, str]:
    """Return the module that has the method `dotted`, such as `encoder.forward`, and its name."""
    if not isinstance(loaded, ScriptModule):
        problem = (
            "expected a TorchScript archive, as torch.jit.save writes, got a file with no code"
        )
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
