"""Find the method that `graph` or `run` is asked for."""

from __future__ import annotations

from typing import Any

from ivalue.errors import FormatError
from ivalue.script.module import ScriptModule


def find_owner(loaded: Any, path: str, dotted: str) -> tuple[ScriptModule, str]:
    """Return the module that has the method `dotted`, such as `encoder.forward`, and its name."""
    if not isinstance(loaded, ScriptModule):
        problem = (
            "expected a TorchScript archive, as torch.jit.save writes, got a file with no code"
        )
        raise FormatError(problem).within(path)
    owner, _, name = dotted.rpartition(".")
    modules = dict(loaded.named_modules())
    if dotted in modules:
        return modules[dotted], "forward"
    return (modules[owner], name) if owner in modules else (loaded, dotted)
