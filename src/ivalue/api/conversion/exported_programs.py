"""Convert a program from torch.export to the newest form of its own format."""

from __future__ import annotations

from typing import Any

from ivalue.api.loading import read_any
from ivalue.api.output import Output, exported_programs
from ivalue.errors import UsageError
from ivalue.formats.account import Account
from ivalue.formats.reading import Access, Reading
from ivalue.storage.source import Readable


def upgrade_program(src: Readable, path: str, force: bool, **options: Any) -> Account:
    """Write the whole of each model to `path`, and return the account of the input."""
    reading = Reading(Access.OWNED)
    module = read_any(src, reading, **options)
    if not exported_programs(module):
        raise UsageError(
            "only programs from torch.export can be written as .pt2; "
            "end the name in .pt or .safetensors"
        )
    with Output(path, "torch") as output:
        output.add(module, None, None)
        output.write(replace=force)
    return reading.account
