"""Checkpoints in several files: Hugging Face indexes and torch.distributed.checkpoint folders."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ivalue.errors import Error, FormatError, brief
from ivalue.formats.reading import Reading
from ivalue.formats.sharded.distributed import METADATA, load_distributed
from ivalue.formats.sharded.index import load_index

__all__ = ["load_sharded"]


def load_sharded(path: Path, reading: Reading) -> Any:
    """Load an index file, a folder with one index, or a distributed checkpoint."""
    try:
        if not path.is_dir():
            return load_index(path, reading)
        names = sorted(entry.name for entry in path.iterdir())
        if METADATA in names:
            return load_distributed(path, reading)
        indexes = [name for name in names if name.endswith(".index.json")]
        if len(indexes) != 1:
            raise FormatError(_why_no_checkpoint(names, indexes))
        return load_index(path / indexes[0], reading)
    except Error as error:
        raise error.within(str(path)) from None


def _why_no_checkpoint(names: list[str], indexes: list[str]) -> str:
    if indexes:
        return f"the folder holds several indexes; name one of {brief(indexes)}"
    if any(name.endswith(".distcp") for name in names):
        return (
            f"the distributed checkpoint has no {METADATA}: its saving did not finish, "
            "the hidden file was not copied, or each rank saved on its own"
        )
    if "data.pkl" in names:
        return "this folder is an unpacked checkpoint; name the zip file that it came from"
    return (
        f"expected a file, or a folder with a {METADATA} or an *.index.json; "
        f"got a folder that holds {brief(names) if names else 'nothing'}"
    )
